"""Causal softmax attention on a padded batch, with one cache for each row."""

import numpy as np

from ortgdn.reference.elementwise import Array, Float64, widen


def group_query_attention(
    query: Array,
    key: Array,
    value: Array,
    past_key: Array,
    past_value: Array,
    seqlens_k: Array,
    total_sequence_length: Array,
    cos_cache: Array | None = None,
    sin_cache: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    do_rotary: int = 0,
) -> tuple[Float64, Float64, Float64]:
    """Returns `output` `[B, S, Hq * D]`, `present_key` and `present_value`."""
    tokens, (length, size) = query.shape[1], past_key.shape[2:]

    def heads(row: Array, count: int, positions: Array | None = None) -> Float64:
        x = widen(row).reshape(tokens, count, size).swapaxes(0, 1)
        if positions is None or cos_cache is None or sin_cache is None:
            return x
        turns = cos_cache[positions] + 1j * widen(sin_cache[positions])
        first, second, rest = np.split(x, [turns.shape[1], 2 * turns.shape[1]], axis=-1)
        turned = (first + 1j * second) * turns
        return np.concatenate([turned.real, turned.imag, rest], axis=-1)

    growth = [(0, 0), (0, 0), (0, max(total_sequence_length.item() - length, 0)), (0, 0)]
    keys, values = np.pad(widen(past_key), growth), np.pad(widen(past_value), growth)
    output, shared = np.zeros(query.shape), np.arange(num_heads) * kv_num_heads // num_heads
    for i, end in enumerate(seqlens_k + 1 if tokens else ()):
        new = np.arange(end - tokens, end)
        keys[i][:, new] = heads(key[i], kv_num_heads, new)
        values[i][:, new] = heads(value[i], kv_num_heads)
        scores = heads(query[i], num_heads, new) @ keys[i, shared, :end].mT * size**-0.5
        scores[:, np.arange(end) > new[:, None]] = -np.inf
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        attended = weights / weights.sum(axis=-1, keepdims=True) @ values[i, shared, :end]
        output[i] = attended.swapaxes(0, 1).reshape(tokens, -1)
    return output, keys, values
