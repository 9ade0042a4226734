"""The gated delta rule and its capsules."""

import math

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.batch import captured, request_spans
from ortgdn.reference.elementwise import Float64, activate, l2_normalize, sigmoid, softplus, widen


def gated_delta_net(
    query: Array,
    key: Array | None = None,
    value: Array | None = None,
    cu_seqlens: Array | None = None,
    decay: Array | None = None,
    beta: Array | None = None,
    initial_state: Array | None = None,
    a_log: Array | None = None,
    dt_bias: Array | None = None,
    capture_count: Array | None = None,
    state_update_active: Array | None = None,
    *,
    update_rule: str = "gated_delta",
    gate_activation: str = "none",
    gate_lower_bound: float = -5.0,
    beta_activation: str = "none",
    qk_l2_norm: int = 0,
    scale: float = 0.0,
    state_update_capacity: int = 0,
    chunk_size: int = 64,
) -> tuple[Float64, Float64, Float64]:
    """Returns `output`, `final_state` and `state_update`."""
    if (decay is not None, beta is not None) != ("gated" in update_rule, "delta" in update_rule):
        raise ValueError(f"decay and beta do not suit update_rule {update_rule!r}")
    if key is None or value is None:
        if initial_state is None:
            raise ValueError("packed QKV needs initial_state")
        query, key, value = split_qkv(query, *initial_state.shape[1:])
    *token_axes, key_heads, key_size = key.shape
    value_heads, value_size = value.shape[-2:]
    tokens = math.prod(token_axes)

    if cu_seqlens is not None:
        batch = len(cu_seqlens) - 1
    elif len(token_axes) == 2:
        batch = token_axes[0]
    elif initial_state is not None:
        batch = len(initial_state)
    else:
        raise ValueError("one packed token axis needs cu_seqlens or initial_state")

    q = widen(query).reshape(tokens, key_heads, key_size)
    k = widen(key).reshape(q.shape)
    v = widen(value).reshape(tokens, value_heads, value_size)
    if qk_l2_norm:
        q, k = l2_normalize(q, 1e-12), l2_normalize(k, 1e-12)

    g = np.zeros((tokens, value_heads, 1))
    if decay is not None:
        per_key = decay.ndim == value.ndim
        g = widen(decay).reshape(tokens, value_heads, key_size if per_key else 1)
    if a_log is not None and dt_bias is not None:
        g = _log_decay(g, a_log, dt_bias, gate_activation, gate_lower_bound)
    retention = np.exp(g)
    rate = None
    if beta is not None:
        rate = activate(widen(beta).reshape(tokens, value_heads, 1), beta_activation)

    state = np.zeros((batch, value_heads, value_size, key_size))
    if initial_state is not None:
        state = widen(initial_state)
    output, u = np.zeros_like(v), v.copy()
    spans = request_spans(tokens, batch, cu_seqlens)
    queries, keys = _share(q, value_heads), _share(k, value_heads)
    for i, span in enumerate(spans):
        for t in range(span.start, span.stop):
            if rate is not None:
                u[t] = rate[t] * (v[t] - _read(state[i], retention[t] * keys[t]))
            _advance(state[i], retention[t], keys[t], u[t])
            output[t] = _read(state[i], queries[t])
    output *= scale or key_size**-0.5

    sections = (retention, k, u)
    entry_size = sum(math.prod(section.shape[1:]) for section in sections)
    update = np.zeros((batch, state_update_capacity * entry_size))
    if state_update_capacity and (state_update_active is None or state_update_active[0]):
        for i, span in enumerate(spans):
            count = captured(span.stop - span.start, state_update_capacity, capture_count, i)
            padding = [(0, state_update_capacity - count), (0, 0), (0, 0)]
            update[i] = np.concatenate([np.pad(x[span][:count], padding) for x in sections], None)
    return output.reshape(value.shape), state, update


def split_qkv(
    qkv: Array, value_heads: int, value_size: int, key_size: int
) -> tuple[Array, Array, Array]:
    """Packed `[tokens..., 2 * Hk * Dk + Hv * Dv]` as three `[tokens..., heads, size]` arrays."""
    *token_axes, width = qkv.shape
    key_width = (width - value_heads * value_size) // 2
    q, k, v = np.split(qkv, [key_width, 2 * key_width], axis=-1)
    key_shape = (*token_axes, key_width // key_size, key_size)
    value_shape = (*token_axes, value_heads, value_size)
    return q.reshape(key_shape), k.reshape(key_shape), v.reshape(value_shape)


def split_capsule(
    capsule: Array, capacity: int, state_shape: tuple[int, ...], *, per_key_decay: bool = False
) -> tuple[Array, Array, Array]:
    """Views of one request's decays, keys and deltas, each `[capacity, heads, size]`.

    `state_shape` is `(Hv, Dv, Dk)`. A scalar decay has size 1.
    """
    value_heads, value_size, key_size = state_shape
    keys_start = capacity * value_heads * (key_size if per_key_decay else 1)
    deltas_start = len(capsule) - capacity * value_heads * value_size
    decays, keys, deltas = np.split(capsule, [keys_start, deltas_start])
    return (
        decays.reshape(capacity, value_heads, -1),
        keys.reshape(capacity, -1, key_size),
        deltas.reshape(capacity, value_heads, value_size),
    )


def replay_capsule(
    state: Array, capsule: Array, count: int, *, capacity: int, per_key_decay: bool = False
) -> Float64:
    """One request's `[Hv, Dv, Dk]` state after the first `count` entries of its capsule."""
    result = widen(state)
    if count:
        decays, keys, deltas = split_capsule(
            widen(capsule), capacity, state.shape, per_key_decay=per_key_decay
        )
        for t in range(count):
            _advance(result, decays[t], _share(keys[t], len(state)), deltas[t])
    return result


def _log_decay(
    decay: Float64, a_log: Array, dt_bias: Array, activation: str, lower_bound: float
) -> Float64:
    shifted = decay + widen(dt_bias).reshape(len(a_log), -1)
    rate = np.exp(widen(a_log))[:, None]
    match activation:
        case "softplus" | "qwen":
            return -rate * softplus(shifted)
        case "sigmoid" | "kda":
            return lower_bound * sigmoid(rate * shifted)
    raise ValueError(f"a_log and dt_bias do not suit gate_activation {activation!r}")


def _share(x: Float64, value_heads: int) -> Float64:
    """`[..., Hk, Dk]` as `[..., Hv, Dk]`: consecutive value heads share a key head."""
    return np.repeat(x, value_heads // x.shape[-2], axis=-2)


def _read(state: Float64, x: Float64) -> Float64:
    """`S x` for each head."""
    return (state @ x[:, :, None])[:, :, 0]


def _advance(state: Float64, decay: Float64, key: Float64, delta: Float64) -> None:
    """`S = S * decay + u k^T` for each head, in place."""
    state *= decay[:, None, :]
    state += np.einsum("hv,hk->hvk", delta, key)
