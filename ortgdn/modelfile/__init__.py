"""Reading and writing ONNX files, whose weights stay on disk."""

from ortgdn.modelfile.in_use import QueuedReads, WeightsInUse, room_beside_weights
from ortgdn.modelfile.origin import data_files
from ortgdn.modelfile.reading import from_proto, load, locate
from ortgdn.modelfile.sharing import is_data_of_only, is_produced_by, is_read_by_another
from ortgdn.modelfile.writing import destination, save, stage

__all__ = [
    "QueuedReads",
    "WeightsInUse",
    "data_files",
    "destination",
    "from_proto",
    "is_data_of_only",
    "is_produced_by",
    "is_read_by_another",
    "load",
    "locate",
    "room_beside_weights",
    "save",
    "stage",
]
