"""How much memory this process holds."""

import mmap
from pathlib import Path

import pytest

_STATM = Path("/proc/self/statm")
needs_proc = pytest.mark.skipif(not _STATM.exists(), reason="needs Linux's /proc")


def resident_bytes():
    return int(_STATM.read_text().split()[1]) * mmap.PAGESIZE
