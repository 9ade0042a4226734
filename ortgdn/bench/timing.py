"""Timing steps side by side."""

import statistics
import time
from collections.abc import Callable, Mapping

Step = Callable[[], object]
"""Does the work once and waits for it."""

_WARM_UPS, _ROUNDS, _REPEATS = 3, 5, 5
_SECONDS_A_ROUND = 0.2


def seconds_of(step: Step) -> float:
    began = time.perf_counter()
    step()
    return time.perf_counter() - began


def median_seconds(steps: Mapping[str, Step]) -> dict[str, float]:
    """The steps take turns, so that a drift in the machine's speed touches all alike."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(_ROUNDS):
        for name, step in steps.items():
            deadline = time.perf_counter() + _SECONDS_A_ROUND
            runs: list[float] = []
            while len(runs) < _WARM_UPS + _REPEATS and time.perf_counter() < deadline:
                runs.append(seconds_of(step))
            times[name] += runs[min(_WARM_UPS, len(runs) - 1) :]
    return {name: statistics.median(runs) for name, runs in times.items()}
