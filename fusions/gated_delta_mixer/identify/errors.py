"""Measuring how far a region's results on a trial are from a hypothesis."""

import math
from collections.abc import Sequence

import numpy as np

from ortgdn.arrays import Array
from ortgdn.fusions.gated_delta_mixer.identify.hypothesis import Hypothesis
from ortgdn.fusions.gated_delta_mixer.identify.runner import Results
from ortgdn.fusions.gated_delta_mixer.identify.trials import Trial
from ortgdn.fusions.layer.replace import Exit


def errors(
    hypothesis: Hypothesis,
    exits: Sequence[Exit],
    trial: Trial,
    results: Results,
    opening: int | None = None,
) -> dict[str, Array]:
    """The relative error of each element of the mixer's outputs that are among the `exits`.

    With `opening`, only so many tokens' output is compared, which is cheap at any size.
    """
    if opening:
        trial, exits = trial.opening(opening), [exit for exit in exits if exit.role == "output"]
    expected = hypothesis.evaluate(trial.tokens, trial.inputs)
    found: dict[str, Array] = {}
    for exit in exits:
        wanted, actual = expected[exit.role], results[exit.value]
        if actual.size == wanted.size == 0:
            error = np.zeros(1)
        elif not opening and actual.shape != exit.shape_from(wanted.shape):
            error = np.full(1, math.inf)
        elif exit.role == "output":
            wanted = wanted.reshape(-1, wanted.shape[-1])
            error = _relative(actual.reshape(-1, wanted.shape[-1])[: len(wanted)], wanted)
        else:
            switched_off = exit.role == "recurrent_update" and not trial.size.captures
            if exit.role.endswith("_update") and not switched_off:
                actual = np.where(wanted == 0, 0, actual)  # entries past the count are unspecified
            shape = len(wanted), -1
            error = _relative(actual.reshape(shape), wanted.reshape(shape))
        found[exit.role] = np.maximum(error, found.get(exit.role, 0))
    return found


def _relative(actual: Array, expected: Array) -> Array:
    """Each difference, relative to the largest element of its row.

    NaN may spread differently through different algorithms, so where both sides have some, only
    the rest is compared.
    """
    finite, expected_finite = np.isfinite(actual), np.isfinite(expected)
    if finite.all() != expected_finite.all() or (finite & ~expected_finite).any():
        return np.full(expected.shape, math.inf)
    actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
    magnitude = np.abs(expected).max(axis=-1, keepdims=True)
    floor = max(1e-2 * float(magnitude.max()), 1e-30)
    relative: Array = np.abs(actual - expected) / np.maximum(magnitude, floor)
    return relative
