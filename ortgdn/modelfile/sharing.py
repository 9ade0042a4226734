"""Whose a data file is: the guard that `export`, `fuse` and `save` ask before they replace one."""

import mmap
import os
from pathlib import Path

import onnx

PROTOBUF_LIMIT = 2**31
_FIRST_BYTE = b"\x08"
"""Of every ONNX file: the tag of `ir_version`."""


def entry(path: Path) -> Path:
    """What replacing `path` would replace: a link there is not followed."""
    return path.parent.resolve() / path.name


def is_data_of_only(data: Path, model_file: Path) -> bool:
    """Whether `data` provably holds the weights of `model_file`, and no other model's."""
    location = onnx.StringStringEntryProto(key="location", value=data.name).SerializeToString()
    return _is_model_with(model_file, [location]) and not is_read_by_another(data, model_file)


def is_produced_by(model_file: Path, producer: str) -> bool:
    field = onnx.ModelProto(producer_name=producer).SerializeToString()
    return _is_model_with(model_file, [field], within=2 + len(field))  # it follows `ir_version`


def is_read_by_another(data: Path, model_file: Path) -> bool:
    """Whether a model other than `model_file` names `data`, or a link to it from its own folder.

    Such a model lies beside `data` under any name, or in a folder above as an `.onnx` file.
    """
    data = entry(data)
    beside = [file for file in data.parent.iterdir() if file.is_file()]
    links = [file for file in beside if file.is_symlink() and file.resolve() == data.resolve()]
    above = [file for folder in data.parent.parents for file in folder.glob("*.onnx")]
    for file in {*beside, *above} - {data, *links, entry(model_file)}:
        is_alias = file.is_symlink() and entry(file.parent / file.readlink()) == entry(model_file)
        locations = [os.fsencode(os.path.relpath(each, file.parent)) for each in (data, *links)]
        if not is_alias and _is_model_with(file, locations):
            return True
    return False


def _is_model_with(file: Path, texts: list[bytes], within: int = PROTOBUF_LIMIT) -> bool:
    if not (file.is_file() and os.access(file, os.R_OK)):
        return False
    if not 0 < file.stat().st_size < PROTOBUF_LIMIT:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return data[:1] == _FIRST_BYTE and any(data.find(text, 0, within) >= 0 for text in texts)
