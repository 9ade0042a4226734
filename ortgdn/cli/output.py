"""How every command prints."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

# Markup is off so that names from a model print as they are.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def plain(text: str) -> str:
    """Text from an untrusted source, with its control characters spelled out."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(text: str) -> None:
    """A result, as `plain`, and in lines that only the terminal breaks."""
    out.print(plain(text), soft_wrap=True)


def remark(text: str) -> None:
    """The same on the standard error."""
    err.print(plain(text), soft_wrap=True)


def printable(text: str) -> str:
    """What a model wrote: as `plain`, but with its tabs."""
    return "\t".join(map(plain, text.split("\t")))


def _encode(value: object) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"{type(value).__name__} has no JSON form")


def print_json(result: object) -> None:
    print(json.dumps(result, indent=2, default=_encode))
