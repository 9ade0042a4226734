"""Adds ONNX Runtime to the package's dependencies. scikit-build-core calls this while it builds.

Every build of the runtime has a package name of its own, but all write the same files.
`ORTGDN_RUNTIME` names the one to depend on, so that pip does not put another over it.
"""

import os
from collections.abc import Mapping
from typing import Any

_DEFAULT = [
    "onnxruntime-gpu>=1.22; sys_platform == 'linux' and platform_machine == 'x86_64'",
    "onnxruntime>=1.22; sys_platform != 'linux' or platform_machine != 'x86_64'",
]


def dynamic_metadata(settings: Mapping[str, Any], project: Mapping[str, Any]) -> dict[str, Any]:
    own = os.environ.get("ORTGDN_RUNTIME")
    return {"dependencies": [own] if own else _DEFAULT}


def dynamic_wheel(settings: Mapping[str, Any]) -> dict[str, bool]:
    """A wheel may differ in this from the sdist that it is built from."""
    return {"dependencies": True}
