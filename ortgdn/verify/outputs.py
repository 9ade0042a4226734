"""Measuring how far two models' outputs are apart, allowing for what fusing may change."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.fusions.layer.mixer import is_mixer
from ortgdn.graph.matching import behind


@dataclass(frozen=True)
class OutputError:
    name: str
    error: float | None
    """The largest difference over the first model's largest element, in the worst step."""
    step: int
    problem: str | None = None
    """Why there is no error to give: the shapes differ, or where the elements are finite."""
    trial: str = ""
    """The inputs that `step` belongs to, such as `padding`."""

    def fails(self, tolerance: float) -> bool:
        return self.error is None or self.error > tolerance


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference over the largest expected element. NaN must be in the same places."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or (np.isfinite(actual) != finite).any():
        return math.inf
    difference = np.abs(actual[finite] - expected[finite]).max(initial=0)
    return float(difference / (np.abs(expected[finite]).max(initial=0) or 1))


def measure(name: str, pairs: Sequence[tuple[Array, Array]], trial: str) -> OutputError:
    """One output's error over a trial's steps, in each of which both models gave it."""
    errors = []
    for step, (first, second) in enumerate(pairs):
        if problem := _problem(first.astype(np.float64), second.astype(np.float64)):
            return OutputError(name, None, step, problem, trial)
        errors.append(relative_error(second, first))
    return OutputError(name, max(errors), int(np.argmax(errors)), trial=trial)


def _problem(first: Array, second: Array) -> str | None:
    if first.shape != second.shape:
        return f"shape {list(first.shape)} in the first model, {list(second.shape)} in the second"
    for kind, is_kind in (("NaN", np.isnan), ("infinity", np.isposinf), ("-infinity", np.isneginf)):
        for which, one, other in (("second", second, first), ("first", first, second)):
            if (is_kind(one) & ~is_kind(other)).any():
                return f"{kind} in the {which} model only"
    if first.size and not np.isfinite(first).any():
        return "no finite element in either model"
    return None


def specified(one: Array, other: Array, tolerance: float) -> Array:
    """Marks the vectors along the last axis in which two runs agree well within `tolerance`."""
    one, other = one.astype(np.float64), other.astype(np.float64)
    bound = tolerance / 100 * np.abs(one[np.isfinite(one)]).max(initial=0)
    with np.errstate(invalid="ignore"):
        agrees = np.abs(one - other) <= bound
    return np.broadcast_to(agrees.all(axis=-1, keepdims=True), one.shape) if one.ndim else agrees


def last_token(logits: Array, other: Array) -> Array:
    """The last token's `logits`, shaped like `other`, if that has no others."""
    is_one_token = other.ndim == 2 or (other.ndim == 3 and other.shape[1] == 1)
    if logits.ndim != 3 or not is_one_token:
        return logits
    return logits[:, -1:] if other.ndim == 3 else logits[:, -1]


def native_states(graph: ir.Graph) -> set[str]:
    """The outputs that are recurrent states known to be `[B, Hv, Dv, Dk]`."""

    def is_native(output: ir.Value) -> bool:
        value = behind(output, "Cast", "Identity")
        if (node := value.producer()) is None:
            return False
        if is_mixer(node):
            return value.index() == 2 and node.attributes.get_string("state_layout", "vk") == "vk"
        return node.op_type == "GatedDeltaNet" and value.index() == 1

    return {value.name or "" for value in graph.outputs if is_native(value)}
