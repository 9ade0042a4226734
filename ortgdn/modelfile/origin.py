"""The files that a model was read from, in which its weights still lie."""

from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from ortgdn.errors import OrtgdnError

ORIGIN = "ortgdn.origin"
"""The key of a model's `Origin` in its `meta`."""

Version = tuple[int, int, int]


@dataclass(frozen=True)
class Origin:
    model: Path
    needs: frozenset[Path]
    """The files and links without which `model` would not load."""
    versions: dict[Path, Version]
    """Of the data files, as they were when the weights' offsets were read."""


def version_of(file: Path) -> Version:
    status = file.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns


def require_version(file: Path, version: Version) -> None:
    if not file.exists() or version_of(file) != version:
        raise OrtgdnError(f"{file} has changed since it was opened: start again")


def require_weights_as_loaded(model: ir.Model) -> None:
    """Call it after reading weights: a new file has other tensors at their offsets."""
    if origin := model.meta.get(ORIGIN):
        for file, version in origin.versions.items():
            require_version(file, version)


def data_files(model: ir.Model) -> frozenset[Path]:
    """The files and links that a model from `load` was read from."""
    origin: Origin = model.meta[ORIGIN]
    return origin.needs
