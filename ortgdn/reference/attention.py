"""Softmax attention with head norms, rotation and an output gate, on padded or packed tokens."""

from typing import Any

import numpy as np

from ortgdn.reference.batch import request_spans
from ortgdn.reference.elementwise import Array, Float64, sigmoid, widen


def mrope_axes(pairs: int, mrope_layout: str, mrope_height: int, mrope_width: int) -> Array:
    """The axis that each column of the rotary tables follows: 0 for time, 1 height, 2 width."""
    columns = np.arange(pairs)
    if mrope_layout == "sectioned":
        of_width = columns >= pairs - mrope_width
        of_height = columns >= pairs - mrope_width - mrope_height
    else:
        of_width = (columns % 3 == 2) & (columns < 3 * mrope_width)
        of_height = (columns % 3 == 1) & (columns < 3 * mrope_height)
    return np.select([of_width, of_height], [2, 1])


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
    """Returns `output` `[tokens..., Hq * D]`, `present_key` and `present_value`."""
    tokens, (_, kv_heads, _, size) = int(np.prod(key.shape[:-1])), past_key.shape
    keys, values = widen(past_key), widen(past_value)
    if seqlens_k is not None and total_sequence_length is not None:
        # Each row is a request, whose cache is one block.
        batch, width = key.shape[:2]
        block_table = table_starts = np.arange(batch)
        cu_seqlens, ends = np.arange(batch + 1) * width, seqlens_k.ravel() + 1
        past_lengths = np.maximum(ends - width, 0)
        keys, values = (
            _grown(x, past_lengths, total_sequence_length.item()) for x in (keys, values)
        )
    elif cu_seqlens is None or past_lengths is None:
        raise ValueError("give seqlens_k and total_sequence_length, or cu_seqlens and past_lengths")
    else:
        ends = past_lengths + np.diff(cu_seqlens)
    if block_table is None or table_starts is None:
        raise ValueError("give block_table and table_starts with cu_seqlens")

    def heads(x: Array, column: int, count: int, stride: int = 0) -> Float64:
        columns = column + np.arange(count)[:, None] * (stride or size) + np.arange(size)
        return widen(x).reshape(tokens, x.shape[-1])[:, columns]

    def rotated(x: Float64, gain: Array | None, span: slice, cache_rows: Array) -> Float64:
        x = x[span]
        if gain is not None:
            x = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + epsilon) * gain
        if cos is None or sin is None:
            return x
        pairs = cos.shape[1]
        ids = cache_rows if position_ids is None else position_ids.reshape(-1, tokens)[:, span]
        axes = mrope_axes(pairs, mrope_layout, mrope_height, mrope_width)
        positions = np.broadcast_to(ids, (3, len(x)))[axes].T
        c, s = (widen(table[positions, np.arange(pairs)])[:, None] for table in (cos, sin))
        first, second, rest = np.split(x, [pairs, 2 * pairs], axis=-1)
        return np.concatenate([first * c - second * s, second * c + first * s, rest], axis=-1)

    count = 0 if query is None else num_heads
    q = heads(key if query is None else query, query_column, count, query_stride)
    k, v = heads(key, key_column, kv_heads), heads(value, value_column, kv_heads)
    output, block_size = np.zeros_like(q), keys.shape[2]
    for i, span in enumerate(request_spans(tokens, len(past_lengths), cu_seqlens)):
        if table_starts[i] < 0 or span.start == span.stop:
            continue
        held = np.arange(past_lengths[i] + span.stop - span.start)
        new = held[past_lengths[i] :]
        blocks, rows = block_table[table_starts[i] + held // block_size], held % block_size
        keys[blocks[new], :, rows[new]] = rotated(k, key_gain, span, new)
        values[blocks[new], :, rows[new]] = v[span]
        queries = rotated(q, query_gain, span, new) * (scale or size**-0.5)
        ahead = held - new[:, None]
        hidden = (ahead > 0) & bool(causal) | (abs(ahead) >= (window or np.inf)) | (held >= ends[i])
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


def _grown(cache: Float64, pasts: Array, length: int) -> Float64:
    """Each row's past, and then zeros up to `length` at least."""
    held = np.arange(cache.shape[2])[:, None] < pasts.reshape(-1, 1, 1, 1)
    growth = max(length - cache.shape[2], 0)
    return np.pad(np.where(held, cache, 0), [(0, 0), (0, 0), (0, growth), (0, 0)])
