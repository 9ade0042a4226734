"""Fast kernels, graph fusion and export for Qwen hybrid models on ONNX Runtime."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING

# A wheel has `fusions` and `schemas` inside this package, and a checkout has them beside it.
if not (Path(__file__).parent / "schemas").exists():
    __path__.append(str(Path(__file__).parents[1]))

# ONNX Runtime reads this when it is imported, and otherwise tries to send usage data.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from ortgdn.errors import OrtgdnError
from ortgdn.installation import runtime_clash as _runtime_clash
from ortgdn.version import __version__ as __version__

try:
    from ortgdn.export import export
    from ortgdn.library import build_info, library_path, register
except (ImportError, AttributeError) as error:  # a folder that pip left imports as an empty module
    if clash := _runtime_clash():
        raise ImportError(clash) from error
    raise

if TYPE_CHECKING:
    from ortgdn import passes
    from ortgdn.engine.engine import Engine
    from ortgdn.fusing.fuse import fuse
    from ortgdn.generator import Generator
    from ortgdn.verify.compare import compare

__all__ = [
    "Engine",
    "Generator",
    "OrtgdnError",
    "build_info",
    "compare",
    "export",
    "fuse",
    "library_path",
    "passes",
    "register",
]

_LAZY = {
    "compare": "ortgdn.verify.compare",
    "Engine": "ortgdn.engine.engine",
    "fuse": "ortgdn.fusing.fuse",
    "Generator": "ortgdn.generator",
}
"""Names whose modules take long to import."""

if not TYPE_CHECKING:

    def __getattr__(name):
        if name == "passes":
            return importlib.import_module("ortgdn.passes")
        if name not in _LAZY:
            raise AttributeError(f"module 'ortgdn' has no attribute {name!r}")
        return getattr(importlib.import_module(_LAZY[name]), name)
