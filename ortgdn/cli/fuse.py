"""`ortgdn fuse`."""

from pathlib import Path
from typing import Annotated

import typer

from ortgdn import modelfile
from ortgdn.cli.layers import fuse_with_progress, progress_bar, show_layers
from ortgdn.cli.output import JsonFlag, out, plain, print_json
from ortgdn.errors import OrtgdnError
from ortgdn.passes import Options
from ortgdn.runtime import Device
from ortgdn.schemas import Ops

_ADVICE = """\
Stock ONNX Runtime's CPU GatedDeltaNet is much slower than its LinearAttention. Use the library:
    session = onnxruntime.InferenceSession(path, ortgdn.register(onnxruntime.SessionOptions()))"""


def command(
    source: Annotated[Path, typer.Argument(help="An ONNX model, or its folder.")],
    target: Annotated[
        Path, typer.Argument(help="The file or folder to write. It may be the source.")
    ],
    ops: Annotated[
        Ops, typer.Option(help="One GatedDeltaMixer a layer, or com.microsoft's three ops.")
    ] = "mixer",
    device: Annotated[
        Device, typer.Option(help="cuda uses conv attributes that the stock CPU kernel refuses.")
    ] = "cpu",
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
        fold_qk_norm=fold_qk_norm,
        native_state=native_state,
        capture=capture,
    )
    model = modelfile.load(source)
    in_place = target.exists() and target.samefile(source)
    target = modelfile.locate(target) if in_place else modelfile.destination(target)
    report = fuse_with_progress(model, options)
    declined, total = report.count("declined"), len(report.layers)
    if declined < total:
        with progress_bar() as bar:
            bar.add_task("Writing", total=None)
            modelfile.save(model, target)
    if as_json:
        print_json(report)
    elif report.layers:
        show_layers(report)
    if declined == total:
        found = "no layer that can be fused" if declined else "no gated delta net layer"
        raise OrtgdnError(f"{source} has {found}; nothing was written")
    if not as_json:
        summary = (
            f"Wrote {target}: {total - declined} of {total} layers fused, "
            f"{report.nodes_before:,} nodes before and {report.nodes_after:,} after."
        )
        out.print(plain(f"{summary}\n{_ADVICE}"), soft_wrap=True)
