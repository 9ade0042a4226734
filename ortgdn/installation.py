"""Telling when ONNX Runtime's packages have overwritten or removed each other's files."""

import importlib.metadata
import sys
from pathlib import Path

_MODULE = "onnxruntime/__init__.py"


def runtime_clash() -> str | None:
    """What is wrong with the runtime that Python would import, and its remedy; or None."""
    for place in map(Path, sys.path):
        found = map(importlib.metadata.PathDistribution, place.glob("onnxruntime*.dist-info"))
        owners = [each for each in found if f"\n{_MODULE}," in f"\n{each.read_text('RECORD')}"]
        names, present = sorted(each.name for each in owners), (place / _MODULE).is_file()
        if len(names) > 1:
            return (
                f"{' and '.join(names)} are installed over each other: run "
                f"`pip uninstall {' '.join(names)}`, and install only the one that you want"
            )
        if names and not present:
            return (
                f"{names[0]} has lost its files, as it does when another ONNX Runtime package is "
                f"uninstalled: run `pip install --force-reinstall --no-deps "
                f"{names[0]}=={owners[0].version}`"
            )
        if present:
            break
    return None
