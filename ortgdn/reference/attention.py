"""Softmax attention with an output gate, on packed tokens and a paged cache."""

import numpy as np

from ortgdn.reference.batch import request_spans
from ortgdn.reference.elementwise import Array, Float64, sigmoid, widen


def gated_attention(
    query: Array | None,
    key: Array,
    value: Array,
    gate: Array | None,
    query_gain: Array,
    key_gain: Array,
    cos: Array,
    sin: Array,
    past_key: Array,
    past_value: Array,
    cu_seqlens: Array,
    past_lengths: Array,
    block_table: Array,
    table_starts: Array,
    max_length: Array | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    causal: int = 1,
    window: int = 0,
    epsilon: float = 1e-6,
    query_column: int = 0,
    key_column: int = 0,
    value_column: int = 0,
    gate_column: int = 0,
    query_stride: int = 0,
) -> tuple[Float64, Float64, Float64]:
    """Returns `output` `[tokens..., Hq * D]`, `present_key` and `present_value`."""
    _, kv_heads, block_size, size = past_key.shape
    tokens = key.shape[-2]

    def heads(x: Array, column: int, count: int, stride: int = 0) -> Float64:
        columns = column + np.arange(count)[:, None] * (stride or size) + np.arange(size)
        return widen(x).reshape(tokens, x.shape[-1])[:, columns]

    def rotated(x: Float64, gain: Array, positions: Array) -> Float64:
        x = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain
        c, s = widen(cos[positions, None]), widen(sin[positions, None])
        first, second, rest = np.split(x, [cos.shape[1], 2 * cos.shape[1]], axis=-1)
        return np.concatenate([first * c - second * s, second * c + first * s, rest], axis=-1)

    count = 0 if query is None else num_heads
    q = heads(key if query is None else query, query_column, count, query_stride)
    k, v = heads(key, key_column, kv_heads), heads(value, value_column, kv_heads)
    keys, values, output = widen(past_key), widen(past_value), np.zeros_like(q)
    for i, span in enumerate(request_spans(tokens, len(past_lengths), cu_seqlens)):
        if table_starts[i] < 0 or span.start == span.stop:
            continue
        seen = np.arange(past_lengths[i] + span.stop - span.start)
        new = seen[past_lengths[i] :]
        blocks, rows = block_table[table_starts[i] + seen // block_size], seen % block_size
        keys[blocks[new], :, rows[new]] = rotated(k[span], key_gain, new)
        values[blocks[new], :, rows[new]] = v[span]
        queries = rotated(q[span], query_gain, new) * (scale or size**-0.5)
        ahead = seen - new[:, None]
        hidden = (ahead > 0) & bool(causal) | (abs(ahead) >= (window or np.inf))
        for head in range(count):
            shared = head // (num_heads // kv_heads)
            scores = queries[:, head] @ keys[blocks, shared, rows].T
            scores[hidden] = -np.inf
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            weights /= weights.sum(axis=1, keepdims=True)
            output[span, head] = weights @ values[blocks, shared, rows]
    if gate is not None:
        output *= sigmoid(heads(gate, gate_column, count, query_stride))
    return output.reshape(*key.shape[:-1], count * size), keys, values
