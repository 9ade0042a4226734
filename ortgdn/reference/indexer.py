"""Choosing the blocks of keys that each token attends to."""

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.cache import Requests
from ortgdn.reference.elementwise import Float64, widen
from ortgdn.reference.norm import rms_norm
from ortgdn.reference.rotary import angles, rotate


def best_blocks(heads: Float64, keys: Float64, most: int) -> Array:
    """The best first. Unlike a matrix product, `einsum` gives equal keys equal scores."""
    scores = np.maximum(np.einsum("hd,bd->hb", heads, keys), 0).sum(axis=0)
    return np.argsort(-scores, kind="stable")[:most]


def block_indexer(
    projection: Array,
    query_gain: Array,
    key_gain: Array,
    cos: Array,
    sin: Array,
    past_key: Array,
    seqlens_k: Array | None = None,
    total_sequence_length: Array | None = None,
    cu_seqlens: Array | None = None,
    past_lengths: Array | None = None,
    block_table: Array | None = None,
    table_starts: Array | None = None,
    max_length: Array | None = None,
    position_ids: Array | None = None,
    *,
    num_heads: int,
    head_size: int,
    compress_ratio: int,
    token_budget: int,
    epsilon: float = 1e-6,
    mrope_layout: str = "sectioned",
    mrope_height: int = 0,
    mrope_width: int = 0,
) -> tuple[Array, Float64]:
    """Returns `selection` and `present_key`."""
    requests = Requests.read(
        projection.shape[:-1],
        (seqlens_k, total_sequence_length),
        (cu_seqlens, past_lengths, block_table, table_starts),
    )
    x = widen(projection).reshape(-1, num_heads + 1, head_size)
    cache, ratio, pairs = requests.cache(past_key), compress_ratio, cos.shape[1]
    sections = mrope_layout, mrope_height, mrope_width
    selection = np.full((len(x), token_budget + ratio - 1), -1, np.int32)

    def rounded(x: Array) -> Float64:
        return widen(x.astype(projection.dtype))

    for span, new, _, blocks, rows in requests.each(cache.shape[2]):
        ids = new if position_ids is None else position_ids.reshape(-1, len(x))[:, span]
        turns = angles(cos, sin, ids, sections)
        cache[blocks[new], 0, rows[new]] = x[span, -1]
        firsts = np.arange(len(rows) // ratio) * ratio
        lasts = firsts + ratio - 1
        raw = cache[blocks, 0, rows][: len(firsts) * ratio].reshape(-1, ratio, 1, head_size)
        pooled = rms_norm(raw.mean(axis=1), key_gain, epsilon)
        if seqlens_k is not None:
            pooled = rotate(pooled, angles(cos, sin, firsts, sections))[:, 0]
        else:
            opens, closed = new % ratio == 0, lasts >= new[0]
            cache[blocks[new[opens]], 1, rows[new[opens]], : 2 * pairs] = rounded(turns[opens])
            pooled = rotate(pooled, cache[blocks[firsts], 1, rows[firsts], : 2 * pairs])[:, 0]
            cache[blocks[lasts[closed]], 1, rows[lasts[closed]]] = pooled[closed]
            pooled = cache[blocks[lasts], 1, rows[lasts]]
        queries = rounded(rotate(rms_norm(x[span, :-1], query_gain, epsilon), turns))
        keys = rounded(pooled)
        for chosen, row, query in zip(selection[span], new, queries, strict=True):
            whole = (row + 1) // ratio
            best = np.sort(best_blocks(query, keys[:whole], token_budget // ratio))
            seen = (np.append(best, whole)[:, None] * ratio + np.arange(ratio)).ravel()
            chosen[: np.sum(seen <= row)] = seen[seen <= row]
    return selection.reshape(*projection.shape[:-1], selection.shape[1]), cache
