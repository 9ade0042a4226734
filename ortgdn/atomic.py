"""Files that appear whole or not at all, even if the process is killed.

They are written into `new`, in a hidden folder on the target's file system. Publishing them lists
its renames in a journal, moves the files that they replace into `old`, and moves them in. A journal
whose last rename is missing is undone: by its own run after an error, and else by the next one.
"""

import contextlib
import itertools
import json
import os
import shutil
import stat
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

from ortgdn import scratch
from ortgdn.errors import OrtgdnError

if sys.platform == "win32":
    from ortgdn import windows

_LONGEST_WAIT_SECONDS = 30
_PAUSES_FOR_A_SCANNER = (0.05, 0.2, 0.75, 2) if sys.platform == "win32" else ()


class _Move(NamedTuple):
    source: Path
    target: Path
    stamp: list[int]
    """Tells the file from one that has taken its place since."""

    def has_arrived(self) -> bool:
        gone = not os.path.lexists(self.source)
        return gone and os.path.lexists(self.target) and _stamp(self.target) == self.stamp


def nearest_existing(folder: Path) -> Path:
    """`folder`, or its nearest parent that exists: the place to stage files for it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise OrtgdnError(f"{nearest} is a file: name a folder to write into")
    return nearest


@contextlib.contextmanager
def staging_for(folder: Path) -> Iterator[Path]:
    """An empty folder that stands for `folder`, until the block ends. See `publish`."""
    mend(folder)
    nearest = nearest_existing(folder.resolve())
    for place in {nearest, *nearest.parents, Path(tempfile.gettempdir())}:
        scratch.sweep(place)
    with scratch.held_folder(nearest) as hidden:
        try:
            (hidden / "new").mkdir()
            yield hidden / "new"
        finally:
            _close(hidden)


def publish(
    staging: Path,
    folder: Path,
    names: Sequence[Path],
    *,
    remove: Iterable[Path] = (),
    back_up: Iterable[Path] = (),
) -> list[str]:
    """Move the staged files `names` into `folder`, where they keep the permissions that were there.

    The model comes last in `names`. The old one leaves first, so that at no moment does a model
    stand beside another's data. In the same change, files of `folder` may be removed, or kept
    under a backup's name. Returns a note for each of the latter.
    """
    folder, hidden = folder.resolve(), staging.parent
    rename = {name: _backup_name(folder, name) for name in back_up}
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        _rename(staging, folder)
        return []
    for name in names:
        if (folder / name).is_dir():
            raise IsADirectoryError(f"{folder / name} is a folder")
        _keep_permissions(folder / name, staging / name)
    present = [name for name in reversed(names) if os.path.lexists(folder / name)]
    leaving = dict.fromkeys([*present, *remove, *rename])
    if len(names) == 1 and list(leaving) == present:
        leaving = {}  # one rename is atomic
    pairs = [
        (folder / n, folder / rename[n] if n in rename else hidden / "old" / n) for n in leaving
    ]
    pairs += [(staging / name, folder / name) for name in names]
    _write_journal(hidden, [_Move(source, target, _stamp(source)) for source, target in pairs])
    # Of two runs, at least one sees the other's journal, since each has written its own before.
    if any(other != hidden for other in _changing(folder)):
        raise OrtgdnError(f"another run is writing to {folder}: run this again when it has ended")
    for source, target in pairs:
        target.parent.mkdir(parents=True, exist_ok=True)
        _rename(source, target)
    return [
        f"kept the earlier {a} as {b}, since it may hold your changes" for a, b in rename.items()
    ]


def mend(folder: Path) -> None:
    """Put back the files of `folder`, if a run was killed while it replaced them."""
    for hidden in _changing(folder.resolve()):
        try:
            with scratch.lock_of(hidden, _LONGEST_WAIT_SECONDS):
                _close(hidden)
        except TimeoutError as error:
            raise OrtgdnError(f"another run is writing to {folder}: wait for it") from error
        except OSError as error:
            raise _cannot_mend(hidden, str(error)) from error
    if sys.platform == "win32":  # files that were mapped when they were replaced
        scratch.sweep(folder)


def hint_of_leftovers(folder: Path) -> str:
    """For a message about a missing model: where it may be, if `mend` could not put it back."""
    hidden = min(folder.glob(f"{scratch.PREFIX}*/"), default=None)
    return f" (a run that was killed may have left it in {hidden})" if hidden else ""


def restrict(file: Path, originals: Iterable[Path]) -> None:
    """Give other users no more rights to `file` than they have to the files that it is made of."""
    mode = stat.S_IMODE(file.stat().st_mode)
    for original in filter(Path.exists, originals):
        mode &= original.stat().st_mode | stat.S_IRWXU
        if sys.platform == "win32":
            windows.copy_access_list(original, file, only_private=True)
    if mode != stat.S_IMODE(file.stat().st_mode):
        file.chmod(mode)


def sync(stream: IO[Any]) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def _rename(source: Path, target: Path) -> None:
    """Windows moves no file that is open, as a new one is while a virus scanner reads it."""
    for seconds in _PAUSES_FOR_A_SCANNER:
        with contextlib.suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


def _backup_name(folder: Path, name: Path) -> Path:
    names = (Path(f"{name}.{number}.bak") for number in itertools.count(1))
    return next(free for free in names if not os.path.lexists(folder / free))


def _keep_permissions(old: Path, new: Path) -> None:
    if not old.exists() or new.is_symlink():
        return
    if sys.platform == "win32":
        shutil.copymode(old, new)
        windows.copy_access_list(old, new)
    else:
        status, own = old.stat(), new.stat()
        for user in (-1, status.st_uid):  # a member may set the group, and only root the owner
            with contextlib.suppress(OSError):
                os.chown(new, user, status.st_gid)
        with contextlib.suppress(PermissionError):  # some file systems have one mode for all files
            shutil.copystat(old, new)  # access control lists too
            os.utime(new, ns=(own.st_atime_ns, own.st_mtime_ns))


def _stamp(file: Path) -> list[int]:
    status = file.lstat()
    return [status.st_size, status.st_mtime_ns]


def _write_journal(hidden: Path, moves: list[_Move]) -> None:
    """Its paths are relative, so that the folder can be moved before it is mended."""
    home, draft = hidden.parent, hidden / "draft"
    rows = [
        [source.relative_to(home).as_posix(), target.relative_to(home).as_posix(), stamp]
        for source, target, stamp in moves
    ]
    with draft.open("w", encoding="ascii") as stream:
        json.dump(rows, stream)
        sync(stream)
    _rename(draft, hidden / scratch.JOURNAL)


def _read_journal(hidden: Path) -> list[_Move]:
    """It may have come with a download, so it must stay inside its folder."""
    home = hidden.parent
    try:
        rows = json.loads((hidden / scratch.JOURNAL).read_bytes())
        moves = [_Move(home / source, home / target, stamp) for source, target, stamp in rows]
        ends = [path for move in moves for path in (move.source, move.target)]
        if all(path.name != ".." and path.parent.resolve().is_relative_to(home) for path in ends):
            return moves
    except FileNotFoundError:
        return []
    except (ValueError, TypeError) as error:
        raise _cannot_mend(hidden, "its journal is damaged") from error
    raise _cannot_mend(hidden, "some of them belong outside the folder")


def _changing(folder: Path) -> Iterator[Path]:
    """The hidden folders whose journals have files of `folder`."""
    for place in (folder, *folder.parents):
        for hidden in scratch.our_folders(place):
            if any(move.target.is_relative_to(folder) for move in _read_journal(hidden)):
                yield hidden


def _close(hidden: Path) -> None:
    """Undo the renames unless all were made, and remove the folder. This too may be killed."""
    moves = _read_journal(hidden)
    for move in reversed(moves) if moves and not moves[-1].has_arrived() else ():
        is_put_away = move.target.is_relative_to(hidden) and os.path.lexists(move.target)
        if is_put_away and os.path.lexists(move.source):
            raise _cannot_mend(hidden, f"{move.source} has changed since")
        try:
            if is_put_away or move.has_arrived():
                _rename(move.target, move.source)
        except OSError as error:
            raise _cannot_mend(hidden, str(error)) from error
    (hidden / scratch.JOURNAL).unlink(missing_ok=True)
    scratch.remove(hidden)


def _cannot_mend(hidden: Path, cause: str) -> OrtgdnError:
    return OrtgdnError(
        f"a run ended while it replaced files in {hidden.parent}, and they cannot be put back "
        f"({cause}): the earlier ones are in {hidden / 'old'}; take what you need, and delete "
        f"{hidden.name}"
    )
