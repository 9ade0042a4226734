"""Draws docs/prefill.svg from the prefill table of docs/performance.md. Needs matplotlib."""

import math

import figures

COLOURS = {"ONNX Runtime": figures.GREY, "FlashInfer": figures.BLUE, "ortgdn": figures.ORANGE}
COLUMNS = {"ONNX Runtime": "Recurrence: stock"}
WIDTH = 0.3

layers = figures.table("| Value heads | Shape |")
figure, panels = figures.panels(len(layers), 3)
for axes, (heads, rows) in zip(panels, layers.items(), strict=True):
    for place, (name, colour) in enumerate(COLOURS.items(), -1):
        speeds = [
            math.prod(map(int, shape.split("x"))) / figures.number(row[COLUMNS.get(name, name)])
            for shape, row in rows.items()
        ]
        positions = [index + place * WIDTH for index in range(len(rows))]
        axes.bar_label(axes.bar(positions, speeds, WIDTH, color=colour), fmt="%.0f", fontsize=7)
    axes.set_xticks(range(len(rows)), rows)
    axes.set_xlabel(f"{heads} value heads")
    axes.spines[["top", "right"]].set_visible(False)
panels[0].set_ylabel("tokens a microsecond, one layer")
figures.save(figure, "prefill.svg", COLOURS)
