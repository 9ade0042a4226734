"""The mixer with a log of updates beside each state."""

from typing import Any

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.batch import request_spans, state_row
from ortgdn.reference.delta import split_capsule
from ortgdn.reference.elementwise import Float64, widen
from ortgdn.reference.mixer import gated_delta_mixer
from ortgdn.schemas import MOST_CAPTURED

LOG_HEADER, LOG_CAPACITY = 32, MOST_CAPTURED
STARTS = 2**16
"""A log's start counts modulo this."""


def logged_delta_mixer(
    projection: Array,
    conv_weight: Array,
    conv_bias: Array | None,
    a_log: Array,
    dt_bias: Array,
    norm_weight: Array,
    gates: Array | None,
    z: Array | None,
    past_conv: Array,
    past_recurrent: Array,
    past_log: Array,
    cu_seqlens: Array,
    state_slots: Array,
    past_lengths: Array,
    max_length: Array | None = None,
    short_requests: Array | None = None,
    *,
    num_key_heads: int,
    num_value_heads: int,
    key_head_size: int,
    value_head_size: int,
    qk_epsilon: float = 1e-6,
    qk_min_norm: float = 0.0,
    scale: float = 0.0,
    norm_epsilon: float = 1e-6,
    norm_activation: str = "silu",
) -> tuple[Float64, Float64, Float64, Float64]:
    """Returns `output`, `present_conv`, `present_recurrent` and `present_log`."""
    attributes: dict[str, Any] = {
        "num_key_heads": num_key_heads,
        "num_value_heads": num_value_heads,
        "key_head_size": key_head_size,
        "value_head_size": value_head_size,
        "qk_epsilon": qk_epsilon,
        "qk_min_norm": qk_min_norm,
        "scale": scale,
        "norm_epsilon": norm_epsilon,
        "norm_activation": norm_activation,
        "state_update_capacity": MOST_CAPTURED,
    }
    weights = conv_weight, conv_bias, a_log, dt_bias, norm_weight
    channels, _, width = conv_weight.shape
    rings, states, logs = widen(past_conv), widen(past_recurrent), widen(past_log)
    output = np.zeros((len(projection), num_value_heads * value_head_size))
    for i, span in enumerate(request_spans(len(projection), len(state_slots), cu_seqlens)):
        row, length = state_row(state_slots, i, len(rings)), span.stop - span.start
        if row is None or not length:
            continue
        ring, past = rings[row], int(past_lengths[i])
        state = logged_state(states[row], logs[row], past)
        history = ring[np.arange(past - width + 1, past) % len(ring)].T
        own = (None if x is None else x[None, span] for x in (gates, z))
        (output[span],), _, (after,), _, (capsule,) = gated_delta_mixer(
            projection[None, span], *weights, history[None], state[None], *own, **attributes
        )

        is_short = length <= MOST_CAPTURED
        for t in range(0 if is_short else max(length - width + 1, 0), length):
            ring[(past + t) % len(ring)] = projection[span.start + t, :channels]
        starts, decays, keys, deltas = split_log(logs[row], state.shape)
        if not is_short:
            states[row], starts[:] = after, (past + length) % STARTS
            continue
        new_decays, new_keys, new_deltas = split_capsule(capsule, MOST_CAPTURED, state.shape)
        for head in range(num_value_heads):
            count = int(past - starts[head]) % STARTS
            if count + length > LOG_CAPACITY:
                states[row, head], starts[head], count = state[head], past % STARTS, 0
            entries = head, slice(count, count + length)
            decays[entries] = new_decays[:length, head, 0]
            keys[entries] = new_keys[:length, head * num_key_heads // num_value_heads]
            deltas[entries] = new_deltas[:length, head]
    return output, rings, states, logs


def split_log(log: Array, state_shape: tuple[int, ...]) -> tuple[Array, Array, Array, Array]:
    """Views of the starts `[..., Hv]`, decays `[..., Hv, 8]`, keys `[..., Hv, 8, Dk]` and deltas
    `[..., Hv, 8, Dv]`. `state_shape` ends in `Dv, Dk`."""
    value_size, key_size = state_shape[-2:]
    entries = log[..., LOG_HEADER:].reshape(*log.shape[:-1], LOG_CAPACITY, key_size + value_size)
    decays = log[..., :LOG_CAPACITY]
    return log[..., LOG_HEADER - 1], decays, entries[..., :key_size], entries[..., key_size:]


def logged_state(state: Array, log: Array, past: int) -> Float64:
    """One request's `[Hv, Dv, Dk]` state after `past` tokens, given its rows of the pools."""
    result = widen(state)
    for head, (start, decays, keys, deltas) in enumerate(
        zip(*split_log(widen(log), state.shape), strict=True)
    ):
        for t in range(int(past - start) % STARTS):
            result[head] = decays[t] * result[head] + np.outer(deltas[t], keys[t])
    return result
