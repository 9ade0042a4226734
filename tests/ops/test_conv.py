"""CausalConvWithState and VarlenCausalConvWithState against their references."""

import numpy as np
import pytest

from ortgdn import reference
from support.op_case import BF16, DTYPES, F16, F32, assert_close
from support.op_inputs import LENGTHS, MIXED, QWEN_CONV, conv_case, subsets, varlen_case

LAST = {"channels_last": 1}

FORMS = [
    {},
    {"activation": "silu"},
    {"activation": "swish", **LAST},
    {"activation": "none", "ndim": 1, **LAST},
    {"dilation": 3},
    {"dilation": 2, "activation": "silu", **LAST},
    {"state_window": 1},
    {"state_window": 4, "activation": "silu"},
    {"state_window": 8, "dilation": 2, **LAST},
    QWEN_CONV,
    {"state_length": 4, **QWEN_CONV},
    {"state_length": 4, "state_update_capacity": 7, **QWEN_CONV},
    {"state_length": 19, "state_channels_last": 1, "dilation": 2, **LAST},
    {"state_update_capacity": 1, **LAST},
    {"state_update_capacity": 8, **QWEN_CONV},
]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FORMS)
def test_every_form_at_every_length(runner, dtype, form):
    runner.check_all(conv_case(dtype, (2, steps), 72, **form) for steps in LENGTHS)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("form", [{}, LAST, QWEN_CONV])
def test_widths_and_channel_counts(runner, dtype, form):
    shapes = [(1, 4), (37, 1), (37, 2), (37, 4), (64, 3), (16, 5), (9, 17), (1160, 4)]
    runner.check_all(
        conv_case(dtype, (2, steps), channels, width, **form)
        for channels, width in shapes
        for steps in (1, 6, 33)
    )


@pytest.mark.parametrize("form", [{}, QWEN_CONV, {"dilation": 200, **LAST}])
def test_long_sequences_in_place(runner, form):
    runner.check_all((conv_case(F16, (2, n), 40, **form) for n in (1031, 8200)), in_place=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("offset", "input_width"), [(0, 96), (16, 96), (32, 96), (3, 71), (0, 67)])
def test_channel_slice_of_a_wider_input(runner, dtype, offset, input_width):
    form = {"input_channels": 64, "input_channel_offset": offset, "state_update_capacity": 3}
    runner.check_all(
        conv_case(dtype, (2, steps), 64, input_width=input_width, **form, **QWEN_CONV)
        for steps in (0, 1, 8, 70)
    )


@pytest.mark.parametrize("window", [0, 2])
def test_trailing_axes_together_make_the_channels(runner, window):
    runner.check_all(
        conv_case(F32, (2, 9), axes, state_window=window, **LAST) for axes in [(3, 5), (2, 4, 8)]
    )


@pytest.mark.parametrize("omitted", subsets("bias", "past_state"))
@pytest.mark.parametrize("form", [{"state_window": 2}, {"state_update_capacity": 4, **QWEN_CONV}])
@pytest.mark.parametrize("unnamed", subsets("state_update"))
def test_omitted_inputs_and_outputs(runner, omitted, form, unnamed):
    runner.check_all(
        conv_case(F16, (2, steps), **form).without_inputs(*omitted).without_outputs(*unnamed)
        for steps in (0, 1, 5, 70)
    )


@pytest.mark.parametrize("form", FORMS)
def test_state_in_place(runner, form):
    runner.check_all((conv_case(BF16, (3, n), 72, **form) for n in (0, 1, 2, 8, 70)), in_place=True)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("factor", [1, 1.5, 0.3359375])
def test_every_16_bit_value_converts_and_rounds_to_nearest_even(runner, dtype, factor):
    x = np.arange(2**16, dtype=np.uint16).view(dtype)
    case = conv_case(dtype, (1, 256), 256, 1, **LAST).without_inputs("bias")
    shapes, case = case.shapes, case.with_values(input=x.reshape(256, 256), weight=factor)
    with np.errstate(over="ignore", invalid="ignore"):
        expected = (x.astype(F32) * F32.type(factor)).astype(dtype).astype(F32)
    output = runner.run(case, shapes=shapes)["output"].ravel().astype(F32)
    np.testing.assert_allclose(output, expected, rtol=0, atol=2 * np.finfo(F32).tiny)


def test_empty_batch(runner):
    runner.check(conv_case(F32, (0, 5)))
    runner.check(varlen_case(F32, []))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "form", [{}, {"activation": "silu"}, {"activation": "swish", "dilation": 3}]
)
def test_ragged_requests(runner, dtype, form):
    batches = [LENGTHS, MIXED, [3, 0, 2], [0, 0], [1] * 9, [600, 2]]
    cases = [varlen_case(dtype, lengths, 72, **form) for lengths in batches]
    cases += [varlen_case(dtype, MIXED, 37, width, **form) for width in (1, 2, 4, 6)]
    runner.check_all(cases)
    runner.check_all(cases, in_place=True)


@pytest.mark.parametrize("omitted", subsets("bias"))
@pytest.mark.parametrize("unnamed", subsets("state_update"))
def test_ragged_capture_counts_are_clamped(runner, omitted, unnamed):
    counts = [5, 3, 4, 99, 0, 2, -1, 1, 0]
    case = varlen_case(F16, MIXED, counts=counts, state_update_capacity=5)
    runner.check(case.without_inputs(*omitted).without_outputs(*unnamed))


def test_replaying_a_captured_prefix_equals_running_it(runner):
    case = conv_case(F16, (1, 20), state_length=4, state_update_capacity=8, **QWEN_CONV)
    (update,), (past,) = runner.check(case)["state_update"], case.inputs["past_state"]
    for count in range(9):
        prefix = case.with_inputs(input=case.inputs["input"][:, :count])
        replayed = reference.replay_conv_update(past, update, count)
        assert_close(replayed, runner.run(prefix)["present_state"][0], 0, f"after {count}")
