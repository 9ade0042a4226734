"""`ortgdn inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from ortgdn import modelfile
from ortgdn.cli.layers import show_report
from ortgdn.cli.output import JsonFlag, print_json, say
from ortgdn.cli.progress import layers_bar
from ortgdn.fusing.folders import find_decoder
from ortgdn.fusing.report import fuse_in_place
from ortgdn.passes import Options


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX model, or its folder.")],
    as_json: JsonFlag = False,
) -> None:
    """Show each linear-attention layer's form and geometry, and whether it would fuse."""
    with layers_bar() as progress:
        report = fuse_in_place(modelfile.load(find_decoder(model)), Options(), progress)
    for finding in (*report.layers, *report.others):
        if finding.status == "fused":
            finding.status = "would fuse"
    if as_json:
        print_json(report)
    elif report.layers:
        show_report(report)
    else:
        say(f"No gated delta net layer among {report.nodes_before:,} nodes.")
