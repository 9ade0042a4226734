"""ONNX Runtime's indexer and sparse attention, as far as the library has them."""

from typing import Any

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.attention import gated_attention
from ortgdn.reference.elementwise import Float64, widen
from ortgdn.reference.indexer import best_blocks
from ortgdn.reference.norm import rms_norm


def sparse_attention_indexer(
    query: Array,
    key: Array | None,
    query_norm_weight: Array,
    key_norm_weight: Array,
    cos_cache: Array,
    sin_cache: Array,
    mask: Array | None,
    past_key: Array,
    gate: None = None,
    position_bias: None = None,
    head_weights: None = None,
    position_ids: None = None,
    past_sequence_length: Array | None = None,
    past_proj_buffer: None = None,
    *,
    policy_mode: str = "qsa",
    compress_ratio: int,
    token_budget: int,
    epsilon: float = 1e-6,
    scale: float = 0.0,
) -> tuple[Array, Float64]:
    """Returns `selected_indices` and `present_key`."""
    (batch, count, _), (_, past, size), ratio = query.shape, past_key.shape, compress_ratio
    if key is None:
        query, key = np.split(query, [-size], axis=-1)
    if past_sequence_length is None:
        cache = np.concatenate([widen(past_key), widen(key)], axis=1)
    else:
        cache, past = widen(past_key), past_sequence_length.item()
        cache[:, past : past + count] = key
    cos, sin = (np.broadcast_to(widen(x), (batch, *x.shape[-2:])) for x in (cos_cache, sin_cache))

    def turned(x: Float64, gain: Array, request: int, rows: Array | int) -> Float64:
        x, width = rms_norm(x, gain, epsilon), cos.shape[-1]
        swapped = np.hstack([-x[:, width // 2 : width], x[:, : width // 2]])
        x[:, :width] = x[:, :width] * cos[request, rows] + swapped * sin[request, rows]
        return x

    selection = np.full((batch, count, token_budget + ratio - 1), -1, np.int32)
    for i in range(batch):
        shown = np.arange(past + count) if mask is None else np.flatnonzero(mask[i])
        blocks = shown[: len(shown) // ratio * ratio].reshape(-1, ratio)
        keys = turned(cache[i, blocks].mean(axis=1), key_norm_weight, i, blocks[:, 0])
        for t in range(count):
            seen = shown[shown <= past + t]
            whole = len(seen) // ratio
            heads = turned(widen(query[i, t]).reshape(-1, size), query_norm_weight, i, past + t)
            best = best_blocks(heads, keys[:whole], token_budget // ratio)
            rows = np.append(blocks[best], seen[whole * ratio :])
            selection[i, t, : len(rows)] = rows
    return selection, cache


def dynamic_sparse_attention(
    query: Array,
    key: Array | None,
    value: Array | None,
    past_key: Array,
    past_value: Array,
    auxiliary_key: None,
    auxiliary_value: None,
    selected_indices: Array,
    selected_counts: Array,
    seqlens_k: Array,
    total_sequence_length: Array,
    cos_cache: Array | None = None,
    sin_cache: Array | None = None,
    position_ids: Array | None = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    head_sink: None = None,
    committed_length: None = None,
    key_scale: None = None,
    value_scale: None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    qk_norm_epsilon: float = 1e-6,
    do_rotary: int = 0,
    attention_mode: str = "selected_only",
    selected_kv_source: str = "main",
    is_causal: int = 1,
    local_window_size: int = -1,
    auxiliary_kv_shared: int = 0,
    smooth_softmax: int = 0,
    rotary_interleaved: int = 0,
    rotary_offset: int = 0,
    output_bf16: int = 0,
) -> tuple[Float64, Float64, Float64]:
    """Returns `output`, `present_key` and `present_value`."""
    if key is None or value is None:
        ends = np.cumsum([num_heads, kv_num_heads]) * past_key.shape[-1]
        query, key, value = np.split(query, ends, axis=-1)
    counted = np.arange(selected_indices.shape[1]) < selected_counts[:, None]
    inputs: dict[str, Any] = {
        "query_gain": q_norm_weight,
        "key_gain": k_norm_weight,
        "cos": cos_cache if do_rotary else None,
        "sin": sin_cache,
        "past_key": past_key,
        "past_value": past_value,
        "seqlens_k": seqlens_k,
        "total_sequence_length": total_sequence_length,
        "position_ids": position_ids,
        "selection": np.where(counted, selected_indices, -1),
    }
    attributes: dict[str, Any] = {"scale": scale, "epsilon": qk_norm_epsilon}
    return gated_attention(query, key, value, None, **inputs, num_heads=num_heads, **attributes)
