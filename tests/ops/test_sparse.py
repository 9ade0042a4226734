"""The CPU kernels for ONNX Runtime's indexer and sparse attention, against their references."""

import numpy as np
import pytest

from support.op_attention import padded_case
from support.op_case import BF16, F16, F32, Case
from support.op_indexers import padded_indexer_case, with_selection
from support.op_inputs import ints
from support.op_runner import CPU, REFUSAL

UNUSED = {
    "SparseAttentionIndexer": ("present_proj_buffer",),
    "DynamicSparseAttention": ("validation_status",),
}


def stock(op, inputs, **attributes):
    return Case(op, inputs, attributes, UNUSED[op])


def indexer(own):
    """The stock node that means the same as a padded BlockIndexer."""
    given, dtype = own.inputs, own.inputs["projection"].dtype
    inputs = {
        "query": given["projection"],
        "query_norm_weight": given["query_gain"].astype(dtype),
        "key_norm_weight": given["key_gain"].astype(dtype),
        "cos_cache": np.tile(given["cos"], 2),
        "sin_cache": np.tile(given["sin"], 2),
        "past_key": given["past_key"][:, 0],
    }
    sizes = {name: own.attributes[name] for name in ("compress_ratio", "token_budget")}
    return stock("SparseAttentionIndexer", inputs, policy_mode="qsa", **sizes)


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
@pytest.mark.parametrize(("tokens", "past"), [(50, 0), (9, 61), (1, 400)])
def test_the_indexer(dtype, tokens, past):
    total = past + tokens
    own = padded_indexer_case(dtype, [total] * 2, tokens, past, total)
    chosen = CPU.check(indexer(own))["selected_indices"]
    if dtype == F32:
        assert np.array_equal(np.sort(chosen), np.sort(own.expected["selection"]))


def test_left_padding_moves_no_block():
    case = indexer(padded_indexer_case(F32, [60] * 2, 60, 0, 60))
    given = case.inputs
    padded = {
        name: np.pad(np.broadcast_to(x, (2, *x.shape[-2:])), [(0, 0), (5, 0), (0, 0)])
        for name, x in given.items()
        if name in ("query", "cos_cache", "sin_cache")
    }
    mask = np.tile(np.arange(65) >= 5, (2, 1)).astype(np.int64)
    moved = CPU.check(case.with_inputs(**padded, mask=mask))["selected_indices"]
    assert (moved[:, :5] == -1).all()
    assert np.array_equal(np.maximum(moved[:, 5:] - 5, -1), case.expected["selected_indices"])


def test_a_cache_of_fixed_length_a_key_of_its_own_and_ties():
    case = indexer(padded_indexer_case(F32, [70] * 2, 7, 90, 90))
    query, key = np.split(case.inputs["query"], [-32], axis=-1)
    case = case.with_inputs(query=query, key=key, past_sequence_length=ints([63]))
    CPU.check(case)
    tied = CPU.check(case.with_values(query=0), in_place=True)["selected_indices"]
    assert (tied[..., :32] == np.arange(32)).all()


def attention(dtype, ends=(70, 41), tokens=20, length=50):
    given = with_selection(padded_case(dtype, ends, tokens, length, max(ends)), 35).inputs
    selection = given["selection"].reshape(-1, 35)
    kept = ("past_key", "past_value", "seqlens_k", "total_sequence_length")
    inputs = {name: given[name] for name in kept} | {
        "query": given["query"][..., : 10 * 32],
        "selected_indices": selection,
        "selected_counts": ints((selection >= 0).sum(axis=1)),
        "cos_cache": given["cos"],
        "sin_cache": given["sin"],
        "q_norm_weight": given["query_gain"].astype(dtype),
        "k_norm_weight": given["key_gain"].astype(dtype),
    }
    return stock("DynamicSparseAttention", inputs, num_heads=6, kv_num_heads=2, do_rotary=1)


@pytest.mark.parametrize("dtype", [F32, F16, BF16])
def test_attention(dtype):
    case = attention(dtype)
    CPU.check(case.with_inputs(position_ids=np.arange(40).reshape(2, 20)))
    query, key, value = np.split(case.inputs["query"], [6 * 32, 8 * 32], axis=-1)
    apart = case.with_inputs(query=query, key=key, value=value).with_attributes(do_rotary=0)
    CPU.check(apart.without_inputs("q_norm_weight", "k_norm_weight").with_attributes(scale=0.1))


def test_attention_skips_later_rows_and_those_past_the_count():
    CPU.check(attention(F32).with_values(selected_indices=np.arange(35)[::-1], selected_counts=30))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda case: case.with_attributes(attention_mode="local_plus_selected"), "selected_only"),
        (lambda case: case.with_inputs(head_sink=np.ones(6, F32)), "head_sink is not supported"),
        (lambda case: case.with_values(selected_counts=36), "from 0 to 35"),
        (lambda case: case.with_values(selected_indices=0), "a row twice"),
        (lambda case: case.without_outputs("present_value"), "present_value"),
    ],
)
def test_refusals(change, message):
    with pytest.raises(REFUSAL, match=message):
        CPU.launch_unbound(change(attention(F32)))
