"""Building, reading and editing ONNX graphs, whatever they compute."""
