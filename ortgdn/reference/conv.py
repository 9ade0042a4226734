"""The causal convolutions."""

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.batch import captured, request_spans
from ortgdn.reference.elementwise import Float64, activate, widen


def causal_conv_with_state(
    input: Array,
    weight: Array,
    bias: Array | None = None,
    past_state: Array | None = None,
    *,
    activation: str = "none",
    ndim: int = 1,
    dilation: int = 1,
    channels_last: int = 0,
    state_window: int = 0,
    input_channels: int = 0,
    input_channel_offset: int = 0,
    state_length: int = 0,
    state_channels_last: int = -1,
    state_update_capacity: int = 0,
) -> tuple[Float64, Float64, Float64]:
    """Returns `output`, `present_state` and `state_update`."""
    if ndim != 1:
        raise ValueError(f"ndim is {ndim}, expected 1")
    channels, _, width = weight.shape
    length = state_length or (width - 1) * dilation
    state_is_last = channels_last if state_channels_last < 0 else state_channels_last

    # Work in [B, time, C].
    x = widen(input) if channels_last else widen(input).swapaxes(1, 2)
    if x.ndim == 3:
        x = x[..., input_channel_offset:][..., : input_channels or None]
    batch, steps, *channel_axes = x.shape
    x = x.reshape(batch, steps, channels)
    past = np.zeros((batch, length, channels))
    if past_state is not None:
        newest = widen(past_state[-1] if state_window else past_state)
        past = newest.reshape(past.shape) if state_is_last else newest.swapaxes(1, 2)

    history = np.concatenate([past, x], axis=1)
    y = np.zeros_like(x) if bias is None else np.zeros_like(x) + widen(bias)
    for tap in range(width):
        first = length - (width - 1 - tap) * dilation
        y += widen(weight)[:, 0, tap] * history[:, first : first + steps]
    y = activate(y, activation)

    def state_after(tokens: int) -> Float64:
        state = history[:, tokens : tokens + length]
        return (
            state.reshape(batch, length, *channel_axes) if state_is_last else state.swapaxes(1, 2)
        )

    present = state_after(steps)
    if state_window:
        earlier = range(steps - state_window + 1, steps)
        slots = [state_after(n) if n > 0 else np.zeros_like(present) for n in earlier]
        present = np.stack([*slots, present])

    update = np.zeros((batch, state_update_capacity, channels))
    update[:, :steps] = x[:, :state_update_capacity]
    output = y.reshape(batch, steps, *channel_axes) if channels_last else y.swapaxes(1, 2)
    return output, present, update


def varlen_causal_conv_with_state(
    input: Array,
    weight: Array,
    cumulative_sequence_length: Array,
    bias: Array | None,
    initial_state: Array,
    capture_count: Array | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    state_update_capacity: int = 0,
) -> tuple[Float64, Float64, Float64]:
    """Returns `output`, `final_state` and `state_update`."""
    batch, channels, length = initial_state.shape
    output = np.zeros(input.shape)
    state = widen(initial_state)
    update = np.zeros((batch, state_update_capacity, channels))
    for i, span in enumerate(request_spans(len(input), batch, cumulative_sequence_length)):
        x = input[span]
        (output[span],), (state[i],), _ = causal_conv_with_state(
            x[None],
            weight,
            bias,
            state[i][None],
            activation=activation,
            dilation=dilation,
            channels_last=1,
            state_length=length,
            state_channels_last=0,
        )
        count = captured(len(x), state_update_capacity, capture_count, i)
        update[i, :count] = x[:count]
    return output, state, update


def replay_conv_update(state: Array, update: Array, count: int) -> Float64:
    """One request's `[C, L]` state after the first `count` rows of its `[capacity, C]` update."""
    return np.concatenate([widen(state), widen(update[:count]).T], axis=1)[:, count:]
