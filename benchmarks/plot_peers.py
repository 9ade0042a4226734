"""Draws docs/peers.svg from the first table of docs/performance.md. Needs matplotlib."""

import figures

COLOURS = {"ortgdn": figures.ORANGE, "vLLM": figures.BLUE, "llama.cpp": figures.GREY}
PANELS = {
    "Decode": "One request, ms a token",
    "32 lanes": "32 requests, ms a step",
    "Prefill 2048": "A prompt of 2,048, ms",
    "32768": "A prompt of 32,768, ms",
}
HEIGHT = 0.28

models = {
    name: rows for name, rows in figures.table("| Model | Engine |").items() if "vLLM" in rows
}
figure, panels = figures.panels(len(PANELS), 3.4)
for axes, (column, title) in zip(panels, PANELS.items(), strict=True):
    for place, engines in enumerate(models.values()):
        if not engines["ortgdn"][column]:
            continue
        cells = {name: row[column] for name, row in engines.items() if row[column]}
        times = {name: figures.number(cell) for name, cell in cells.items()}
        for name, time in times.items():
            height = place + (list(COLOURS).index(name) - 1) * HEIGHT
            bar = axes.barh(height, time / max(times.values()), HEIGHT, color=COLOURS[name])
            axes.bar_label(bar, [cells[name]], padding=2, fontsize=7)
    axes.set(title=title, xlim=(0, 1.2), xticks=[])
    axes.spines[["top", "right", "bottom"]].set_visible(False)
panels[0].set_yticks(range(len(models)), models)
panels[0].invert_yaxis()
figure.supxlabel("One H100. Shorter is faster; each model's bars have their own scale.", size=8)
figures.save(figure, "peers.svg", COLOURS)
