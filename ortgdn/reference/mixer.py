"""The whole layer between its projections, as a composition of the other references."""

import math

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.batch import captured, request_spans, state_row, unpadded
from ortgdn.reference.conv import causal_conv_with_state
from ortgdn.reference.delta import gated_delta_net, split_qkv
from ortgdn.reference.elementwise import Float64, l2_normalize, widen
from ortgdn.reference.norm import gated_rms_norm


def gated_delta_mixer(
    projection: Array,
    conv_weight: Array,
    conv_bias: Array | None,
    a_log: Array,
    dt_bias: Array,
    norm_weight: Array,
    past_conv: Array | None = None,
    past_recurrent: Array | None = None,
    gates: Array | None = None,
    z: Array | None = None,
    lengths: Array | None = None,
    cu_seqlens: Array | None = None,
    state_slots: Array | None = None,
    capture_count: Array | None = None,
    frozen: Array | None = None,
    max_length: Array | None = None,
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
    state_layout: str = "vk",
    conv_state_length: int = 0,
    state_update_capacity: int = 0,
) -> tuple[Float64, Float64, Float64, Float64, Float64]:
    """Returns `output`, `present_conv`, `present_recurrent`, `conv_update`, `recurrent_update`."""
    channels, _, width = conv_weight.shape
    head_shape = (num_value_heads, value_head_size, key_head_size)
    value_width = num_value_heads * value_head_size
    token_axes = projection.shape[:-1]
    tokens = math.prod(token_axes)
    batch = token_axes[0] if cu_seqlens is None else len(cu_seqlens) - 1

    qkv, rest = np.split(projection, [channels], axis=-1)
    if z is None:
        z, rest = np.split(rest, [value_width], axis=-1)
    if gates is None:
        gates = rest[..., : 2 * num_value_heads]
    qkv, z = qkv.reshape(tokens, channels), z.reshape(tokens, value_width)
    b, a = np.split(gates.reshape(tokens, 2 * num_value_heads), 2, axis=-1)

    conv = np.zeros((batch, channels, conv_state_length or width - 1))
    if past_conv is not None:
        conv = widen(past_conv)
    recurrent = np.zeros((batch, *head_shape))
    if past_recurrent is not None:
        recurrent = value_major(widen(past_recurrent), state_layout)

    capacity = state_update_capacity
    entry_size = num_value_heads + num_key_heads * key_head_size + value_width
    output = np.zeros((tokens, value_width))
    conv_update = np.zeros((batch, capacity, channels))
    recurrent_update = np.zeros((batch, capacity * entry_size))
    for i, span in enumerate(request_spans(tokens, batch, cu_seqlens)):
        row = state_row(state_slots, i, len(conv))
        if row is None:
            continue
        real = unpadded(span, lengths, i)
        count = captured(real.stop - real.start, capacity, capture_count, i)
        conv_update[i, :count] = qkv[real][:count]
        mixed, (new_conv,), _ = causal_conv_with_state(
            qkv[None, real],
            conv_weight,
            conv_bias,
            conv[None, row],
            activation="silu",
            channels_last=1,
            state_length=conv_state_length,
            state_channels_last=0,
        )
        q, k, v = split_qkv(mixed, *head_shape)
        o, (new_recurrent,), (recurrent_update[i],) = gated_delta_net(
            l2_normalize(q, qk_epsilon, qk_min_norm),
            l2_normalize(k, qk_epsilon, qk_min_norm),
            v,
            decay=a[None, real],
            beta=b[None, real],
            initial_state=recurrent[None, row],
            a_log=a_log,
            dt_bias=dt_bias,
            capture_count=np.array([count]),
            gate_activation="softplus",
            beta_activation="sigmoid",
            scale=scale,
            state_update_capacity=capacity,
        )
        if frozen is None or not frozen[i]:
            conv[row], recurrent[row] = new_conv, new_recurrent
        output[real] = gated_rms_norm(
            o.reshape(-1, value_width),
            norm_weight,
            z[real],
            activation=norm_activation,
            epsilon=norm_epsilon,
        )
    output = output.reshape(*token_axes, value_width)
    return output, conv, value_major(recurrent, state_layout), conv_update, recurrent_update


def value_major(state: Float64, state_layout: str) -> Float64:
    """A view of a recurrent state as `[..., Dv, Dk]`. Applied again, it restores the layout."""
    return state if state_layout == "vk" else state.swapaxes(-1, -2)
