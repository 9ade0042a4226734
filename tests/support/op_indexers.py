"""Cases of BlockIndexer, and selections for GatedAttention."""

import numpy as np

from support.op_attention import attention_case, padded_case
from support.op_case import F32, TOLERANCE, Case, assert_close
from support.op_inputs import ints

_PLACES = ("cu_seqlens", "past_lengths", "block_table", "table_starts", "max_length")

STEPS = {
    "decode": [(0, 1), (34, 1), (35, 1), (None, 1), (63, 1), (64, 1), (2500, 1)],
    "verify": [(60, 8), (5, 3), (None, 5), (301, 8), (9, 0), (30, 8)],
    "prefill": [(0, 300)],
    "mixed": [(900, 1), (0, 65), (17, 0), (66, 8), (703, 33), (None, 9)],
    "many": [(3 * i, 1 + i % 3) for i in range(70)],
    "nothing": [(None, 2)],
}
"""The past and the new tokens of some requests, around the default budget."""


def _indexer(attention, past, heads, size, ratio, budget):
    given, rng = attention.inputs, np.random.default_rng(2)
    tokens, dtype = given["key"].shape[:-1], given["key"].dtype
    kept = (*_PLACES, "seqlens_k", "total_sequence_length", "query_gain", "key_gain", "cos", "sin")
    inputs = {name: given[name] for name in kept if name in given}
    inputs["projection"] = rng.standard_normal((*tokens, (heads + 1) * size), F32).astype(dtype)
    attributes = {"num_heads": heads, "head_size": size, "compress_ratio": ratio}
    return Case("BlockIndexer", inputs | {"past_key": past}, attributes | {"token_budget": budget})


def indexer_case(dtype, requests, heads=4, size=32, *, ratio=4, budget=32, **options):
    """`requests` are as in `attention_case`. Both planes of their pasts are random."""
    attention = attention_case(dtype, requests, (2, 2, size), **options)
    return _indexer(attention, attention.inputs["past_key"], heads, size, ratio, budget)


def padded_indexer_case(dtype, ends, tokens, length, total, heads=4, size=32, ratio=4, budget=32):
    attention = padded_case(dtype, ends, tokens, length, total, (1, 1, size))
    return _indexer(attention, attention.inputs["past_key"], heads, size, ratio, budget)


def check_indexer(runner, case, **options):
    """In half precision a query may round the other way, and then a near tie swaps two blocks."""
    outputs, expected = runner.run(case, **options), case.expected
    dtype, ratio = case.inputs["projection"].dtype, case.attributes["compress_ratio"]
    cache, wanted = outputs["present_key"].astype(float), expected["present_key"]
    written = abs(wanted) < 9000
    assert np.array_equal(cache[~written], wanted[~written])
    assert_close(cache[written], wanted[written], TOLERANCE[dtype], "present_key")
    ours, theirs = (
        x["selection"].reshape(-1, x["selection"].shape[-1]) for x in (outputs, expected)
    )
    differing = np.flatnonzero((ours != theirs).any(axis=1))
    assert len(differing) <= (0 if dtype == F32 else 1 + len(ours) // 20), differing
    for row, other in zip(ours[differing], theirs[differing], strict=True):
        assert np.array_equal(row < 0, other < 0)
        assert (np.diff(row[row >= 0]) > 0).all()
        assert len(np.setdiff1d(row, other)) == ratio
    return outputs


def with_selection(case, width):
    """In any order. Every fifth token gets fewer rows than fit, and some of those none."""
    given, rng = case.inputs, np.random.default_rng(3)
    tokens = given["key"].shape[:-1]
    if "seqlens_k" in given:
        pasts, lengths = given["seqlens_k"] + 1 - tokens[1], [tokens[1]] * tokens[0]
    else:
        pasts, lengths = given["past_lengths"], np.diff(given["cu_seqlens"])
    rows = [past + t for past, length in zip(pasts, lengths, strict=True) for t in range(length)]
    selection = np.full((len(rows), width), -1)
    for token, row in enumerate(rows):
        count = min(row + 1, width) * ({4: 1, 9: 0}.get(token % 10, 2)) // 2
        selection[token, :count] = rng.choice(row + 1, count, replace=False)
    return case.with_inputs(selection=ints(selection).reshape(*tokens, width))
