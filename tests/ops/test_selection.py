"""GatedAttention over a selection, against its reference."""

import numpy as np
import pytest

from support.op_attention import attention_case, check_attention, padded_case, with_positions
from support.op_case import BF16, F16, F32, assert_same_bits
from support.op_indexers import (
    STEPS,
    with_selection,
)


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("dtype", "heads", "width"),
    [(F32, (4, 2, 32), 35), (BF16, (12, 1, 256), 131), (F16, (4, 2, 128), 35)],
)
def test_attention_over_a_selection(each_path, step, dtype, heads, width):
    case = with_selection(attention_case(dtype, STEPS[step], heads), width)
    check_attention(each_path, case, in_place=True)


@pytest.mark.parametrize("step", [[(9000, 1)], [(3000, 8), (2047, 8)], [(2040, 24)]], ids=str)
def test_the_published_selection(each_path, step):
    case = with_selection(with_positions(attention_case(BF16, step, (3, 1, 256))), 2051)
    check_attention(each_path, case, in_place=True)


@pytest.mark.parametrize(("dtype", "size"), [(F32, 32), (F16, 128)])
@pytest.mark.parametrize("shape", [([70, 41], 20, 50, 70), ([400, 3], 1, 512, 400)], ids=str)
def test_padded_attention_over_a_selection(runner, dtype, size, shape):
    runner.check(with_selection(padded_case(dtype, *shape, (4, 2, size)), 35))


def test_a_decode_step_reads_only_the_chosen_keys(each_path):
    case = with_selection(attention_case(BF16, [(700, 1)], (4, 2, 128)), 35)
    chosen = case.inputs["selection"][0]
    places = case.inputs["block_table"][chosen // 64], slice(None), chosen % 64
    caches = {name: np.full_like(case.inputs[name], np.nan) for name in ("past_key", "past_value")}
    for name, cache in caches.items():
        cache[places] = case.inputs[name][places]
    outputs = each_path.run(case.with_inputs(**caches), shapes=case.shapes)
    assert_same_bits(outputs, each_path.run(case), ["output"])


@pytest.mark.parametrize("row", [-2, 500, 2**31 - 1])
def test_a_wild_selection_is_refused_or_stays_in_bounds(runner, row):
    case = with_selection(attention_case(F16, [(70, 1), (3, 20)], (2, 1, 128)), 35)
    wild = case.with_values(selection=row)
    runner.check_wild(wild, "rows up to each token's own", in_place=True, shapes=case.shapes)
