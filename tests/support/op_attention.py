"""Seeded, valid cases for attention, and their checks."""

import numpy as np

from support.op_case import F32, TOLERANCE, Case, assert_close
from support.op_inputs import ints, offsets


def attention_case(
    dtype, requests, heads=(4, 2, 32), *, block=64, cache=None, table=None, interleaved=False
):
    """`requests` are pairs of past and new tokens; a past of None has no blocks.

    All four parts lie in one tensor. Blocks are shuffled, and rows that no request has are huge.
    """
    rng, (count, kv_count, size) = np.random.default_rng(0), heads
    lengths, pasts = [new for _, new in requests], [past or 0 for past, _ in requests]
    owned = [0 if past is None else -(-(past + new) // block) for past, new in requests]
    blocks, starts = rng.permutation(sum(owned) + 1), offsets(owned)[:-1]
    caches = np.full((2, len(blocks), kv_count, block, size), 1e4, np.float32)
    for start, past in zip(starts, pasts, strict=True):
        seen = np.arange(past)
        rows = rng.standard_normal((past, 2, kv_count, size), np.float32)
        caches[:, blocks[start + seen // block], :, seen % block] = rows
    queries, keys = count * size, kv_count * size
    packed = rng.standard_normal((sum(lengths), 2 * queries + 2 * keys), np.float32).astype(dtype)
    angles = np.outer(np.arange(max(pasts, default=0) + sum(lengths)), 0.7 ** np.arange(size // 8))
    inputs = {
        **dict.fromkeys(("query", "key", "value", "gate"), packed),
        "query_gain": rng.uniform(0.5, 2, size).astype(F32),
        "key_gain": rng.uniform(0.5, 1.5, size).astype(F32),
        "cos": np.cos(angles).astype(table or dtype),
        "sin": np.sin(angles).astype(table or dtype),
        "past_key": caches[0].astype(cache or dtype),
        "past_value": caches[1].astype(cache or dtype),
        "cu_seqlens": offsets(lengths),
        "past_lengths": ints(pasts),
        "block_table": ints(blocks),
        "table_starts": ints(np.where([past is None for past, _ in requests], -1, starts)),
        "max_length": ints([max(lengths, default=0)]),
    }
    attributes = {
        "num_heads": count,
        "key_column": 2 * queries,
        "value_column": 2 * queries + keys,
        "gate_column": size if interleaved else queries,
        "query_stride": 2 * size if interleaved else 0,
    }
    return Case("GatedAttention", inputs, attributes)


def padded_case(dtype, ends, tokens, length, total, heads=(6, 2, 32), **options):
    """Rows whose real tokens end at `ends`, on a cache of `length` whose other rows are huge."""
    pasts = [max(end - tokens, 0) for end in ends]
    case = attention_case(dtype, [(past, tokens) for past in pasts], heads, **options)
    rng, cache = np.random.default_rng(1), case.inputs["past_key"].dtype
    held = np.arange(length)[:, None] < np.reshape(pasts, (-1, 1, 1, 1))
    caches = np.where(held, rng.standard_normal((2, len(ends), heads[1], length, heads[2])), 1e4)
    rows = case.inputs["key"].reshape(len(ends), tokens, case.inputs["key"].shape[-1])
    packed = ("cu_seqlens", "past_lengths", "block_table", "table_starts", "max_length")
    angles = rng.uniform(0, 7, (max(total, length, 1), heads[2] // 8))
    return case.without_inputs(*packed).with_inputs(
        **dict.fromkeys(("query", "key", "value", "gate"), rows),
        cos=np.cos(angles).astype(case.inputs["cos"].dtype),
        sin=np.sin(angles).astype(case.inputs["cos"].dtype),
        past_key=caches[0].astype(cache),
        past_value=caches[1].astype(cache),
        seqlens_k=ints(ends) - 1,
        total_sequence_length=np.array(total, np.int32),
    )


def with_positions(case, axes=(3,), dtype=np.int32, **attributes):
    """The case with random rotary positions."""
    shape = (*axes, *case.inputs["key"].shape[:-1])
    ids = np.random.default_rng(2).integers(len(case.inputs["cos"]), size=shape).astype(dtype)
    return case.with_inputs(position_ids=ids).with_attributes(**attributes)


def expected_attention(runner, case):
    """The reference treats padding as the CPU does. CUDA neither caches it nor attends from it."""
    expected = {name: x.copy() for name, x in case.expected.items()}
    for row, last in enumerate(case.inputs.get("seqlens_k", ()) if runner.device == "cuda" else ()):
        expected["output"][row, last + 1 :] = 0
        for name in ("present_key", "present_value"):
            expected[name][row, :, last + 1 :] = 0
    return expected


def check_attention(runner, case, **options):
    """Keys are rounded to the cache's type, and the huge unused rows must stay as they are."""
    outputs = runner.run(case, **options)
    tolerance = TOLERANCE[case.inputs["past_key"].dtype]
    for name, expected in expected_attention(runner, case).items():
        unused = expected > 9000
        assert (outputs[name][unused] == expected[unused]).all()
        assert_close(outputs[name][~unused], expected[~unused], tolerance, f"{name} of {case}")
    return outputs
