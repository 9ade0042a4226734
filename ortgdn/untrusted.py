"""Checks on files that come with a model."""

import os
from pathlib import Path

from ortgdn.errors import OrtgdnError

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


def refuse_lfs_pointer(file: Path) -> None:
    with file.open("rb") as stream:
        if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise OrtgdnError(f"{file} is a Git LFS pointer: run `git lfs pull` to fetch the file")
