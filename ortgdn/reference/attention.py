"""Softmax attention with head norms, rotation and an output gate, on padded or packed tokens."""

from typing import Any

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.cache import Requests
from ortgdn.reference.elementwise import Float64, sigmoid, widen
from ortgdn.reference.norm import rms_norm
from ortgdn.reference.rotary import angles, rotate


def gated_attention(
    query: Array | None,
    key: Array,
    value: Array,
    gate: Array | None,
    query_gain: Array | None,
    key_gain: Array | None,
    cos: Array | None,
    sin: Array | None,
    past_key: Array,
    past_value: Array,
    cu_seqlens: Array | None = None,
    past_lengths: Array | None = None,
    block_table: Array | None = None,
    table_starts: Array | None = None,
    max_length: Array | None = None,
    seqlens_k: Array | None = None,
    total_sequence_length: Array | None = None,
    position_ids: Array | None = None,
    selection: Array | None = None,
    wanted: Array | None = None,
    *,
    num_heads: int,
    kv_num_heads: int = 0,
    head_size: int = 0,
    scale: float = 0.0,
    causal: int = 1,
    window: int = 0,
    epsilon: float = 1e-6,
    query_column: int = 0,
    key_column: int = 0,
    value_column: int = 0,
    gate_column: int = 0,
    query_stride: int = 0,
    mrope_layout: str = "sectioned",
    mrope_height: int = 0,
    mrope_width: int = 0,
) -> tuple[Float64, Float64, Float64]:
    """Returns `output` `[tokens..., Hq * D]`, `present_key` and `present_value`.

    It gives every token's output, whichever are `wanted`.
    """
    tokens, (_, kv_heads, _, size) = int(np.prod(key.shape[:-1])), past_key.shape
    requests = Requests.read(
        key.shape[:-1],
        (seqlens_k, total_sequence_length),
        (cu_seqlens, past_lengths, block_table, table_starts),
    )
    keys, values = requests.cache(past_key), requests.cache(past_value)

    def heads(x: Array, column: int, count: int, stride: int = 0) -> Float64:
        columns = column + np.arange(count)[:, None] * (stride or size) + np.arange(size)
        return widen(x).reshape(tokens, x.shape[-1])[:, columns]

    def rotated(x: Float64, gain: Array | None, span: slice, cache_rows: Array) -> Float64:
        x = rms_norm(x[span], gain, epsilon)
        if cos is None or sin is None:
            return x
        ids = cache_rows if position_ids is None else position_ids.reshape(-1, tokens)[:, span]
        return rotate(x, angles(cos, sin, ids, (mrope_layout, mrope_height, mrope_width)))

    count = 0 if query is None else num_heads
    q = heads(key if query is None else query, query_column, count, query_stride)
    k, v = heads(key, key_column, kv_heads), heads(value, value_column, kv_heads)
    output = np.zeros_like(q)
    for span, new, end, blocks, rows in requests.each(keys.shape[2]):
        held = np.arange(len(rows))
        keys[blocks[new], :, rows[new]] = rotated(k, key_gain, span, new)
        values[blocks[new], :, rows[new]] = v[span]
        queries = rotated(q, query_gain, span, new) * (scale or size**-0.5)
        ahead = held - new[:, None]
        hidden = (ahead > 0) & bool(causal) | (abs(ahead) >= (window or np.inf)) | (held >= end)
        if selection is not None:
            hidden |= [~np.isin(held, chosen) for chosen in selection.reshape(tokens, -1)[span]]
        for head in range(count):
            shared = head // (num_heads // kv_heads)
            scores = queries[:, head] @ keys[blocks, shared, rows].T
            scores[hidden] = -np.inf
            weights = np.exp(scores - scores.max(axis=1, keepdims=True, initial=-1e300))
            weights /= np.maximum(weights.sum(axis=1, keepdims=True), 1)
            output[span, head] = weights @ values[blocks, shared, rows]
    if gate is not None:
        output *= sigmoid(heads(gate, gate_column, count, query_stride))
    return output.reshape(*key.shape[:-1], count * size), keys, values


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
    inputs: dict[str, Any] = {"gate": None, "query_gain": None, "key_gain": None}
    inputs |= {"cos": cos_cache, "sin": sin_cache, "past_key": past_key, "past_value": past_value}
    inputs |= {"seqlens_k": seqlens_k, "total_sequence_length": total_sequence_length}
    return gated_attention(query, key, value, **inputs, num_heads=num_heads)
