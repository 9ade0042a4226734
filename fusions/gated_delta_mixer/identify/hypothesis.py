"""A claim about what a region computes, in a form that can be evaluated."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from ortgdn.arrays import Array
from ortgdn.fusions.gated_delta_mixer.region import CAPTURE_SWITCH
from ortgdn.fusions.layer import OUTPUTS, Formula
from ortgdn.reference import gated_delta_mixer

_ROUNDING = 1e-6
_VAST = 1e30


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

    def magnification(self, tokens: Array, inputs: Mapping[str, Array]) -> Array:
        """For each element of the output, how much the norms enlarge earlier rounding.

        That is a lot where `q` or `k` is small, or where `q` all but misses the state: a head's
        values then cancel, and the gated norm scales up what is left.
        """
        # With an open gate and a vast epsilon, the gated norm only divides by a known number.
        # With an epsilon of 1, the q/k norm leaves small heads small.
        formula = replace(
            self.formula, norm_activation="sigmoid", norm_epsilon=_VAST**2, qk_epsilon=1.0
        )
        size, tokens = formula.geometry.value_size, tokens.copy()
        tokens[..., self.channels.z] = _VAST
        bare = Hypothesis(formula, self.channels, {**self.weights, "norm_weight": np.ones(size)})
        heads = bare.evaluate(tokens, inputs)["output"].reshape(-1, len(self.channels.b), size)
        with np.errstate(all="ignore"):
            squares = np.mean((heads * _VAST) ** 2, axis=-1)
            ratios = np.sqrt(squares.max() / (squares + self.formula.norm_epsilon))
        return np.repeat(np.nan_to_num(ratios, posinf=_VAST), size, axis=-1)
