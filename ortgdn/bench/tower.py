"""Timing a vision tower."""

import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from ortgdn.bench.timing import Step, seconds_of
from ortgdn.errors import OrtgdnError
from ortgdn.folder import ModelFolder
from ortgdn.runtime import Device
from ortgdn.vision.settings import VisionSettings
from ortgdn.vision.sizes import Size, fitted
from ortgdn.vision.tower import Tower

_MOST_RUNS, _SECONDS = 25, 10

TowerFile = tuple[Path, VisionSettings]


@dataclass(frozen=True)
class TowerTime:
    image: str
    """As the tower sees it."""
    tokens: int
    tower_ms: float
    """From scaled pixels on the host to rows on the host."""


def tower_of(folder: Path) -> TowerFile:
    model = ModelFolder.open(folder)
    if not model.tower:
        raise OrtgdnError(f"{folder} has no vision tower: export it without --no-vision")
    return model.tower, VisionSettings.of_folder(model)


def time_tower(
    file: TowerFile, device: Device, sizes: Sequence[Size], threads: int | None = None
) -> Iterator[TowerTime]:
    """No pixel cap applies."""
    tower, settings = Tower(*file, device, threads), file[1]
    for size in sizes:
        height, width = fitted(size, settings.token_side, 0, 2**40)
        pixels = np.random.default_rng(0).integers(256, size=(1, height, width, 3), dtype=np.uint8)
        yield TowerTime(
            f"{width}x{height}",
            height * width // settings.token_side**2,
            _median_ms(partial(tower, pixels)),
        )


def _median_ms(step: Step) -> float:
    """After a run that warms up."""
    step()
    runs: list[float] = []
    while len(runs) < _MOST_RUNS and sum(runs) < _SECONDS:
        runs.append(seconds_of(step))
    return 1e3 * statistics.median(runs)
