"""Projection and Experts with FP8 weights, against their references."""

import ml_dtypes
import numpy as np
import pytest

from support.op_case import BF16, DTYPES, F16, F32, assert_same_bits
from support.op_products import (
    DENSE,
    FP8,
    FP8_ROW,
    FP8_TENSOR,
    FP8_TILE,
    INT8,
    SWIGLU,
    check_token_counts,
    experts_case,
    projection_case,
    stream_mix_case,
)
from support.op_runner import CUDA, REFUSAL

COUNTS = [1, 2, 3, 4, 5, 9, 17, 33, 70, 129, 400]


def uses(dtype, tokens, columns, rows, form, **attributes):
    """The nodes of a layer."""
    for matrices, forms, settings in [
        ([3 * rows, rows, 6], [form, form, DENSE], {"norm": True}),
        (rows, form, {"residual": True}),
        ([rows, rows], form, SWIGLU),
        (4 * rows, form, SWIGLU),
    ]:
        yield projection_case(dtype, tokens, columns, matrices, forms, **settings, **attributes)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FP8)
def test_projections(each_path, dtype, form):
    for case in uses(dtype, max(COUNTS), 768, 128 if form is FP8_TILE else 72, form):
        check_token_counts(each_path, case, COUNTS)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    ("form", "columns", "rows"), [(FP8_TENSOR, 37, 5), (FP8_ROW, 171, 19), (FP8_TILE, 384, 128)]
)
def test_other_sizes(runner, dtype, form, columns, rows):
    for case in uses(dtype, 41, columns, rows, form):
        check_token_counts(runner, case, [1, 3, 41])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 20, 400])
def test_every_code_has_its_value(each_path, dtype, tokens):
    codes = np.array([code for code in range(256) if code & 127 != 127], np.uint8)
    weights = codes.view(ml_dtypes.float8_e4m3fn)[:, None].repeat(256, 1)
    case = projection_case(dtype, tokens, 256, len(codes), FP8_ROW).with_values(
        weight_0=weights, weight_0_scales=0.25, input=np.eye(256)[np.arange(tokens) % 256]
    )
    np.testing.assert_array_equal(
        each_path.run(case)["output_0"].astype(np.float64), case.expected["output_0"]
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", FP8)
@pytest.mark.parametrize("width", [256, 384])
def test_experts(each_path, dtype, form, width):
    case = experts_case(dtype, 150, 256, width, 4, form, shared=(512,))
    check_token_counts(each_path, case, [1, 4, 5, 20, 150])


def test_experts_of_other_sizes(runner):
    case = experts_case(F16, 40, 50, 21, 5, FP8_TENSOR, shared=(7, 7), router_form=FP8_TENSOR)
    check_token_counts(runner, case, [1, 40])


def on_the_fp8_grid(case):
    """The case with an input that rounding leaves alone, so that it must be as exact as any."""
    rng, shape = np.random.default_rng(1), case.inputs["input"].shape
    groups = (rng.standard_normal((shape[0], shape[1] // 128, 128)) * 64).clip(-448, 448)
    groups[..., 0] = 448
    scales = 2.0 ** rng.integers(-9, -5, (*groups.shape[:2], 1))
    values = groups.astype(ml_dtypes.float8_e4m3fn).astype(np.float64) * scales
    case = case.with_values(input=values.reshape(shape))
    return case.with_values(gain=0.5) if "gain" in case.inputs else case


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [F16, BF16])
@pytest.mark.parametrize("form", FP8)
def test_rounded_activations_lose_nothing_else(dtype, form):
    for exact in map(
        on_the_fp8_grid, uses(dtype, 1200, 640, 128 if form is FP8_TILE else 72, form)
    ):
        for count in (65, 300, 1200):
            rows = {n: x[:count] for n, x in exact.inputs.items() if n in ("input", "residual")}
            outputs = CUDA.run(exact.with_inputs(**rows).with_attributes(fp8_activations=1))
            assert not exact.report(outputs, {n: x[:count] for n, x in exact.expected.items()})


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tokens", "columns", "rows", "form"),
    [
        (2400, 384, 3200, FP8_TILE),  # several tiles a block, in two bands of tokens
        (2400, 384, 2560, FP8_TILE),  # the same with tiles of one half
        (500, 128, 5000, FP8_ROW),
        (300, 4352, 256, FP8_TILE),  # more scales than a warp fetches at once
    ],
)
def test_rounded_activations_at_large_sizes(tokens, columns, rows, form):
    exact = on_the_fp8_grid(projection_case(BF16, tokens, columns, rows, form, residual=True))
    rounded = exact.with_attributes(fp8_activations=1)
    execution = CUDA.bind(rounded, shapes=exact.shapes)
    exact.assert_matches(outputs := execution.run())
    assert_same_bits(outputs, execution.run())


def test_rounded_activations(each_path):
    for case in uses(BF16, 200, 256, 128, FP8_TILE, fp8_activations=1):
        outputs = each_path.check(case)
        if "output_2" in outputs:  # of the dense matrix
            exact = case.with_attributes(fp8_activations=0)
            assert not exact.report(outputs, {"output_2": case.expected["output_2"]})
    each_path.check(
        experts_case(BF16, 200, 256, 256, 4, FP8_TILE, shared=(256,), fp8_activations=1)
    )


TILED = projection_case(F32, 2, 256, 384, FP8_TILE)
REFUSED = {
    "needs the attribute fp8_scales": TILED.with_attributes(fp8_scales=None),
    r"as fp8_scales says = \[384, 1\]": TILED.with_attributes(fp8_scales="row"),
    "weight_0_scales must be float": TILED.with_inputs(weight_0_scales=np.ones((3, 2), F16)),
    "weight_0_scales must be given": TILED.without_inputs("weight_0_scales"),
    "must be absent": TILED.with_inputs(weight_0_zero_points=np.zeros(6, np.uint8)),
    "whole tiles of 128": TILED.with_inputs(weight_0=TILED.inputs["weight_0"][:300]),
    "whole tiles in each half": TILED.with_attributes(activation="swiglu"),
    "must not be uint8": projection_case(F32, 2, 256, [128, 128], [FP8_TILE, INT8]),
    "down is FP8": stream_mix_case(F32, 2, form=FP8_ROW),
}


@pytest.mark.parametrize("message", REFUSED)
def test_refusals(runner, message):
    with pytest.raises(REFUSAL, match=message):
        runner.launch_unbound(REFUSED[message])
