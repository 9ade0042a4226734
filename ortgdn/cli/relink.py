"""`ortgdn relink`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from ortgdn.cli.output import say
from ortgdn.fusing.relink import relink


def command(folder: Annotated[Path, typer.Argument(help="An exported or fused folder.")]) -> None:
    """Give a folder this system's library, for onnxruntime-genai. The model stays as it is."""
    say(f"Wrote {relink(folder)}")
    if sys.platform == "win32" and not str(folder.resolve()).isascii():
        say("On Windows, onnxruntime-genai finds it only if the whole path is ASCII.")
