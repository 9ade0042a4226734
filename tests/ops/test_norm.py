"""GatedRMSNorm against its reference."""

import numpy as np
import pytest

from support.op_case import DTYPES, F32
from support.op_inputs import norm_case


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "form",
    [{}, {"activation": "swish", "epsilon": 1e-6}, {"activation": "sigmoid", "epsilon": 0.5}],
)
def test_shapes(runner, dtype, form):
    shapes = [
        ((2, 65, 6 * 128), 128),
        ((1, 1, 128), 128),
        ((3, 2, 4, 64), 64),
        ((7, 512), 256),
        ((5, 3 * 13), 13),
        ((24,), 24),
        ((9, 6), 1),
        ((3, 5000), 5000),
        ((70_000, 8), 8),
        ((2, 0, 128), 128),
    ]
    runner.check_all(norm_case(dtype, shape, size, **form) for shape, size in shapes)


def test_scale_of_any_shape_as_stock_accepts(runner):
    case = norm_case(F32, (2, 48), 24)
    scale = case.inputs["scale"]
    runner.check_all(case.with_inputs(scale=x) for x in (scale.reshape(2, 12), scale[0, ...]))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_extreme_magnitudes(runner, dtype, activation):
    case = norm_case(dtype, (6, 256), 128, activation=activation)
    x = case.inputs["X"].astype(np.float32)
    runner.check_all(
        [
            case.with_values(X=x * 1e4),  # its squares overflow float16
            case.with_values(X=x * 1e-3),
            case.with_values(X=0),
            case.with_values(gate=np.linspace(-200, 200, 256)),
        ]
    )
