"""Draws prefill.svg from the benchmark's JSON on standard input. Needs matplotlib."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

COLOURS = {"stock": "#b8b8b8", "FLA": "#8fa8c8", "FlashInfer": "#4f77a8", "ortgdn": "#d9622b"}
LABELS = {"stock": "ONNX Runtime"}
WIDTH = 0.2

rows = [
    row
    for row in json.load(sys.stdin)["rows"]
    if row["work"] == "recurrence" and COLOURS.keys() <= row["microseconds"].keys()
]
plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ortgdn", "font.size": 9})
figure, axes = plt.subplots(figsize=(7.5, 3), layout="constrained")
for place, (name, colour) in enumerate(COLOURS.items()):
    speeds = [row["batch"] * row["tokens"] / row["microseconds"][name] for row in rows]
    positions = [i + (place - (len(COLOURS) - 1) / 2) * WIDTH for i in range(len(rows))]
    bars = axes.bar(positions, speeds, WIDTH, color=colour, label=LABELS.get(name, name))
    axes.bar_label(bars, fmt="%.1f", fontsize=7)
axes.set_xticks(range(len(rows)), [f"{row['batch']} x {row['tokens']}" for row in rows])
axes.set(xlabel="batch x tokens", ylabel="tokens a microsecond, one layer")
axes.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
figure.savefig(Path(__file__).with_name("prefill.svg"), metadata={"Date": None, "Creator": None})
