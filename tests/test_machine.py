"""Free memory and usable cores, on stand-ins for /proc and /sys, and on this machine."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from ortgdn import machine
from support.checkpoints import random_checkpoint

V2 = "30 24 0:26 / /sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n"
DISK = "24 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
UNLIMITED = 9223372036854771712


def v1(controller, top="/"):
    return f"36 27 0:32 {top} /sys/fs/cgroup/{controller} rw - cgroup cgroup rw,{controller}\n"


@pytest.fixture
def host(tmp_path, monkeypatch):
    """Describes a machine with 1,000 bytes free, and eight cores of two threads each."""
    if sys.platform != "linux":
        pytest.skip("only Linux has control groups")
    monkeypatch.setattr(machine, "_ROOT", tmp_path)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1000))

    def describe(groups="", mounts="", files=None, allowed=range(16)):
        monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: allowed, raising=False)
        texts = {f"sys/fs/cgroup/{name}": text for name, text in (files or {}).items()}
        texts |= {"proc/self/cgroup": groups, "proc/self/mountinfo": DISK + mounts}
        for cpu in range(16):
            name = f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"
            texts[name] = f"{cpu % 8},{cpu % 8 + 8}"
        for name, text in texts.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}".rstrip() + "\n" * bool(text))

    return describe


MEMORY = {
    "no groups": ("", "", {}, 1000),
    "no limit": ("0::/", V2, {"memory.max": "max", "memory.current": 900}, 1000),
    "a limit above what is free": ("0::/", V2, {"memory.max": 5000, "memory.current": 900}, 1000),
    "cached files are free, and shared memory is not": (
        "0::/",
        V2,
        {
            "memory.max": 600,
            "memory.current": 500,
            "memory.stat": "file 350\nshmem 50\nactive_file 100\ninactive_file 200",
        },
        400,
    ),
    "a soft limit": ("0::/a", V2, {"a/memory.high": 300, "a/memory.current": 100}, 200),
    "over a soft limit": ("0::/a", V2, {"a/memory.high": 300, "a/memory.current": 400}, 0),
    "a parent that others have filled": (
        "0::/a/b",
        V2,
        {
            "a/b/memory.max": 500,
            "a/b/memory.current": 10,
            "a/memory.max": 800,
            "a/memory.current": 700,
        },
        100,
    ),
    "version 1, nested": (
        "4:memory:/a/b\n1:cpu,cpuacct:/c\n0::/",
        v1("memory") + v1("cpu,cpuacct"),
        {
            "memory/a/b/memory.limit_in_bytes": UNLIMITED,
            "memory/a/memory.limit_in_bytes": 700,
            "memory/a/memory.usage_in_bytes": 400,
            "memory/a/memory.stat": "inactive_file 0\ntotal_inactive_file 150",
        },
        450,
    ),
    "version 1, in a container below a limit that it cannot see": (
        "4:memory:/pods/a/job",
        v1("memory", "/pods/a"),
        {
            "memory/job/memory.limit_in_bytes": UNLIMITED,
            "memory/job/memory.usage_in_bytes": 100,
            "memory/job/memory.stat": "hierarchical_memory_limit 350",
        },
        250,
    ),
}


@pytest.mark.parametrize("case", MEMORY)
def test_free_memory(case, host):
    *description, free = MEMORY[case]
    host(*description)
    assert machine.free_memory() == free


def cfs(quota):
    files = {"cpu,cpuacct/cpu.cfs_quota_us": quota, "cpu,cpuacct/cpu.cfs_period_us": 100000}
    return "1:cpu,cpuacct:/", v1("cpu,cpuacct"), files


@pytest.mark.parametrize(
    ("description", "allowed", "processors", "cores"),
    [
        ((), range(16), 16, 8),
        ((), [0, 1, 2, 3], 4, 4),
        ((), [0, 1, 8, 9], 4, 2),
        (("0::/a/b", V2, {"a/b/cpu.max": "max 100000", "a/cpu.max": "25 10"}), range(16), 3, 3),
        (cfs(50000), range(16), 1, 1),
        (cfs(-1), range(16), 16, 8),
    ],
)
def test_cores(description, allowed, processors, cores, host):
    host(*description, allowed=list(allowed))
    assert (machine.processors(), machine.cores()) == (processors, cores)


def test_this_machine():
    assert 0 < machine.free_memory() <= psutil.virtual_memory().total
    assert 1 <= machine.cores() <= machine.processors() <= os.cpu_count()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_every_sessions_threads_stay_on_the_allowed_core(tmp_path):
    if len(allowed := os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two cores")
    script = f"""
import os, sys
os.sched_setaffinity(0, [{min(allowed)}])
import onnxruntime as ort, ortgdn
sessions, make = [], ort.InferenceSession
ort.InferenceSession = lambda *a, **k: sessions.append(make(*a, **k)) or sessions[-1]
folder = ortgdn.export(*sys.argv[1:], device="cpu").folder
ortgdn.compare(folder, folder)
ortgdn.Generator(folder).generate("a", max_new_tokens=1)
threads = map(int, os.listdir("/proc/self/task"))
print(len(sessions) > 3, *set().union(*map(os.sched_getaffinity, threads)))
"""
    command = [sys.executable, "-c", script, random_checkpoint(tmp_path / "in"), tmp_path / "out"]
    assert subprocess.check_output(command, text=True).split() == ["True", str(min(allowed))]
