"""`ortgdn fuse`."""

from pathlib import Path
from typing import Annotated

import typer

from ortgdn.cli.layers import show_report
from ortgdn.cli.output import JsonFlag, print_json, say
from ortgdn.cli.progress import layers_bar
from ortgdn.fusing.fuse import fuse_files, require_written
from ortgdn.passes import Options
from ortgdn.runtime import Device
from ortgdn.schemas import Ops

_ADVICE = """\
Stock ONNX Runtime's CPU GatedDeltaNet is much slower than its LinearAttention. Use the library:
    session = onnxruntime.InferenceSession(path, ortgdn.register(onnxruntime.SessionOptions()))"""


def command(
    source: Annotated[Path, typer.Argument(help="An ONNX model, or a whole folder.")],
    target: Annotated[
        Path, typer.Argument(help="The file or folder to write. It may be the source.")
    ],
    ops: Annotated[
        Ops, typer.Option(help="One GatedDeltaMixer a layer, or com.microsoft's three ops.")
    ] = "mixer",
    device: Annotated[
        Device, typer.Option(help="cuda uses conv attributes that the stock CPU kernel refuses.")
    ] = "cpu",
    products: Annotated[
        bool, typer.Option(help="Also fuse the matrix products. Leave them if you quantise later.")
    ] = True,
    fold_qk_norm: Annotated[
        bool, typer.Option("--fold-qk-norm", help="Change the q/k norm's epsilon to 1e-12.")
    ] = False,
    native_state: Annotated[
        bool,
        typer.Option("--native-state", help="Change recurrent states to float (B, Hv, Dv, Dk)."),
    ] = False,
    capture: Annotated[
        int, typer.Option(help="Add outputs with this many tokens' state updates, up to 8.")
    ] = 0,
    as_json: JsonFlag = False,
) -> None:
    """Replace a model's gated delta net layers with fused ops, checking each by evaluation."""
    options = Options(
        ops=ops,
        device=device,
        products=products,
        fold_qk_norm=fold_qk_norm,
        native_state=native_state,
        capture=capture,
    )
    with layers_bar() as progress:
        report = fuse_files(source, target, options, progress)
    if as_json:
        print_json(report)
    elif report.layers:
        show_report(report)
    require_written(report, source)
    if not as_json:
        total = len(report.layers)
        summary = (
            f"Wrote {report.written}: {total - report.count('declined')} of {total} layers fused, "
            f"{report.nodes_before:,} nodes before and {report.nodes_after:,} after."
        )
        say("\n".join([summary, *report.notes, _ADVICE]))
