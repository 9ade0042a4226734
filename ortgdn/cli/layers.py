"""The fuser's table of layers, for `fuse` and `inspect`."""

from collections import Counter

from rich.table import Table

from ortgdn.cli.output import out, say
from ortgdn.fusing.report import Report
from ortgdn.passes import LayerReport


def show_report(report: Report) -> None:
    _show_layers(report)
    outcomes = Counter((other.rewrite, other.status, other.reason) for other in report.others)
    for (rewrite, status, reason), count in sorted(outcomes.items(), key=str):
        line = f"{rewrite}: {count} {status}" + (f": {reason}." if reason else ".")
        say(line)


def _show_layers(report: Report) -> None:
    headers = ("Layer", "Form", "Nodes", "Heads", "q/k norm", "Result")
    table = Table(*headers, box=None, pad_edge=False)
    notes: dict[str, list[int]] = {}
    for layer in report.layers:
        cells = (str(layer.index), layer.recurrence or "", str(layer.nodes or ""))
        style = "red" if layer.status == "declined" else None
        table.add_row(*cells, *_describe(layer), layer.status, style=style)
        for note in [f"declined: {layer.reason}"] if layer.reason else layer.notes:
            notes.setdefault(note, []).append(layer.index)
    out.print(table)
    for note, indices in notes.items():
        layers = ("Layers " if len(indices) > 1 else "Layer ") + ", ".join(map(str, indices))
        say(f"{layers}: {note}.")


def _describe(layer: LayerReport) -> tuple[str, str]:
    if (formula := layer.formula) is None:
        return "", ""
    geometry = formula.geometry
    heads = f"k {geometry.key_heads}x{geometry.key_size}, "
    heads += f"v {geometry.value_heads}x{geometry.value_size}"
    if formula.qk_epsilon:
        return heads, f"eps {formula.qk_epsilon:.3g}"
    return heads, f"min {formula.qk_min_norm:.3g}" if formula.qk_min_norm else "no eps"
