"""The write to several residual streams, and their gated mix."""

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.elementwise import Float64, activate, widen
from ortgdn.reference.matrices import matrices_of
from ortgdn.reference.norm import rms_norm


def stream_mix(
    streams: Array,
    gain: Array,
    block_output: Array | None,
    block_gate: Array | None,
    *matrices: Array | None,
    num_branches: int,
    epsilon: float = 1e-5,
    silu_alpha: float = 1.0,
    reduction_scale: float = 1.0,
    gate_div: float = 1.0,
    gate_mul: float = 1.0,
    accuracy_level: int = 0,
) -> tuple[Float64, ...]:
    """Returns the output, the streams and, with `inject`, the post gate. Nothing is rounded."""
    down, up, *inject = matrices_of(matrices)
    apart = (*streams.shape[:-1], num_branches, streams.shape[-1] // num_branches)
    summed = widen(streams).reshape(apart)
    if block_output is not None and block_gate is not None:
        summed = summed + widen(block_gate)[..., None] * widen(block_output)[..., None, :]
    normed = rms_norm(summed, gain.reshape(apart[-2:]), epsilon).reshape(streams.shape)
    mix = activate(up.times(activate(silu_alpha * down.times(normed), "silu")), "sigmoid")
    output = reduction_scale * (normed * mix).reshape(apart).sum(axis=-2, dtype=np.float64)
    gates = (gate_mul * activate(each.times(normed) / gate_div, "sigmoid") for each in inject)
    return output, summed.reshape(streams.shape), *gates
