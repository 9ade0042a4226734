"""Timing the library beside stock ONNX Runtime and other implementations."""
