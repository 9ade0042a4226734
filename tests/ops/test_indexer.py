"""BlockIndexer against its reference."""

import itertools

import numpy as np
import pytest

from support.op_case import BF16, F16, F32, assert_same_bits
from support.op_indexers import (
    STEPS,
    check_indexer,
    indexer_case,
    padded_indexer_case,
)
from support.op_inputs import ints
from support.op_runner import CPU, CUDA, REFUSAL

SIZES = [(F32, 4, 32), (F16, 3, 40), (BF16, 4, 128), (F16, 16, 256)]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("dtype", "heads", "size"), SIZES)
def test_steps(each_path, step, dtype, heads, size):
    check_indexer(each_path, indexer_case(dtype, STEPS[step], heads, size), in_place=True)


@pytest.mark.parametrize(("ratio", "budget", "block"), [(1, 5, 64), (3, 3, 5), (8, 64, 64)])
@pytest.mark.parametrize(("dtype", "heads", "size"), [(F32, 1, 16), (BF16, 8, 128)])
def test_other_blocks(runner, dtype, heads, size, ratio, budget, block):
    case = indexer_case(dtype, STEPS["mixed"], heads, size, ratio=ratio, budget=budget, block=block)
    check_indexer(runner, case.without_inputs("max_length"))


@pytest.mark.parametrize(("dtype", "heads", "size"), SIZES[::2])
@pytest.mark.parametrize(
    "shape", [([50, 50], 50, 0, 50), ([70, 41, 5], 5, 65, 70), ([99, 3], 1, 128, 99)], ids=str
)
def test_padded(runner, dtype, heads, size, shape):
    check_indexer(runner, padded_indexer_case(dtype, *shape, heads, size))


def test_the_first_sparse_token_is_the_fourth_past_the_budget(runner):
    selection = check_indexer(runner, indexer_case(F32, [(0, 37)]))["selection"]
    assert [(row >= 0).sum() for row in selection] == [*range(1, 36), 32, 33]
    assert selection[34].tolist() == list(range(35))


def in_steps(runner, case, steps):
    """Each step is a past and some rows of the projection. Gives the selection of each."""
    cache, selections = case.inputs["past_key"], []
    for past, rows in steps:
        step = case.with_inputs(
            projection=case.inputs["projection"][rows],
            position_ids=case.inputs["position_ids"][:, rows],
            past_key=cache,
            past_lengths=ints([past]),
            cu_seqlens=ints([0, len(rows)]),
        )
        shapes = {"selection": (len(rows), 35), "present_key": cache.shape}
        selection, cache = runner.run(step, in_place=True, shapes=shapes).values()
        selections.append(selection)
    return selections


@pytest.fixture(scope="module")
def prompt():
    """With positions that have nothing to do with the cache rows."""
    case = indexer_case(F32, [(0, 100)])
    ids = np.random.default_rng(0).integers(100, size=(3, 100), dtype=np.int32)
    return case.with_inputs(position_ids=ids).with_attributes(mrope_height=1, mrope_width=2)


def test_chunks_may_end_anywhere_in_a_block(runner, prompt):
    cuts = [0, 1, 3, 6, 41, 42, 43, 44, 47, 62, 65, 100]
    steps = [(begin, np.arange(begin, end)) for begin, end in itertools.pairwise(cuts)]
    assert np.array_equal(np.vstack(in_steps(runner, prompt, steps)), prompt.expected["selection"])


@pytest.mark.parametrize("past", range(58, 62))
def test_rejected_drafts_leave_no_trace(runner, prompt, past):
    for accepted in range(8):
        kept = past + 1 + accepted
        verified = np.r_[past:kept, : 7 - accepted]
        steps = [(0, np.arange(past)), (past, verified), (kept, np.arange(kept, 100))]
        after = in_steps(runner, prompt, steps)[-1]
        assert np.array_equal(after, prompt.expected["selection"][kept:])


@pytest.mark.parametrize(("dtype", "heads", "size"), SIZES[::2])
def test_ties_go_to_the_lower_blocks(runner, dtype, heads, size):
    case = indexer_case(dtype, [(5001, 2), (70, 20)], heads, size).with_values(query_gain=0)
    outputs = check_indexer(runner, case)
    assert (outputs["selection"][:, :32] == np.arange(32)).all()
    assert_same_bits(outputs, runner.run(case))


def test_scores_that_differ_in_their_last_bits(runner):
    """Only one channel counts, which is not rotated and the same in the query as in its gain."""
    case = indexer_case(F32, [(12000, 1)], 1, 16, budget=2048).with_values(projection=1)
    cache = np.zeros_like(case.inputs["past_key"])
    steps = np.random.default_rng(0).integers(600, size=cache.shape[::2])
    cache[:, 0] = 1
    cache[:, 1, :, -1] = 1 + steps * np.finfo(F32).eps
    case = case.with_inputs(past_key=cache).with_values(query_gain=1).with_attributes(epsilon=0.0)
    check_indexer(runner, case)


def test_the_longest_context(runner):
    case = indexer_case(F32, [(2**18 - 20, 20)], 2, 8, budget=2048)
    assert check_indexer(runner, case, in_place=True)["selection"].max() > 2**18 - 5


@pytest.mark.gpu
def test_a_long_chunk_is_scored_in_rounds():
    case = indexer_case(BF16, [(130000, 1), (20000, 1500)], 4, 128, budget=256)
    check_indexer(CUDA, case, in_place=True)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [({"token_budget": 30}, "multiple of compress_ratio"), ({"num_heads": 3}, "projection must")],
)
def test_refusals(attributes, message):
    with pytest.raises(REFUSAL, match=message):
        CPU.launch_unbound(indexer_case(F32, [(1, 1)]).with_attributes(**attributes))
