"""`ortgdn inspect`, and the table of layers that `ortgdn fuse` prints too."""

from pathlib import Path
from typing import Annotated

import onnx_ir as ir
import typer
from rich.progress import Progress
from rich.table import Table

from ortgdn import modelfile
from ortgdn.cli.output import JsonFlag, err, out, plain, print_json
from ortgdn.fusions.fuser import LayerReport, Report, fuse_in_place
from ortgdn.fusions.rewrite import Options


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


def progress_bar() -> Progress:
    return Progress(console=err, transient=True, disable=not err.is_terminal)


def fuse_with_progress(model: ir.Model, options: Options) -> Report:
    with progress_bar() as bar:
        task = bar.add_task("Checking layers", total=None)
        return fuse_in_place(
            model, options, lambda done, total: bar.update(task, completed=done, total=total)
        )


def show_layers(report: Report) -> None:
    headers = ("Layer", "Form", "Nodes", "Heads", "q/k norm", "Result")
    table = Table(*headers, box=None, pad_edge=False)
    remarks: dict[str, list[int]] = {}
    for layer in report.layers:
        cells = (str(layer.index), layer.recurrence or "", str(layer.nodes or ""))
        style = "red" if layer.status == "declined" else None
        table.add_row(*cells, *_describe(layer), layer.status, style=style)
        for remark in [f"declined: {layer.reason}"] if layer.reason else layer.notes:
            remarks.setdefault(remark, []).append(layer.index)
    out.print(table)
    for remark, indices in remarks.items():
        layers = ("Layers " if len(indices) > 1 else "Layer ") + ", ".join(map(str, indices))
        out.print(plain(f"{layers}: {remark}."), soft_wrap=True)


def _describe(layer: LayerReport) -> tuple[str, str]:
    if (formula := layer.formula) is None:
        return "", ""
    geometry = formula.geometry
    heads = f"k {geometry.key_heads}x{geometry.key_size}, "
    heads += f"v {geometry.value_heads}x{geometry.value_size}"
    if formula.qk_epsilon:
        return heads, f"eps {formula.qk_epsilon:.3g}"
    return heads, f"min {formula.qk_min_norm:.3g}" if formula.qk_min_norm else "no eps"
