"""`ortgdn relink`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ortgdn.cli.output import out, plain
from ortgdn.fusing.relink import relink


def command(folder: Annotated[Path, typer.Argument(help="An exported or fused folder.")]) -> None:
    """Give a folder this system's library, for onnxruntime-genai. The model stays as it is."""
    out.print(plain(f"Wrote {relink(folder)}"), soft_wrap=True)
    if sys.platform == "win32" and not str(folder.resolve()).isascii():
        out.print(
            "On Windows, onnxruntime-genai finds it only if the whole path is ASCII.",
            soft_wrap=True,
        )
