"""Which files a model needs, and whether another model needs them too."""

import mmap
import os
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

PROTOBUF_LIMIT = 2**31
SOURCE = "ortgdn.source"
"""The key of a model's `Source` in its `meta`."""
_FIRST_BYTE = b"\x08"
"""Of every ONNX file: the tag of `ir_version`."""


@dataclass(frozen=True)
class Source:
    """Where a model was read from."""

    model: Path
    needs: frozenset[Path]
    """The files and links without which `model` would not load."""


def entry(path: Path) -> Path:
    """What replacing `path` would replace: a link there is not followed."""
    return path.parent.resolve() / path.name


def data_files(model: ir.Model) -> frozenset[Path]:
    """The files and links that a model from `load` was read from."""
    source: Source = model.meta[SOURCE]
    return source.needs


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
        locations = [os.path.relpath(each, file.parent) for each in (data, *links)]
        if not is_alias and _is_model_that_names(file, locations):
            return True
    return False


def _is_model_that_names(file: Path, locations: list[str]) -> bool:
    if not (file.is_file() and os.access(file, os.R_OK)):
        return False
    if not 0 < file.stat().st_size < PROTOBUF_LIMIT:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content[:1] == _FIRST_BYTE and any(
            content.find(os.fsencode(location)) >= 0 for location in locations
        )
