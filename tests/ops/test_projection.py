"""Projection against its reference."""

import numpy as np
import pytest

from support.op_case import BF16, DTYPES, F16, F32, assert_same_bits
from support.op_products import (
    DENSE,
    INT4,
    INT8,
    QUANTISED,
    ROW_COUNTS,
    SWIGLU,
    Form,
    check_token_counts,
    projection_case,
)
from support.op_runner import CUDA, REFUSAL, Runner

FEW_COUNTS = [1, 3, 8, 9, 17, 32, 33, 70]


def uses(dtype, tokens, columns, rows, form, **attributes):
    """The nodes of a layer, and a bare product."""
    for matrices, forms, settings in [
        (rows, form, {}),
        ([rows, rows // 2, 6, 6], [form, form, DENSE, DENSE], {"norm": True}),
        (rows, form, {"residual": True}),
        ([rows, rows], form, SWIGLU),
        (2 * rows, form, SWIGLU),
    ]:
        yield projection_case(dtype, tokens, columns, matrices, forms, **settings, **attributes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", [DENSE, INT4, INT8])
def test_every_token_count(each_path, dtype, form):
    for case in uses(dtype, max(ROW_COUNTS), 512, 96, form):
        check_token_counts(each_path, case, ROW_COUNTS)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", QUANTISED)
# CUDA's tuned kernels take multiples of 512. Three blocks leave half a byte of zero points over.
@pytest.mark.parametrize("columns", [512, 384])
def test_every_quantised_form(runner, dtype, form, columns):
    for case in uses(dtype, max(FEW_COUNTS), columns, 80, form):
        check_token_counts(runner, case, FEW_COUNTS)


@pytest.mark.parametrize("form", QUANTISED)
def test_activations_rounded_to_8_bits(runner, form):
    for case in uses(F32, max(FEW_COUNTS), 384, 80, form, accuracy_level=4):
        check_token_counts(runner, case, FEW_COUNTS)


@pytest.mark.parametrize("level", [1, 2, 3])
def test_other_accuracy_levels_round_nothing(runner, level):
    runner.check_all(uses(F32, 3, 128, 32, INT4, accuracy_level=level))


@pytest.mark.parametrize("columns", [384, 171])
def test_activations_rounded_to_bfloat16(runner, columns):
    case = projection_case(F32, 41, columns, [80, 3], Form(dtype=BF16), accuracy_level=3)
    # An input that the rounding leaves alone must give the result to float's precision.
    runner.check(case.with_inputs(input=case.inputs["input"].astype(BF16).astype(F32)))


def test_dense_matrices_stay_exact_beside_rounded_activations(runner):
    case = projection_case(F32, 3, 128, [64, 8], [INT4, DENSE], norm=True, accuracy_level=4)
    exact = case.with_attributes(accuracy_level=0)
    assert not exact.report(runner.run(case), {"output_1": case.expected["output_1"]})


@pytest.mark.parametrize("stored", [F16, BF16])
@pytest.mark.parametrize("bits", [0, 4, 8])
def test_16_bit_weights_with_float_activations(runner, stored, bits):
    for case in uses(F32, max(FEW_COUNTS), 256, 80, Form(bits, dtype=stored)):
        check_token_counts(runner, case, FEW_COUNTS)


@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("form", [DENSE, INT4])
def test_float_gain(runner, dtype, form):
    case = projection_case(dtype, 70, 256, 64, form, norm=True, epsilon=0.5)
    case = case.with_inputs(gain=case.inputs["gain"].astype(F32))
    check_token_counts(runner, case, FEW_COUNTS)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("columns", "rows", "form"),
    [
        (1, 2, DENSE),
        (7, 3, DENSE),  # no row is aligned
        (72, 13, DENSE),  # whole vectors of 16 bytes, but no whole tile
        (1030, 131, DENSE),
        (32, 15, INT4),  # one block
        (96, 17, Form(4, zero_points=True)),  # rows of scales and zero points lose their alignment
        (160, 33, INT8),
        (1056, 131, INT4),
        (64, 5000, INT4),
        (1280, 131, DENSE),  # tuned columns, with rows that end inside a tile
        (1280, 131, Form(4, 128, True)),
        (256, 3, INT8),
    ],
)
def test_irregular_sizes(runner, dtype, columns, rows, form):
    for case in uses(dtype, 40, columns, rows, form):
        check_token_counts(runner, case, [1, 3, 9, 40])


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("form", [DENSE, INT4])
@pytest.mark.parametrize("columns", [1024, 2560, 3584, 5120, 9216, 17408])
def test_published_widths(runner, dtype, form, columns):
    for settings in ({"residual": True}, SWIGLU):
        case = projection_case(dtype, 33, columns, 64, form, **settings)
        check_token_counts(runner, case, [1, 8, 32, 33])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("form", [DENSE, INT4, Form(8, 128, True)])
def test_whole_layers_up_to_prefill(dtype, form):
    """The 0.8B's products, which fill the GPU as the small cases do not."""
    for columns, rows, forms, settings in [
        (1024, [8192, 32], [form, DENSE], {"norm": True}),
        (1024, 7168, form, SWIGLU),
        (3584, 1024, form, {"residual": True}),
    ]:
        case = projection_case(dtype, 2048, columns, rows, forms, **settings)
        check_token_counts(CUDA, case, [1, 4, 8, 16, 32, 64, 100, 300, 2048])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("form", [DENSE, *QUANTISED])
def test_tiles_that_share_their_columns(dtype, form):
    """Few rows make clusters. Eleven steps divide unevenly, and misalign scales and zero points."""
    for case in uses(dtype, 530, 11 * 256, 268, form):
        check_token_counts(CUDA, case, [5, 17, 33, 90, 129, 250, 530])


@pytest.mark.parametrize("form", [DENSE, INT4])
def test_prefill(runner, form):
    for case in uses(BF16, 2048, 256, 64, form):
        check_token_counts(runner, case, [600, 2048])


@pytest.mark.parametrize("tokens", [(), (1, 1), (2, 3), (3, 0), (0, 2), (2, 3, 4)])
def test_token_axes(runner, tokens):
    runner.check_all(uses(F16, tokens, 64, 32, INT4))


def test_flat_scales_and_rows_of_codes(runner):
    """As older quantisers write them."""
    case = projection_case(F16, 3, 128, 32, Form(4, zero_points=True))
    flat = {name: x.ravel() for name, x in case.inputs.items() if name.startswith("weight_0_")}
    runner.check(case.with_inputs(weight_0=case.inputs["weight_0"].reshape(32, 64), **flat))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", [DENSE, INT4])
def test_extreme_magnitudes(runner, dtype, form):
    case = projection_case(dtype, 40, 512, 64, form, **SWIGLU)
    x, gain = (case.inputs[name].astype(F32) for name in ("input", "gain"))
    for changed in [
        case.with_values(input=x * 3e3),  # its squares overflow float16
        case.with_values(input=x * 3e3, gain=gain * 8),  # so does input * gain
        case.with_values(input=x * 1e-3),
        case.with_values(input=0),
        case.with_values(gain=gain * 40),  # exp(-gate) overflows float
    ]:
        check_token_counts(runner, changed, [1, 8, 40])


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize("tokens", [3, 40])
def test_a_token_of_nans_stays_in_its_row(runner, level, tokens):
    case = projection_case(F16, tokens, 512, 64, INT4, norm=True, accuracy_level=level)
    x = case.inputs["input"].copy()
    x[1] = np.nan
    clean, spoilt = runner.run(case), runner.run(case.with_inputs(input=x), shapes=case.shapes)
    assert np.isnan(spoilt["output_0"][1]).all()
    assert np.array_equal(*(np.delete(run["output_0"], 1, axis=0) for run in (clean, spoilt)))


@pytest.mark.parametrize("form", [DENSE, INT4])
@pytest.mark.parametrize("tokens", [1, 8, 70])
def test_bits_do_not_depend_on_threads_or_runs(device, form, tokens):
    for case in uses(F32 if device == "cpu" else BF16, tokens, 1024, 200, form, accuracy_level=4):
        assert_same_bits(*(Runner(device, threads=count).run(case) for count in (1, 5)))


PAIR = projection_case(F32, 2, 128, [8, 8], Form(4, zero_points=True), norm=True)
SINGLE = projection_case(F16, 2, 128, 7, residual=True)


def cut(case, name):
    return case.with_inputs(**{name: case.inputs[name][..., :-1]})


def with_second(other):
    return PAIR.with_inputs(**{n: x for n, x in other.inputs.items() if n.startswith("weight_1")})


REFUSED = {
    "input must be": SINGLE.with_inputs(input=SINGLE.inputs["input"][:, :0]),
    "gain must be": cut(PAIR, "gain"),
    "epsilon must not be negative": PAIR.with_attributes(epsilon=-1.0),
    "residual must be": cut(SINGLE, "residual"),
    "residual goes with one matrix": PAIR.with_inputs(residual=np.zeros((2, 8), F32)),
    r"weight_0 must be \[N, K\]": cut(SINGLE, "weight_0"),
    "weight_0 must be .* not empty": SINGLE.with_inputs(weight_0=np.zeros((0, 128), F16)),
    "weight_0 must have the type of input": SINGLE.with_inputs(weight_0=np.zeros((7, 128), BF16)),
    "weight_0 must be float": SINGLE.with_inputs(weight_0=np.zeros((7, 128), np.int32)),
    "weight_1 must be rows of 128 codes": cut(PAIR, "weight_1"),
    "weight_1_scales must be one scale": cut(PAIR, "weight_1_scales"),
    "weight_1_scales must be given": PAIR.without_inputs("weight_1_scales"),
    "weight_1_zero_points must be 8 rows": cut(PAIR, "weight_1_zero_points"),
    "weight_0_zero_points must be absent": SINGLE.with_inputs(
        weight_0_zero_points=np.zeros(7, np.uint8)
    ),
    "weight_2 must follow": SINGLE.with_inputs(weight_2=SINGLE.inputs["weight_0"]),
    "weight_1 must have the bits": with_second(
        projection_case(F32, 2, 128, [8, 8], Form(8, zero_points=True))
    ),
    "weight_1 must have the size and form": PAIR.without_inputs(
        "weight_1_zero_points"
    ).with_attributes(activation="swiglu"),
    "an even number of rows": SINGLE.with_attributes(activation="swiglu"),
    "must have 2 outputs": PAIR.without_outputs("output_1"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(runner, message):
    with pytest.raises(REFUSAL, match=message):
        runner.launch_unbound(REFUSED[message])
