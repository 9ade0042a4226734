"""A claim about what a region computes, in a form that can be evaluated."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ortgdn.fusions.layer import OUTPUTS, Formula
from ortgdn.reference import gated_delta_mixer
from ortgdn.reference.elementwise import Array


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

    def evaluate(self, tokens: Array, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The mixer's outputs in float64, given the sources side by side and the other inputs."""
        with np.errstate(all="ignore"):
            results = gated_delta_mixer(
                tokens[..., self.channels.packed()],
                **{"conv_bias": None, **self.weights, **inputs},  # type: ignore[arg-type]
                **self.formula.attributes(),
            )
        return dict(zip(OUTPUTS, results, strict=True))
