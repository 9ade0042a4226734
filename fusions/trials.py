"""Seeded inputs that tell a gated delta net from its look-alikes."""

import functools
from dataclasses import dataclass

import numpy as np

from ortgdn.fusions.reading import Reading
from ortgdn.fusions.region import Region
from ortgdn.fusions.sizes import Size
from ortgdn.reference.elementwise import Array


@dataclass(frozen=True)
class Regime:
    """The magnitudes of a trial's inputs."""

    name: str
    qkv: float = 1.0
    state: float = 1.0
    z: float = 1.0
    decay: float = 0.3
    """The typical log decay of one token."""
    b_offset: float = 0.0
    saturated: bool = False
    """Whether `a` and `b` are far out on both sides, in place of `decay` and `b_offset`."""


LOUD = Regime("large", qkv=1e3, state=1e3, z=3)
"""Every epsilon vanishes beside these."""
ORDINARY = Regime("ordinary")
LONG_MEMORY = Regime("slowly decaying", decay=0.01, b_offset=1)
"""An early token still counts at the end of a chunk."""
SPOT_CHECKS = (ORDINARY, Regime("tiny", qkv=1e-4, state=1e-4))
EDGES = (
    *SPOT_CHECKS,
    Regime("small", qkv=1e-2, state=1e-2),
    Regime("faint", state=1e-2, b_offset=-3),
    Regime("minute", qkv=1e-7),
    Regime("vanishing", qkv=1e-13),
    Regime("zero", qkv=0),
    Regime("huge", qkv=1e4, state=1e4, z=100),
    Regime("saturating", saturated=True),
    Regime("quickly decaying", decay=4),
)


@dataclass(frozen=True)
class Trial:
    size: Size
    tokens: Array
    """The sources side by side."""
    inputs: dict[str, Array]
    """The states and per-request integers, by the mixer's names for them."""

    def opening(self, count: int) -> "Trial":
        """The first `count` tokens of the first request, which depend on nothing else."""
        count = min(count, self.size.length)
        inputs = {role: array[:1] for role, array in self.inputs.items()}
        if "lengths" in inputs:
            inputs["lengths"] = np.array([count])
        if "cu_seqlens" in inputs:
            inputs["cu_seqlens"] = np.array([0, count])
        tokens = self.tokens[:count] if "cu_seqlens" in inputs else self.tokens[:1, :count]
        return Trial(Size(1, count), tokens, inputs)


def numbered(region: Region, size: Size, state_shapes: dict[str, tuple[int, ...]]) -> Trial:
    """Each source channel holds its own number, from 1, and the states are zero."""
    # The first request is full, and the others are shorter or empty where that can be said.
    lengths = np.array([max(size.length - 3 * i, 0) for i in range(size.batch)])
    counts = {
        "lengths": lengths,
        "cu_seqlens": np.cumsum([0, *lengths]),
        "capture_count": np.resize([8, 1, 0], size.batch),
    }
    inputs = {role: counts[role].astype(np.int32) for role in counts.keys() & region.inputs.keys()}
    for role, shape in state_shapes.items():
        inputs[role] = np.zeros((size.batch, *shape), np.float32)
    axes = (size.batch, size.length) if region.token_axes == 2 else (int(lengths.sum()),)
    numbers = np.arange(sum(source.width for source in region.sources), dtype=np.float32) + 1
    return Trial(size, np.tile(numbers, (*axes, 1)), inputs)


@functools.lru_cache(maxsize=3)
def _normal(shape: tuple[int, ...]) -> Array:
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def randomised(template: Trial, reading: Reading, regime: Regime) -> Trial:
    """`template` refilled. The gates land where `regime` wants them if `reading` is right."""
    channels = reading.channels
    tokens = _normal(template.tokens.shape).copy()
    tokens[..., channels.qkv] *= regime.qkv
    tokens[..., channels.z] *= regime.z
    if regime.saturated:
        heads = np.arange(len(channels.a))
        tokens[..., channels.a] += np.array([-30, 25, 8, -8])[heads % 4]
        tokens[..., channels.b] += np.array([-12, 25, 9])[heads % 3]
    else:
        rate = np.exp(reading.weights["a_log"].clip(-30, 30))
        softplus = (regime.decay * np.exp(0.5 * tokens[..., channels.a]) / rate).clip(1e-3, 30)
        tokens[..., channels.a] = np.log(np.expm1(softplus)) - reading.weights["dt_bias"]
        tokens[..., channels.b] += regime.b_offset
    inputs = dict(template.inputs)
    for role, scale in (("past_conv", regime.qkv), ("past_recurrent", regime.state)):
        if role in inputs:
            inputs[role] = _normal(inputs[role].shape) * np.float32(scale)
    return Trial(template.size, tokens, inputs)
