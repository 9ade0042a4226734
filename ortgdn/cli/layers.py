"""Showing the fuser's progress and its table of layers, for `fuse` and `inspect`."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator

from rich.progress import Progress
from rich.table import Table

from ortgdn.cli.output import err, out, plain
from ortgdn.fusing.report import Report
from ortgdn.passes import LayerReport


def progress_bar() -> Progress:
    return Progress(console=err, transient=True, disable=not err.is_terminal)


@contextlib.contextmanager
def layer_progress() -> Iterator[Callable[[int, int], None]]:
    with progress_bar() as bar:
        task = bar.add_task("Checking layers", total=None)

        def update(done: int, total: int) -> None:
            if done < total:
                bar.update(task, completed=done, total=total)
            else:
                bar.remove_task(task)
                bar.add_task("Rewriting", total=None)

        yield update


def show_report(report: Report) -> None:
    _show_layers(report)
    outcomes = Counter((other.rewrite, other.status, other.reason) for other in report.others)
    for (rewrite, status, reason), count in sorted(outcomes.items(), key=str):
        line = f"{rewrite}: {count} {status}" + (f": {reason}." if reason else ".")
        out.print(plain(line), soft_wrap=True)


def _show_layers(report: Report) -> None:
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
