"""Folders to work in, which a later run removes if their own run is killed.

The name proves that such a folder is ours: it ends in a checksum of its random part. A lock inside
it, which ends with its process however that ends, shows that it is still in use.
"""

import atexit
import contextlib
import gc
import hashlib
import os
import secrets
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

PREFIX = ".ortgdn-"
JOURNAL = "moves.json"
"""A folder with this file may hold a model's only copy, which `atomic.mend` puts back."""
_places_with_leftovers: set[Path] = set()


@contextlib.contextmanager
def held_folder(place: Path, *, temporary: bool = False) -> Iterator[Path]:
    """A new hidden folder in `place` that only this user can read. The caller removes it.

    On Windows a file keeps its folder's rights when it is moved out. So there the folder has the
    rights of `place`, unless its files are `temporary`.
    """
    folder = place / _name(secrets.token_hex(8))
    folder.mkdir(0o777 if sys.platform == "win32" and not temporary else 0o700)
    with lock_of(folder):
        # Another run may have removed it before it was locked, and then the lock made it again.
        with contextlib.suppress(OSError):
            folder.chmod(stat.S_IMODE(folder.stat().st_mode) & ~0o077)
        yield folder


@contextlib.contextmanager
def lock_of(folder: Path, seconds: float = -1) -> Iterator[None]:
    """Entering it raises a `TimeoutError` if the folder is still in use after so many seconds."""
    try:
        with filelock.FileLock(folder / "lock", seconds):
            yield
    finally:
        if sys.platform == "win32":  # `remove` had to leave the lock, which was open
            with contextlib.suppress(OSError):
                (folder / "lock").unlink(missing_ok=True)
                folder.rmdir()


def remove(folder: Path) -> None:
    """Delete a folder whose lock is held. Windows deletes no file that is mapped or read-only."""
    shutil.rmtree(folder, ignore_errors=True)
    if sys.platform == "win32" and (left := set(folder.rglob("*")) - {folder / "lock"}):
        for file in left:
            with contextlib.suppress(OSError):
                file.chmod(stat.S_IWRITE)
        shutil.rmtree(folder, ignore_errors=True)
        _places_with_leftovers.add(folder.parent)


@atexit.register
def _sweep_at_exit() -> None:
    """By now this process's sessions have ended, and no longer map the files."""
    for place in list(_places_with_leftovers):
        gc.collect()
        sweep(place)


def our_folders(place: Path) -> Iterator[Path]:
    """Those in `place` that `held_folder` made for this user."""
    with contextlib.suppress(OSError):
        for folder in list(place.glob(f"{PREFIX}*")):
            if folder.name == _name(folder.name.split("-")[1]) and _is_this_users(folder):
                yield folder


def sweep(place: Path) -> None:
    """Remove those of our folders in `place` that are no longer in use."""
    for folder in our_folders(place):
        with contextlib.suppress(OSError), lock_of(folder, 0):
            if not (folder / JOURNAL).exists():
                remove(folder)


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """An empty folder among the system's temporary files, until the block ends."""
    place = Path(tempfile.gettempdir()).resolve()
    sweep(place)
    with held_folder(place, temporary=True) as folder:
        try:
            (folder / "files").mkdir()
            yield folder / "files"
        finally:
            remove(folder)


def _name(token: str) -> str:
    checksum = hashlib.sha256(os.fsencode(PREFIX + token)).hexdigest()
    return f"{PREFIX}{token}-{checksum[:12]}"


def _is_this_users(folder: Path) -> bool:
    try:
        status = folder.lstat()
    except FileNotFoundError:  # its run has just ended
        return False
    return stat.S_ISDIR(status.st_mode) and (
        sys.platform == "win32" or status.st_uid == os.geteuid()
    )
