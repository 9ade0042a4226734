"""The packed form of GatedAttention against its reference."""

import numpy as np
import pytest

from support.op_attention import attention_case, check_attention, with_positions
from support.op_case import BF16, DTYPES, F16, F32, TOLERANCE, assert_close, assert_same_bits
from support.op_inputs import ints
from support.op_runner import CPU, CUDA, REFUSAL

STEPS = {
    "decode": [(0, 1), (63, 1), (64, 1), (None, 1), (700, 1)],
    "verify": [(60, 8), (5, 3), (None, 5), (300, 8), (9, 0)],
    "prefill": [(0, 200)],
    "chunk": [(130, 70)],
    "mixed": [(900, 1), (0, 65), (17, 0), (64, 8), (100, 33), (None, 9)],
    "many": [(3 * i, 1 + i % 3) for i in range(70)],
    "nothing": [(None, 2)],
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("dtype", "heads"),
    [(F32, (4, 2, 32)), (F16, (3, 3, 40)), (BF16, (8, 2, 256)), (F16, (6, 1, 128))],
)
def test_steps(each_path, step, dtype, heads):
    check_attention(each_path, attention_case(dtype, STEPS[step], heads), in_place=True)


@pytest.mark.parametrize("heads", [(16, 1, 256), (1, 1, 128), (24, 4, 256)])
def test_published_groups(each_path, heads):
    for step in ([(70, 1)], [(150, 8), (3, 8)], [(10, 40)]):
        check_attention(
            each_path, attention_case(BF16, step, heads, interleaved=True), in_place=True
        )


@pytest.mark.parametrize("step", [[(20000, 1)], [(9000, 20), (5, 1)]])
def test_long_contexts(each_path, step):
    case = attention_case(BF16, step, (4, 1, 128))
    assert_same_bits(
        check_attention(each_path, case, in_place=True), each_path.run(case, in_place=True)
    )


PROMPTS = {
    "whole_waves": [(0, 124)],
    "last_wave_split": [(900, 70)],
    "beside_decoding": [(2000, 1), (70, 80), (None, 3), *[(i, 1) for i in range(40)]],
}
"""With eight key heads, 16 tiles are a wave on an H100."""


@pytest.mark.gpu
@pytest.mark.parametrize("step", PROMPTS)
def test_more_tiles_than_multiprocessors(step):
    case = attention_case(F16, PROMPTS[step], (256, 8, 128))
    assert_same_bits(check_attention(CUDA, case, in_place=True), CUDA.run(case, in_place=True))


@pytest.mark.gpu
def test_hundreds_of_decoding_requests():
    step = [(3000 if i % 130 == 0 else i % 70, 1) for i in range(300)]
    case = attention_case(BF16, step, (2, 1, 128))
    assert_same_bits(check_attention(CUDA, case, in_place=True), CUDA.run(case, in_place=True))


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "heads"), [(BF16, (20, 4, 256)), (F16, (4, 4, 64))])
def test_many_tokens_with_positions_and_without_norms(dtype, heads):
    case = attention_case(dtype, [(9, 150), (None, 7), *[(0, 40)] * 7], heads, interleaved=True)
    moved = with_positions(case, mrope_layout="interleaved", mrope_height=2, mrope_width=1)
    check_attention(CUDA, moved, in_place=True)
    check_attention(CUDA, case.without_inputs("query_gain", "cos", "sin"), in_place=True)
    check_attention(CUDA, case.without_inputs("query", "gate"), in_place=True)


@pytest.mark.gpu
def test_requests_that_overlap_stay_in_bounds():
    case = attention_case(F16, [(0, 100), *[(0, 0)] * 400], (32, 1, 128))
    wild = case.with_inputs(cu_seqlens=ints([0, 100] * 201))
    CUDA.run(wild, in_place=True, shapes=case.shapes)  # checks the guard bands


@pytest.mark.parametrize("dtype", DTYPES)
def test_types_of_the_cache_and_the_tables(runner, dtype):
    for step in ("decode", "chunk"):
        check_attention(
            runner, attention_case(dtype, STEPS[step], (2, 1, 128), cache=F16, table=F32)
        )


@pytest.mark.parametrize("block", [1, 5, 128])
def test_other_blocks_and_no_bound_on_lengths(runner, block):
    case = attention_case(F16, STEPS["verify"], (2, 1, 128), block=block)
    check_attention(
        runner, case.without_inputs("max_length").with_attributes(scale=0.2, epsilon=0.5)
    )


@pytest.mark.parametrize(("dtype", "heads"), [(F32, (4, 2, 32)), (BF16, (8, 2, 128))])
@pytest.mark.parametrize(("causal", "window"), [(0, 0), (1, 1), (1, 24), (0, 5), (0, 200)])
def test_windows_and_later_tokens_without_a_gate(each_path, dtype, heads, causal, window):
    for step in ("verify", "mixed"):
        case = attention_case(dtype, STEPS[step], heads).without_inputs("gate")
        check_attention(
            each_path, case.with_attributes(causal=causal, window=window), in_place=True
        )


@pytest.mark.parametrize(("dtype", "heads"), [(F32, (4, 2, 64)), (BF16, (8, 2, 256))])
@pytest.mark.parametrize(
    "positions",
    [
        {},
        {"axes": (), "dtype": np.int64, "mrope_height": 2},
        {"mrope_height": 3, "mrope_width": 2},
        {"dtype": np.int64, "mrope_layout": "interleaved", "mrope_height": 3, "mrope_width": 1},
    ],
    ids=str,
)
def test_positions_apart_from_cache_rows(runner, dtype, heads, positions):
    case = with_positions(attention_case(dtype, STEPS["verify"], heads), **positions)
    check_attention(runner, case, in_place=True)


def test_positions_let_a_request_outgrow_the_tables(runner):
    case = attention_case(F16, STEPS["chunk"], (2, 1, 128))
    case = case.with_inputs(cos=case.inputs["cos"][:9], sin=case.inputs["sin"][:9])
    check_attention(runner, with_positions(case), in_place=True)


@pytest.mark.parametrize("absent", [("query_gain",), ("key_gain", "cos", "sin")], ids=str)
def test_without_norms_or_rotation(runner, absent):
    check_attention(runner, attention_case(F16, STEPS["verify"]).without_inputs(*absent))


def test_appending_alone(runner):
    case = attention_case(F16, STEPS["mixed"], (2, 1, 128)).without_inputs("query", "gate")
    assert check_attention(runner, case, in_place=True)["output"].shape[1] == 0


@pytest.mark.parametrize(
    ("step", "wanted"),
    [
        ([(700, 124)], [123]),
        ([(700, 124)], []),
        ([(9, 1), (130, 70), (0, 90), (None, 3), (5, 40)], [203, 0, 70, 31, 163, 163]),
    ],
    ids=str,
)
def test_only_wanted_tokens_need_an_output(each_path, step, wanted):
    case = attention_case(F16, step, (16, 1, 128))
    outputs = each_path.run(case.with_inputs(wanted=ints(wanted)), in_place=True)
    assert_same_bits(outputs, each_path.run(case, in_place=True), ["present_key", "present_value"])
    ours, expected = outputs["output"][wanted], case.expected["output"][wanted]
    assert_close(ours, expected, TOLERANCE[np.dtype(F16)], "output")


def test_one_row_of_tokens(runner):
    case = attention_case(F16, STEPS["verify"])
    rows = {name: case.inputs[name][None] for name in ("query", "key", "value", "gate")}
    assert check_attention(runner, case.with_inputs(**rows))["output"].shape == (1, 24, 128)


@pytest.mark.parametrize("step", ["decode", "chunk", "many"])
def test_what_a_failed_request_left_in_a_block_does_no_harm(each_path, step):
    case = attention_case(BF16, STEPS[step], (4, 2, 128))
    stale = {name: case.inputs[name] for name in ("past_key", "past_value")}
    stale = {name: np.where(x > 9000, np.nan, x).astype(BF16) for name, x in stale.items()}
    outputs = each_path.run(case.with_inputs(**stale), in_place=True, shapes=case.shapes)
    assert_same_bits(outputs, each_path.run(case, in_place=True), ["output"])


WILD = {
    "block_table": (ints([2**30, -5, 7, 1]), "blocks below"),
    "past_lengths": (ints([2**31 - 1, -3]), "within cos and block_table"),
    "table_starts": (ints([3, 2**31 - 1]), "within cos and block_table"),
    "cu_seqlens": (ints([0, 9, 4]), "must rise"),
    "max_length": (ints([1]), "more than max_length"),
    "wanted": (ints([-1, 2**31 - 1]), "tokens below 4"),
    "position_ids": (np.array([0, 2**32, -1, 2**30]), "positions of cos, not 4294967296"),
}


@pytest.mark.parametrize("name", WILD)
def test_wild_indices_are_refused_or_stay_in_bounds(runner, name):
    case = attention_case(F16, [(70, 1), (3, 3)], (2, 1, 128))
    wild = case.with_inputs(**{name: WILD[name][0]})
    runner.check_wild(wild, WILD[name][1], in_place=True, shapes=case.shapes)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"num_heads": 3}, "multiple of Hkv"),
        ({"value_column": 380}, "value must be at least"),
        ({"head_size": 16}, "kv_num_heads, rows, head_size"),
    ],
)
def test_refusals(attributes, message):
    with pytest.raises(REFUSAL, match=message):
        CPU.launch_unbound(attention_case(F32, [(1, 1)]).with_attributes(**attributes))
