"""Files that appear whole or not at all."""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ortgdn.errors import OrtgdnError

_PREFIX = ".ortgdn-"
_EARLIER = ".earlier"


def nearest_existing(folder: Path) -> Path:
    """`folder`, or its nearest parent that exists: the place to stage files for it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise OrtgdnError(f"{nearest} is a file: name a folder to write into")
    return nearest


@contextlib.contextmanager
def staging_for(folder: Path) -> Iterator[Path]:
    """An empty folder to write in, hidden on the file system of `folder` until the block ends.

    A process that is killed cannot remove its own, so each call removes those that nobody holds.
    """
    nearest = nearest_existing(folder)
    for place in dict.fromkeys([nearest, nearest.absolute().parent]):
        for leftover in place.glob(f"{_PREFIX}*"):
            with contextlib.suppress(OSError), _held(leftover):
                _remove(leftover)
    hidden = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=nearest))
    with _held(hidden, wait=True):
        try:
            (hidden / "new").mkdir(parents=True)
            yield hidden / "new"
        finally:
            shutil.rmtree(hidden, ignore_errors=True)


@contextlib.contextmanager
def _held(folder: Path, wait: bool = False) -> Iterator[None]:
    """A lock that ends with its process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def _remove(leftover: Path) -> None:
    """Keep a leftover that holds the only copy of files that `publish` had moved away."""
    interrupted = any(leftover.glob(f"new/{_EARLIER}/*")) and any(leftover.glob("new/**/*.onnx"))
    just_made = not any(leftover.iterdir()) and time.time() - leftover.stat().st_mtime < 1
    if not interrupted and not just_made:
        shutil.rmtree(leftover)


def publish(staging: Path, targets: list[Path]) -> None:
    """Move the staged files to `targets`, the model last, or else put everything back.

    `staging` stands for the deepest folder that holds all targets.
    The old model leaves first, so that at no moment does a model stand beside another's data.
    """
    root = Path(os.path.commonpath([file.parent for file in targets]))
    staged = {file: staging / file.relative_to(root) for file in targets}
    if folders := [file for file in targets if file.is_dir()]:
        raise IsADirectoryError(f"{folders[0]} is a folder")
    earlier = staging / _EARLIER
    present = [file for file in reversed(targets) if os.path.lexists(file) and len(targets) > 1]
    moves = [(file, earlier / file.relative_to(root)) for file in present]
    moves += [(staged[file], file) for file in targets]
    for _, target in moves:
        target.parent.mkdir(parents=True, exist_ok=True)
    try:
        for source, target in moves:
            source.replace(target)
    except BaseException:
        if staged[targets[-1]].exists():
            for source, target in reversed(moves):
                if os.path.lexists(target) and not os.path.lexists(source):
                    target.replace(source)
        raise
