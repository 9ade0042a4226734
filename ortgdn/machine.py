"""The memory and the processors that this process may use, inside containers too."""

import math
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_ROOT = Path("/")
"""Of /proc and /sys. What is not there, as on another system than Linux, sets no limit."""


def free_memory() -> int:
    """The bytes that this process can still take. Files that are merely cached count as free."""
    rooms = [int(psutil.virtual_memory().available)]
    for group in _cgroups("memory"):
        words = _words(group / "memory.stat")
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        limits = _numbers(group, "memory.max", "memory.high", "memory.limit_in_bytes")
        # Version 1 also tells the limit of the groups above, which a container cannot see.
        limits += [stat[key] for key in stat.keys() & {"hierarchical_memory_limit"}]
        used = sum(_numbers(group, "memory.current", "memory.usage_in_bytes"))
        cached = sum(
            stat.get(f"total_{k}", stat.get(k, 0)) for k in ("active_file", "inactive_file")
        )
        rooms += [limit - max(used - cached, 0) for limit in limits]
    return max(min(rooms), 0)


def processors() -> int:
    """How many threads can run at once."""
    return _within_quota(len(_allowed()))


def cores() -> int:
    """As `processors`, but the hardware threads of one core count once."""
    if sys.platform != "linux":
        share = (psutil.cpu_count(logical=False) or 1) / (psutil.cpu_count() or 1)
        return math.ceil(processors() * share)
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    distinct = {"".join(_words(_ROOT / topology.format(cpu))) or cpu for cpu in _allowed()}
    return _within_quota(len(distinct))


def _allowed() -> list[int]:
    process = psutil.Process()
    if hasattr(process, "cpu_affinity"):  # macOS has none
        return list(process.cpu_affinity())
    return list(range(psutil.cpu_count() or 1))


def _within_quota(count: int) -> int:
    for group in _cgroups("cpu"):
        match _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"):
            case [quota, period]:
                count = min(count, math.ceil(quota / period))
    return count


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's groups and of those above them, in versions 1 and 2."""
    entries = (line.split(":", 2) for line in _text(_ROOT / "proc/self/cgroup").splitlines())
    own = {name: Path(path) for _, names, path in entries for name in names.split(",")}
    for line in _text(_ROOT / "proc/self/mountinfo").splitlines():
        _, _, _, top, point, *_, kind, _, options = line.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            path = own.get("" if kind == "cgroup2" else controller, Path())
            # A container mounts only its own part of the tree, which starts at `top`.
            below = path.relative_to(top) if path.is_relative_to(top) else Path()
            yield from (_ROOT / point.lstrip("/") / part for part in (below, *below.parents))


def _numbers(folder: Path, *names: str) -> list[int]:
    """Those in the files that exist. `max` and -1, which mean no limit, are none."""
    return [int(word) for name in names for word in _words(folder / name) if word.isdecimal()]


def _words(file: Path) -> list[str]:
    return _text(file).split()


def _text(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes()) if sys.platform == "linux" else ""
    except OSError:
        return ""
