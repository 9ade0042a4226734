"""Marks for the tests that not every system can run."""

import sys
import tempfile
from pathlib import Path

import pytest

WINDOWS = sys.platform == "win32"


def _has_links():
    """Windows wants a privilege for them, and Wine reports success but makes none."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            (link := Path(folder, "link")).symlink_to("nowhere")
        except OSError:
            return False
        return link.is_symlink()


HAS_LINKS = _has_links()
needs_links = pytest.mark.skipif(not HAS_LINKS, reason="needs symbolic links")
needs_posix = pytest.mark.skipif(WINDOWS, reason="needs POSIX's users, modes or processes")
needs_windows = pytest.mark.skipif(not WINDOWS, reason="tests what Windows alone does")
