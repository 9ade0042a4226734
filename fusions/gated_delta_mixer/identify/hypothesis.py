"""A claim about what a region computes, in a form that can be evaluated."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ortgdn.fusions.gated_delta_mixer.region import CAPTURE_SWITCH
from ortgdn.fusions.layer import OUTPUTS, Formula
from ortgdn.reference import gated_delta_mixer
from ortgdn.reference.elementwise import Array

_ROUNDING = 1e-6


@dataclass(frozen=True)
class Channels:
    """Where the mixer's inputs lie among a region's sources, set side by side."""

    qkv: Array
    z: Array
    b: Array
    a: Array

    def packed(self) -> Array:
        return np.concatenate([self.qkv, self.z, self.b, self.a])


@dataclass(frozen=True)
class Hypothesis:
    formula: Formula
    channels: Channels
    weights: Mapping[str, Array]
    """By the mixer's names for them."""

    def name_of(self, constant: Array) -> str | None:
        """Which of the weights `constant` holds, in any of the ways that exporters store them."""
        weights = self.weights
        if constant.ndim == 3 and constant.shape[1] == 1:
            taps = weights["conv_weight"]
            extra = constant.shape[2] - taps.shape[2]
            if extra >= 0 and np.array_equal(constant, np.pad(taps, ((0, 0), (0, 0), (extra, 0)))):
                return "conv_weight"
        rate = np.exp(weights["a_log"])
        for name, vector in {**weights, "rate": rate, "negative rate": -rate}.items():
            slack = _ROUNDING * (name == "a_log")  # it may have been through exp and log
            if constant.size % vector.size == 0 and np.allclose(
                constant.reshape(-1, vector.size), vector.ravel(), rtol=_ROUNDING, atol=slack
            ):
                return name
        return None

    def evaluate(self, tokens: Array, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The mixer's outputs in float64, given the sources side by side and the other inputs."""
        inputs = dict(inputs)
        switch = inputs.pop(CAPTURE_SWITCH, np.ones(1))
        with np.errstate(all="ignore"):
            results = gated_delta_mixer(
                tokens[..., self.channels.packed()],
                **{"conv_bias": None, **self.weights, **inputs},  # type: ignore[arg-type]
                **self.formula.attributes(),
            )
        outputs = dict(zip(OUTPUTS, results, strict=True))
        if not switch[0]:
            outputs["recurrent_update"] = np.zeros_like(outputs["recurrent_update"])
        return outputs
