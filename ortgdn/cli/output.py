"""How every command prints."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer
from rich import progress
from rich.console import Console

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

# Markup is off so that names from a model print as they are.
out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


@contextlib.contextmanager
def weights_bar() -> Iterator[Callable[[int, int], None]]:
    """Gives the `progress` of an export."""
    columns = (*progress.Progress.get_default_columns(), progress.DownloadColumn())
    bar = progress.Progress(*columns, console=err, transient=True, disable=not err.is_terminal)
    task = bar.add_task("Writing weights")

    def show(written: int, total: int) -> None:
        bar.start()  # not before, so as not to draw over the bars of a download
        bar.update(task, completed=written, total=total)

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


@contextlib.contextmanager
def stage_bars() -> Iterator[Callable[[str, int, int], None]]:
    """Gives an export's `calibration_progress`. A log gets a line for each tenth of a stage."""
    bar = progress.Progress(console=err, transient=True)
    task, last = bar.add_task(""), ("", 0)

    def show(stage: str, done: int, total: int) -> None:
        nonlocal last
        now = stage, 10 * done // max(total, 1)
        if err.is_terminal:
            if stage != last[0]:
                bar.reset(task, description=stage)
            bar.update(task, completed=done, total=total)
            (bar.start if done < total else bar.stop)()
        elif now != last:
            err.print(f"{stage}: {10 * now[1]}%")
        last = now

    try:
        yield show
    finally:
        if bar.live.is_started:
            bar.stop()


def plain(text: str) -> str:
    """Text from an untrusted source, with its control characters spelled out."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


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
