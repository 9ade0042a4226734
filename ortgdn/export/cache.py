"""Exports in the user's cache, for the commands that also run a checkpoint.

    exports/SOURCE/STATE/NAME

SOURCE stands for the path or the hub id, and the device. STATE stands for the source's files and
this release. NAME is the model's, which a server shows.
"""

import contextlib
import hashlib
import shutil
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock
import platformdirs

from ortgdn.export.checkpoint.lora import ADAPTER_CONFIG
from ortgdn.export.checkpoint.shards import CONFIG_FILE
from ortgdn.export.checkpoint.texts import TEXT_FILES
from ortgdn.export.source import CheckpointFolders, locate_source
from ortgdn.folder import GENAI_CONFIG
from ortgdn.runtime import Device

if sys.platform == "win32":
    from ortgdn.windows import change_time as _change_time
else:

    def _change_time(file: Path) -> int:
        return file.stat().st_ctime_ns


_READ_BY_AN_EXPORT = ("*.json", "*.safetensors", *TEXT_FILES)


def needs_export(source: str) -> bool:
    """Whether it is a checkpoint, or is not on disk and so may be a hub id."""
    path = Path(source)
    if path.suffix == ".onnx":
        return False
    if not path.exists():
        return True
    folder = path if path.is_dir() else path.parent
    is_checkpoint = any((folder / name).exists() for name in (CONFIG_FILE, ADAPTER_CONFIG))
    return is_checkpoint and not (folder / GENAI_CONFIG).exists()


@contextlib.contextmanager
def cached_export(
    source: str,
    device: Device,
    release: str,
    export: Callable[[CheckpointFolders, Path], object],
    on_wait: Callable[[], None],
) -> Iterator[Path]:
    """The folder, which `export` makes appear whole if it is not there.

    Until the block ends, other processes that want the same source wait, and `on_wait` tells so.
    """
    found, on_disk = locate_source(source, None, None, None), Path(source).exists()
    origin = found.folders[0].resolve() if on_disk else Path(source)
    root = platformdirs.user_cache_path("ortgdn", appauthor=False) / "exports"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)  # the weights may be private
    home = root / f"{origin.name:.64}-{device}-{_digest(origin)}"
    lock = filelock.FileLock(f"{home}.lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        on_wait()
        lock.acquire()
    try:
        folder = home / _digest(release, _stamps(found)) / origin.name
        if not (folder / GENAI_CONFIG).exists():  # Windows removes all but the weights in use
            home.mkdir(exist_ok=True)
            export(found, folder)
        for earlier in set(home.iterdir()) - {folder.parent}:
            shutil.rmtree(earlier, ignore_errors=True)
        yield folder
    finally:
        lock.release()


def _stamps(source: CheckpointFolders) -> list[tuple[str, int, int, int]]:
    """The time of a file's last change of status also catches a copy that keeps its dates."""
    files = {
        f
        for folder in source.folders
        for name in _READ_BY_AN_EXPORT
        for f in folder.resolve().glob(name)
    }
    stats = {file: file.stat() for file in files if file.is_file()}
    return sorted((str(f), s.st_size, s.st_mtime_ns, _change_time(f)) for f, s in stats.items())


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]
