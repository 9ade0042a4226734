"""Reading and writing ONNX files, whose weights stay on disk."""

from ortgdn.modelfile.reading import load
from ortgdn.modelfile.writing import save

__all__ = ["load", "save"]
