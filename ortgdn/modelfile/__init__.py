"""Reading and writing ONNX files, whose weights stay on disk."""

from ortgdn.modelfile.reading import from_proto, load, locate
from ortgdn.modelfile.sharing import data_files, is_read_by_another
from ortgdn.modelfile.writing import destination, save, stage

__all__ = [
    "data_files",
    "destination",
    "from_proto",
    "is_read_by_another",
    "load",
    "locate",
    "save",
    "stage",
]
