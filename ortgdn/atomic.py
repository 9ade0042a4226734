"""Replacing several files as one."""

import os
from pathlib import Path

from ortgdn.errors import OrtgdnError


def nearest_existing(folder: Path) -> Path:
    """`folder`, or its nearest parent that exists: the place to stage files for it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise OrtgdnError(f"{nearest} is a file: name a folder to write into")
    return nearest


def publish(staging: Path, targets: list[Path]) -> None:
    """Move the staged files to `targets`, the model last, or else put everything back.

    The old model leaves first, so that at no moment does a model stand beside another's data.
    """
    earlier = staging / "earlier"
    earlier.mkdir()
    targets[-1].parent.mkdir(parents=True, exist_ok=True)
    moves = [(file, earlier / file.name) for file in reversed(targets) if os.path.lexists(file)]
    if len(targets) == 1:
        moves.clear()
    if folders := [file for file in targets if file.is_dir()]:
        raise IsADirectoryError(f"{folders[0]} is a folder")
    moves += [(staging / file.name, file) for file in targets]
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        if (staging / targets[-1].name).exists():
            for source, target in reversed(moves):
                if os.path.lexists(target) and not os.path.lexists(source):
                    target.replace(source)
        raise
