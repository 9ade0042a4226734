"""The padded form of GatedAttention, and GroupQueryAttention, against the reference."""

import numpy as np
import pytest

from support.op_attention import check_attention, expected_attention, padded_case, with_positions
from support.op_case import BF16, F16, F32, TOLERANCE, Case, assert_close
from support.op_runner import CPU, REFUSAL

# Where each row's real tokens end, the new tokens, the cache's length and the total length.
STEPS = {
    "prompt": ([70, 70], 70, 0, 70),
    "padded prompt": ([1, 130, 65], 130, 0, 130),
    "prompt shorter than a block": ([20, 9], 20, 0, 20),
    "chunk": ([150, 27], 20, 130, 150),
    "decode": ([131, 4, 1], 1, 130, 131),
    "a batch goes on": ([145, 5, 12], 5, 140, 145),
    "prompt in a fixed cache": ([6, 2], 6, 50, 6),
    "decode in a fixed cache": ([650, 3], 1, 650, 650),
    "a batch in a fixed cache": ([24, 6], 4, 50, 24),
    "no tokens": ([3, 5], 0, 5, 5),
    "no rows": ([], 2, 3, 5),
}
SIZES = [(F32, (6, 2, 32)), (F16, (3, 3, 20)), (BF16, (8, 2, 256)), (F16, (6, 1, 128))]


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("dtype", "heads"), SIZES)
def test_caches_of_their_own(each_path, step, dtype, heads):
    check_attention(each_path, padded_case(dtype, *STEPS[step], heads))


@pytest.mark.parametrize("step", [step for step in STEPS if "fixed" in step])
@pytest.mark.parametrize(("dtype", "heads"), SIZES)
def test_shared_buffers_keep_their_later_rows(each_path, step, dtype, heads):
    case = with_positions(padded_case(dtype, *STEPS[step], heads), dtype=np.int64, mrope_width=1)
    outputs = each_path.run(case, in_place=True)
    for name, expected in expected_attention(each_path, case).items():
        later = ~expected.any(axis=-1) & (name != "output")
        assert (outputs[name][later] > 9000).all()
        assert_close(outputs[name][~later], expected[~later], TOLERANCE[dtype], name)


def test_float_activations_on_a_half_cache(each_path):
    case = padded_case(F32, *STEPS["a batch goes on"], (2, 1, 128), cache=F16, interleaved=True)
    check_attention(each_path, with_positions(case, axes=()))


@pytest.mark.parametrize("ends", [[-1, 2**31 - 1], [-(2**31), 9], [8, 7]])
def test_wild_lengths_are_refused_or_stay_in_bounds(runner, ends):
    case = padded_case(F16, [8, 3], 2, 6, 8, (2, 1, 128))
    runner.check_wild(case.with_values(seqlens_k=ends), "row 0", shapes=case.shapes)


def released_case(step, rotates=True):
    """The op of earlier CPU exports."""
    given = padded_case(F32, *STEPS[step]).inputs
    query, _, key, value = np.split(given["key"], [192, 384, 448], axis=-1)
    inputs = {"query": query.copy(), "key": key.copy(), "value": value.copy()}
    for name in ("past_key", "past_value", "seqlens_k", "total_sequence_length"):
        inputs[name] = given[name]
    inputs |= {"cos_cache": given["cos"], "sin_cache": given["sin"]} if rotates else {}
    attributes = {"num_heads": 6, "kv_num_heads": 2, "do_rotary": int(rotates)}
    return Case("GroupQueryAttention", inputs, attributes)


@pytest.mark.parametrize("step", ["prompt", "decode", "a batch goes on"])
@pytest.mark.parametrize("rotates", [True, False])
def test_group_query_attention(step, rotates):
    CPU.check(released_case(step, rotates))


GOOD, RELEASED = padded_case(F32, *STEPS["decode"]), released_case("decode")
SHORT = dict.fromkeys(["cos", "sin"], np.ones((9, 4), F32))
REFUSED = [
    ("positions of row 1", GOOD.with_values(seqlens_k=[5, -1, 0])),
    ("positions of row 0", GOOD.with_values(total_sequence_length=-4)),
    ("131 positions, and the rotary tables only 9", GOOD.with_inputs(**SHORT)),
    ("sin must be given", GOOD.without_inputs("sin")),
    ("total_sequence_length must be given", GOOD.without_inputs("total_sequence_length")),
    ("cu_seqlens must be given", GOOD.without_inputs("seqlens_k")),
    ("cu_seqlens must be given", GOOD.with_inputs(cu_seqlens=np.arange(4, dtype=np.int32))),
    ("need cu_seqlens", GOOD.with_attributes(window=3)),
    ("position_ids must be", with_positions(GOOD, axes=(2,))),
    ("past_value must be", GOOD.with_inputs(past_value=GOOD.inputs["past_value"][:, :, 1:].copy())),
    ("multiple of Hkv", RELEASED.with_attributes(num_heads=5)),
    ("key must be", RELEASED.with_inputs(key=RELEASED.inputs["query"])),
]


@pytest.mark.parametrize(("message", "case"), REFUSED, ids=[message for message, _ in REFUSED])
def test_refusals(message, case):
    with pytest.raises(REFUSAL, match=message):
        CPU.launch_unbound(case)
