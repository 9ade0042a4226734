"""What the scripts that draw docs/performance.md's tables share. Needs matplotlib."""

from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
ORANGE, BLUE, GREY = "#d9622b", "#4f77a8", "#b8b8b8"

Row = dict[str, str]


def table(header: str) -> dict[str, dict[str, Row]]:
    """The first table whose header starts so: its rows by their first cell, which an empty one
    repeats, and then by their second. Of two columns with one name, a row has the first."""
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    lines = page[page.index(header) :].partition("\n\n")[0].splitlines()
    names, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in lines)
    groups: dict[str, dict[str, Row]] = {}
    for row in rows:
        if row[0]:
            group = groups[row[0]] = {}
        group[row[1].partition(",")[0]] = dict(zip(reversed(names), reversed(row), strict=True))
    return groups


def number(cell: str) -> float:
    return float(cell.replace(",", ""))


def panels(count: int, height: float) -> tuple[Figure, list[Axes]]:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "ortgdn", "font.size": 8})
    figure, row = plt.subplots(1, count, figsize=(10, height), layout="constrained", sharey=True)
    return figure, list(row)


def save(figure: Figure, name: str, legend: dict[str, str]) -> None:
    """`legend` has each contender's colour."""
    keys = [plt.Rectangle((0, 0), 1, 1, color=colour) for colour in legend.values()]
    figure.legend(keys, legend, loc="outside upper center", ncols=len(legend), frameon=False)
    figure.savefig(DOCS / name, metadata={"Date": None, "Creator": None})
