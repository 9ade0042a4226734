"""`ortgdn inspect`."""

from pathlib import Path
from typing import Annotated

import typer

from ortgdn import modelfile
from ortgdn.cli.layers import fuse_with_progress, show_layers
from ortgdn.cli.output import JsonFlag, out, print_json
from ortgdn.passes import Options


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX model, or its folder.")],
    as_json: JsonFlag = False,
) -> None:
    """Show each linear-attention layer's form and geometry, and whether it would fuse."""
    report = fuse_with_progress(modelfile.load(model), Options())
    for layer in report.layers:
        if layer.status == "fused":
            layer.status = "would fuse"
    if as_json:
        print_json(report)
    elif report.layers:
        show_layers(report)
    else:
        out.print(f"No gated delta net layer among {report.nodes_before:,} nodes.")
