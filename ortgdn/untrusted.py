"""Checks on files that come with a model."""

import os
from pathlib import Path

from ortgdn.errors import OrtgdnError

IS_GGUF = "is a GGUF file: export the safetensors checkpoint that it was made from"
_LFS_POINTER = b"version https://git-lfs"


def belongs_to(file: Path, folder: Path) -> bool:
    """Whether `file`, with its links followed, is in `folder` or is one of that folder's blobs.

    In the Hugging Face cache, the files of `<cache>/models--*/snapshots/*` are links into the
    repository's `blobs`, and from there perhaps into the whole cache's.
    """
    home = Path(os.path.realpath(folder))
    roots = [home]
    for snapshots in home.parents:
        repository = snapshots.parent
        if snapshots.name == "snapshots" and repository.name.startswith("models--"):
            roots += [repository / "blobs", repository.parent / "blobs"]
    return any(map(Path(os.path.realpath(file)).is_relative_to, roots))


def refuse_gguf(path: Path) -> None:
    """`path` is a file that was given as a model, or a folder in which none was found."""
    for file in sorted(path.glob("*.gguf")) if path.is_dir() else [path]:
        if file.suffix.lower() == ".gguf" or _starts_with(file, b"GGUF"):
            raise OrtgdnError(f"{file} {IS_GGUF}")


def refuse_lfs_pointer(file: Path) -> None:
    if _starts_with(file, _LFS_POINTER):
        raise OrtgdnError(f"{file} is a Git LFS pointer: run `git lfs pull` to fetch the file")


def _starts_with(file: Path, magic: bytes) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as stream:
        return stream.read(len(magic)) == magic
