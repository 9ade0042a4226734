"""StreamMix against its reference."""

import numpy as np
import pytest

from support.op_case import BF16, DTYPES, F16, F32
from support.op_products import DENSE, INT4, INT8, Form, check_token_counts, stream_mix_case
from support.op_runner import REFUSAL

# On CUDA, up to 32 tokens take two launches, in tiles of 8. The CPU works in rounds of 256.
COUNTS = [0, 1, 2, 7, 8, 9, 17, 32, 33, 260]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("form", [DENSE, INT4, INT8])
def test_every_token_count(each_path, dtype, form):
    check_token_counts(each_path, stream_mix_case(dtype, max(COUNTS), 128, 64, form), COUNTS)


@pytest.mark.parametrize(
    ("size", "rank", "form"), [(2560, 320, Form(8, 64)), (2560, 320, DENSE), (2048, 256, INT8)]
)
def test_the_published_sizes(each_path, size, rank, form):
    check_token_counts(each_path, stream_mix_case(BF16, 40, size, rank, form), [1, 8, 40])


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize(
    "settings",
    [
        {"write": False},
        {"inject": None, "epsilon": 0.5},
        {"count": 1},
        {"count": 3, "size": 544, "rank": 224},  # warps with one step and with two
        {"count": 8, "inject": INT8},
        {"size": 23, "rank": 7},
        {"size": 2592},  # too wide for a block's registers
        {"size": 96, "rank": 96, "form": Form(4, zero_points=True), "inject": INT4},
        {"rank": 128, "form": Form(8, 128, True)},  # a block spans two streams
    ],
)
def test_variants(runner, dtype, settings):
    check_token_counts(runner, stream_mix_case(dtype, 40, **settings), [1, 9, 40])


def test_rounded_activations_and_narrow_weights(runner):
    runner.check(stream_mix_case(F32, (2, 3), form=Form(8, dtype=F16), accuracy_level=4))
    runner.check(stream_mix_case(F32, (2, 3), form=Form(dtype=BF16)))


def test_streams_whose_squares_overflow_half_precision(runner):
    case = stream_mix_case(F16, 3)
    runner.check(case.with_values(streams=case.inputs["streams"].astype(F32) * 2000))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"streams": (3, 255)}, "with C = 4"),
        ({"gain": (64,)}, "gain"),
        ({"block_output": (2, 64)}, "block_output"),
        ({"block_gate": (3, 256)}, "block_gate"),
        ({"block_gate": None}, "block_gate"),
        ({"down": (32, 64)}, "down"),
        ({"up": (64, 32)}, "up must have 256 rows"),
        ({"inject": (3, 256)}, "inject must have 4 rows"),
        ({"inject": None}, "post_gate"),
    ],
)
def test_refusals(runner, changes, message):
    arrays = {name: shape and np.zeros(shape, F32) for name, shape in changes.items()}
    with pytest.raises(REFUSAL, match=message):
        runner.launch_unbound(stream_mix_case(F32, 3).with_inputs(**arrays))
