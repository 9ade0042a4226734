"""`ortgdn verify`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from ortgdn.cli.output import JsonFlag, out, plain, print_json, say
from ortgdn.runtime import Device
from ortgdn.verify.compare import Comparison, Library, compare


def command(
    first: Annotated[Path, typer.Argument(help="The model to trust, or its folder.")],
    second: Annotated[Path, typer.Argument(help="The model to check, or its folder.")],
    feeds: Annotated[
        Path | None, typer.Option(help="An .npz file of inputs named step<i>/in/<input>.")
    ] = None,
    batch: Annotated[int, typer.Option(min=1, help="Rows of the made-up inputs.")] = 1,
    tokens: Annotated[int, typer.Option(min=1, help="Length of the made-up prompt.")] = 7,
    steps: Annotated[int, typer.Option(min=0, help="Decode steps after the prompt.")] = 3,
    device: Annotated[Device, typer.Option(help="Where both models run.")] = "cpu",
    library: Annotated[
        Library, typer.Option(help="Which models run on the library's kernels.")
    ] = "second",
    tolerance: Annotated[
        float | None,
        typer.Option(
            min=0, help="Largest relative error.", show_default="1e-4; 3e-2 below float32"
        ),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Run two models through varied prefill and decode steps, and compare every output."""
    result = compare(
        first,
        second,
        feeds=feeds,
        batch=batch,
        tokens=tokens,
        decode_steps=steps,
        device=device,
        library=library,
        tolerance=tolerance,
    )
    if as_json:
        print_json(result)
    else:
        _show(result)
    if not result.passed:
        raise typer.Exit(1)


def _show(result: Comparison) -> None:
    table = Table("Output", "Relative error", "Trial", "Step", box=None, pad_edge=False)
    table.columns[0].overflow = "fold"
    for output in result.outputs:
        error = "none" if output.error is None else f"{output.error:.1e}"
        style = "red" if output.fails(result.tolerance) else None
        table.add_row(plain(output.name), error, output.trial, str(output.step), style=style)
    out.print(table)
    lines = [f"{output.name}: {output.problem}." for output in result.outputs if output.problem]
    lines += [f"The second model has no output named {name}." for name in result.missing]
    for line in lines + result.notes:
        say(line)
    for why, names in (("In one model only", result.unmatched), ("Not compared", result.skipped)):
        if names:
            say(f"{why}: {', '.join(names)}")
    verdict = "agree" if result.passed else "do NOT agree"
    say(f"The models {verdict} within {result.tolerance:g} over {result.steps} steps.")
