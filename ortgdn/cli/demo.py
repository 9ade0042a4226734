"""`ortgdn demo`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from ortgdn.cli.output import JsonFlag, out, print_json, say
from ortgdn.runtime import Device, default_device


def command(
    device: Annotated[
        Device | None, typer.Option(help="Where to run.", show_default="cuda if usable")
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(help="A new folder for the unfused model, to try `fuse` on.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Make a small hybrid, fuse it, and compare answers and speed. Needs no download."""
    from ortgdn.demo import run_demo  # slow to import, and only this command needs it

    report = run_demo(device or default_device(), keep)
    if as_json:
        print_json(report)
        return
    say(
        f"A small random Qwen3.5 with head size 128, in {report.dtype} on {report.device}.\n"
        f"Nodes removed: {report.nodes_removed} ({report.nodes_before} -> {report.nodes_after})\n"
        f"Largest logit difference: {report.largest_logit_difference:.1e} "
        f"(the largest logit is {report.largest_logit:.2f})"
    )
    table = Table("Whole model", "Unfused, stock", "Fused, ortgdn", "Speed-up", box=None)
    for timing in report.timings:
        times = (f"{ms:.2f} ms" for ms in (timing.unfused_ms, timing.fused_ms))
        table.add_row(timing.step, *times, f"{timing.speedup:.2f}x")
    out.print(table)
