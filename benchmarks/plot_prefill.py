"""Draws docs/prefill.svg, with a plot for each file of `ortgdn bench --json`. Needs matplotlib."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"stock": "#b8b8b8", "FlashInfer": "#4f77a8", "ortgdn": "#d9622b"}
LABELS = {"stock": "ONNX Runtime"}
WIDTH = 0.3


def speed(row, contender):
    """The others at their best, and ortgdn in the type that was asked for."""
    times = row["microseconds"]
    names = [contender] if contender == "ortgdn" else [n for n in times if n.startswith(contender)]
    return row["batch"] * row["tokens"] / min(times[name] for name in names)


files = sys.argv[1:]
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ortgdn", "font.size": 8})
figure, [panels] = plt.subplots(
    1, len(files), figsize=(10, 3), layout="constrained", sharey=True, squeeze=False
)
for axes, file in zip(panels, files, strict=True):
    rows = json.loads(Path(file).read_bytes())["rows"]
    rows = [row for row in rows if row["work"] == "recurrence" and row["tokens"] > 8]
    for place, (name, colour) in enumerate(COLOURS.items(), -1):
        positions = [index + place * WIDTH for index in range(len(rows))]
        speeds = [speed(row, name) for row in rows]
        bars = axes.bar(positions, speeds, WIDTH, color=colour, label=LABELS.get(name, name))
        axes.bar_label(bars, fmt="%.0f", fontsize=7)
    axes.set_xticks(range(len(rows)), [f"{row['batch']}x{row['tokens']}" for row in rows])
    axes.set_xlabel(f"{rows[0]['value_heads']} value heads")
    axes.spines[["top", "right"]].set_visible(False)
panels[0].set_ylabel("tokens a microsecond, one layer")
legend = panels[0].get_legend_handles_labels()
figure.legend(*legend, loc="outside upper center", ncols=len(COLOURS), frameon=False)
figure.savefig(
    Path(__file__).parents[1] / "docs/prefill.svg", metadata={"Date": None, "Creator": None}
)
