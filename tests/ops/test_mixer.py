"""GatedDeltaMixer against its reference."""

import numpy as np
import pytest

from support.op_case import BF16, DTYPES, F16, F32, assert_close
from support.op_inputs import (
    LENGTHS,
    MIXED,
    ODD,
    SMALL,
    TUNED,
    TUNED_RATIOS,
    Heads,
    ints,
    mixer_case,
    on_each_route,
    subsets,
)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [SMALL, ODD, *TUNED_RATIOS])
def test_every_length(each_path, dtype, heads):
    each_path.check_all((mixer_case(dtype, (2, steps), heads) for steps in LENGTHS), in_place=True)


def test_all_the_heads_of_a_real_layer(each_path):
    heads = Heads(16, 48, 128, 128)
    cases = (mixer_case(BF16, rows, heads) for rows in [(1, 1), (1, 8), (9, 1), (1, 66)])
    each_path.check_all(cases, in_place=True)


@pytest.mark.parametrize("heads", [Heads(1, 2, 256, 256), Heads(2, 4, 64, 64)])
def test_other_heads(runner, heads):
    runner.check_all((mixer_case(F16, (2, steps), heads) for steps in (1, 5, 27)), in_place=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("state_dtype", DTYPES)
@pytest.mark.parametrize("layout", ["vk", "kv"])
def test_state_types_and_layouts(each_path, dtype, state_dtype, layout):
    each_path.check_all(
        on_each_route(mixer_case, dtype, state_dtype=state_dtype, state_layout=layout)
    )


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    "form",
    [
        {"conv_state_length": 3},
        {"conv_state_length": 4},
        {"conv_state_length": 11},
        {"width": 1},
        {"width": 2},
        {"width": 5},
        {"separate": ("z",)},
        {"separate": ("gates",)},
        {"separate": ("z", "gates")},
        {"padding": 0},
        {"padding": 1},
        {"padding": 68},
        {"norm_activation": "sigmoid"},
        {"norm_epsilon": 1e-2, "scale": 0.7},
        {"qk_epsilon": 4.0},
        {"qk_epsilon": 0.0, "qk_min_norm": 6.0},
    ],
)
def test_each_option_alone(each_path, dtype, form):
    each_path.check_all(on_each_route(mixer_case, dtype, **form), in_place=True)


@pytest.mark.parametrize("omitted", subsets("conv_bias", "past_conv", "past_recurrent"))
def test_omitted_inputs(each_path, omitted):
    cases = [*on_each_route(mixer_case, F16), mixer_case(F16, (2, 0), TUNED)]
    each_path.check_all(case.without_inputs(*omitted) for case in cases)


@pytest.mark.parametrize(
    "unnamed", subsets("present_conv", "present_recurrent", "conv_update", "recurrent_update")
)
def test_unnamed_outputs(runner, unnamed):
    cases = on_each_route(mixer_case, BF16, state_update_capacity=3)
    runner.check_all(case.without_outputs(*unnamed) for case in cases)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [ODD, TUNED])
@pytest.mark.parametrize("capacity", [1, 7, 8])
def test_capture_at_any_length(each_path, dtype, heads, capacity):
    cases = [
        mixer_case(dtype, (3, steps), heads, state_update_capacity=capacity)
        for steps in (0, 1, 4, 8, 9, 70)
    ]
    cases += [case.with_inputs(capture_count=ints([99, 2, -1])) for case in cases[3:]]
    each_path.check_all(cases)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [SMALL, TUNED])
def test_ragged_requests(each_path, dtype, heads):
    batches = [MIXED, [3, 0, 2], [0, 0], [1] * 5, [8, 1, 5], [63, 64, 65], []]
    cases = [mixer_case(dtype, lengths, heads, state_update_capacity=4) for lengths in batches]
    each_path.check_all(cases)
    each_path.check_all(cases, in_place=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [SMALL, TUNED])
@pytest.mark.parametrize("lengths", [[1, 0], [8, 0, 3, 1], [130, 0, 1, 64, 9]])
def test_padding_has_no_effect_and_gives_zeros(each_path, dtype, heads, lengths):
    case = mixer_case(dtype, (len(lengths), max(lengths)), heads, state_update_capacity=4)
    padding = np.arange(max(lengths)) >= ints(lengths)[:, None]
    case.inputs["projection"][padding] = np.nan
    case = case.with_inputs(lengths=ints(lengths))
    for in_place in (False, True):
        assert not each_path.check(case, in_place=in_place)["output"][padding].any()


@pytest.mark.parametrize("heads", [SMALL, TUNED])
@pytest.mark.parametrize("rows", [(5, 1), (5, 8), (5, 40), [70, 1, 0, 8, 3]])
@pytest.mark.parametrize(
    "slots", [[6, 0, 3, 2, 5], [4, -1, 1, 7, -(2**31)], [2**31 - 1, 2, -1, 0, -1]]
)
def test_slots_index_a_pool(each_path, heads, rows, slots):
    case = mixer_case(BF16, rows, heads, slots=slots, pool_rows=7, state_update_capacity=2)
    idle = [row for row in range(7) if row not in slots]
    for in_place in (False, True):
        pool = each_path.check(case, in_place=in_place)["present_recurrent"]
        assert_close(pool[idle], case.inputs["past_recurrent"][idle], 0, "rows without a request")


@pytest.mark.parametrize("unnamed", subsets("present_conv", "present_recurrent"))
def test_slots_with_lengths_and_a_narrow_key_major_pool(runner, unnamed):
    options = {"slots": [2, 0, 3], "pool_rows": 4, "state_dtype": F16, "state_layout": "kv"}
    runner.check_all(
        mixer_case(F16, (3, steps), TUNED, **options)
        .with_inputs(lengths=ints([steps, 0, 2]))
        .without_outputs(*unnamed)
        for steps in (4, 40)
    )


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("heads", [SMALL, TUNED])
@pytest.mark.parametrize("split", [[1, 69], [2, 68], [64, 6], [1] * 70], ids=lambda s: f"{s[:2]}")
def test_splitting_a_sequence_changes_nothing(runner, dtype, heads, split):
    whole = mixer_case(dtype, (1, 70), heads)
    case, outputs = whole, []
    for part in np.split(whole.inputs["projection"], np.cumsum(split)[:-1], axis=1):
        step = runner.run(case.with_inputs(projection=part))
        case = case.with_inputs(
            past_conv=step["present_conv"], past_recurrent=step["present_recurrent"]
        )
        outputs.append(step["output"])
    whole.assert_matches(step | {"output": np.concatenate(outputs, axis=1)})


@pytest.mark.parametrize("heads", [SMALL, TUNED, Heads(1, 9, 128, 128)])
@pytest.mark.parametrize("lengths", [[1] * 12, [8, 3, 0, 8, 1], [70, 8, 1, 90]])
def test_frozen_requests_keep_their_states(each_path, heads, lengths):
    slots = list(range(len(lengths)))[::-1]
    case = mixer_case(BF16, lengths, heads, slots=slots, pool_rows=12, state_update_capacity=8)
    case = case.with_inputs(frozen=ints(slots) % 2, max_length=ints([max(lengths)]))
    for in_place in (False, True):
        outputs = each_path.check(case, in_place=in_place)
        for name, past in case.past_of.items():
            assert outputs[name][1::2].tobytes() == case.inputs[past][1::2].tobytes()
