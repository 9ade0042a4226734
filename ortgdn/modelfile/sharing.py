"""Whose a data file is: the guard that `export`, `fuse` and `save` ask before they replace one."""

import contextlib
import mmap
import os
import posixpath
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx

PROTOBUF_LIMIT = 2**31
_FIRST_BYTE = b"\x08"
"""Of every ONNX file: the tag of `ir_version`."""
_LOCATION = re.compile(rb"\n\x08location\x12([\x80-\xff]?[\x00-\x7f])")
"""A tensor's entry of that key, as far as the length of its value."""


def entry(path: Path) -> Path:
    """What replacing `path` would replace: a link there is not followed."""
    return path.parent.resolve() / path.name


def is_among(path: Path, entries: Iterable[Path]) -> bool:
    """Whether replacing `path` would replace one of them, also where case does not count."""
    path = entry(path)
    return any(
        other == path or (_folded(str(other)) == _folded(str(path)) and _is_one(other, path))
        for other in entries
    )


def is_data_of_only(data: Path, model_file: Path) -> bool:
    """Whether `data` provably holds the weights of `model_file`, and no other model's."""
    return data.name in _locations(model_file) and not is_read_by_another(data, model_file)


def is_produced_by(model_file: Path, producer: str) -> bool:
    field = onnx.ModelProto(producer_name=producer).SerializeToString()
    with _mapped_model(model_file) as model:
        return field in model[: 2 + len(field)]  # it follows `ir_version`


def is_read_by_another(data: Path, model_file: Path) -> bool:
    """Whether a model other than `model_file` names `data`, or a link to it from its own folder.

    Such a model lies beside `data` under any name, or in a folder above as an `.onnx` file.
    """
    data = entry(data)
    beside = [file for file in data.parent.iterdir() if file.is_file()]
    links = [file for file in beside if file.is_symlink() and file.resolve() == data.resolve()]
    above = [file for folder in data.parent.parents for file in folder.glob("*.[oO][nN][nN][xX]")]
    for file in {*beside, *above} - {data, *links, entry(model_file)}:
        is_alias = file.is_symlink() and entry(file.parent / file.readlink()) == entry(model_file)
        ends = tuple(f"/{_folded(os.path.relpath(each, file.parent))}" for each in (data, *links))
        if not is_alias and any(f"/{_folded(named)}".endswith(ends) for named in _locations(file)):
            return True
    return False


def _folded(path: str) -> str:
    """The same for all the spellings that mean one file on some system."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")).casefold())


def _is_one(first: Path, second: Path) -> bool:
    exist = os.path.lexists(first) and os.path.lexists(second)
    return exist and os.path.samestat(first.lstat(), second.lstat())


def _locations(file: Path) -> set[str]:
    """The data files that a model names. Parsing it would take as much memory as it is long."""
    found = set()
    with _mapped_model(file) as model:
        for match in _LOCATION.finditer(model):
            length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(match[1]))
            found.add(model[match.end() : match.end() + length].decode(errors="surrogateescape"))
    return found


@contextlib.contextmanager
def _mapped_model(file: Path) -> Iterator[mmap.mmap | bytes]:
    """Empty if the file is no model."""
    if not (file.is_file() and 0 < file.stat().st_size < PROTOBUF_LIMIT):
        yield b""
        return
    try:
        stream = file.open("rb")
    except PermissionError:
        # Windows says the same of a file that is only in use, and that may well be a model.
        if file.suffix.lower() == ".onnx" and sys.platform == "win32":
            raise
        yield b""
        return
    with stream, mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
        yield data if data[:1] == _FIRST_BYTE else b""
