"""Seeded inputs that tell a gated delta net from its look-alikes."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from ortgdn.arrays import Array
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.identify.hypothesis import Hypothesis
from ortgdn.fusions.gated_delta_mixer.identify.sizes import Size
from ortgdn.fusions.gated_delta_mixer.region import CAPTURE_SWITCH, Region

_LARGEST = 2**28
"""Elements in one input of a trial."""
_QUIET_KEY, _QUIET_VALUE, _QUICK_DECAY = 1e-4, 3e-2, 30
"""What a mixed regime multiplies its odd heads by."""


@dataclass(frozen=True)
class Regime:
    """The magnitudes of a trial's inputs."""

    name: str
    qkv: float = 1.0
    """The size of the conv's output."""
    state: float = 1.0
    z: float = 1.0
    decay: float = 0.3
    """The typical log decay of one token."""
    b_offset: float = 0.0
    saturated: bool = False
    """Whether `a` and `b` are far out on both sides, in place of `decay` and `b_offset`."""
    mixed: bool = False
    """Whether every other head is quiet enough for the epsilons to count, and forgets quickly."""

    def factors(self, heads: int, odd: float) -> Array:
        return np.resize([1.0, odd if self.mixed else 1.0], heads)


LOUD = Regime("large", qkv=1e3, state=1e3, z=3)
"""Every epsilon vanishes beside these."""
ORDINARY = Regime("ordinary")
MIXED = Regime("mixed", decay=0.01, b_offset=1, mixed=True)
"""For the one trial of each size. In the even heads, an early token still counts at the end of a
chunk. The odd ones show a wrong factor, which a norm would hide, and a wrong curve of the decay."""
EDGES = (
    Regime("tiny", qkv=1e-4, state=1e-4),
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
        "capture_count": np.resize([size.length + 3, 1, 0], size.batch),
        CAPTURE_SWITCH: np.array([size.captures]),
    }
    inputs = {role: counts[role].astype(np.int32) for role in counts.keys() & region.inputs.keys()}
    width = sum(source.width for source in region.sources)
    if size.batch * max([size.length * width, *map(math.prod, state_shapes.values())]) > _LARGEST:
        raise DeclinedError(f"it is too large to check at {size}")
    for role, shape in state_shapes.items():
        inputs[role] = np.zeros((size.batch, *shape), np.float32)
    axes = (size.batch, size.length) if region.token_axes == 2 else (int(lengths.sum()),)
    numbers = np.arange(width, dtype=np.float32) + 1
    return Trial(size, np.tile(numbers, (*axes, 1)), inputs)


@functools.lru_cache(maxsize=3)
def _normal(shape: tuple[int, ...], draw: int) -> Array:
    return np.random.default_rng((*shape, draw)).standard_normal(shape, np.float32)


def randomised(template: Trial, hypothesis: Hypothesis, regime: Regime, draw: int = 0) -> Trial:
    """`template` refilled, so that the conv and gates land in `regime` if `hypothesis` is right.

    Each `draw` has other numbers.
    """
    channels, weights = hypothesis.channels, hypothesis.weights
    tokens = _normal(template.tokens.shape, draw).copy()
    conv_scales = _conv_scales(hypothesis, regime)
    heads = len(channels.a)
    tokens[..., channels.qkv] *= conv_scales
    tokens[..., channels.z] *= regime.z

    # Chunked forms subtract running sums of the log decay, which must stay small to be exact.
    rate = np.exp(weights["a_log"].clip(-30, 30))
    spread = np.exp(0.5 * tokens[..., channels.a])
    if regime.saturated:
        softplus = np.minimum(np.resize([25, 1e-12, 8, 1e-3], heads) * spread, 30 / rate)
        tokens[..., channels.b] += np.resize([25, -12, 9], heads)
    else:
        decay = regime.decay * regime.factors(heads, _QUICK_DECAY)
        softplus = np.maximum(decay * spread / rate, 1e-3)
        tokens[..., channels.b] += regime.b_offset
    tokens[..., channels.a] = np.log(np.expm1(np.minimum(softplus, 60))) - weights["dt_bias"]

    inputs = dict(template.inputs)
    state = regime.state * regime.factors(heads, _QUIET_VALUE)[:, None, None]
    for role, scale in (("past_conv", conv_scales[:, None]), ("past_recurrent", state)):
        if role in inputs:
            inputs[role] = _normal(inputs[role].shape, draw) * np.asarray(scale, np.float32)
    return Trial(template.size, tokens, inputs)


def _conv_scales(hypothesis: Hypothesis, regime: Regime) -> Array:
    """For each channel, the input size that gives the conv's output the regime's size."""
    gains = np.linalg.norm(hypothesis.weights["conv_weight"], axis=(1, 2))
    geometry = hypothesis.formula.geometry
    keys = regime.factors(geometry.key_heads, _QUIET_KEY).repeat(geometry.key_size)
    values = regime.factors(geometry.value_heads, _QUIET_VALUE).repeat(geometry.value_size)
    sizes = regime.qkv * np.concatenate([keys, keys, values])
    # SiLU turns large negative values into rounding noise. No q or k head may be only that,
    # because its norm would blow the noise up.
    qk = sizes[: 2 * geometry.key_channels]
    np.minimum(qk, 100, out=qk)
    np.minimum(qk[::4], 1, out=qk[::4])
    scales: Array = sizes / np.maximum(gains, 0.1 * gains.mean() or 1)
    return scales
