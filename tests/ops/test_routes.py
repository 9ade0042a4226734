"""The sizes at which GatedDeltaNet and GatedDeltaMixer, which share their routes, take others.

Hopper's prefill shares a head among more blocks, the fewer heads a batch has.
"""

import numpy as np
import pytest

from support.op_case import BF16, F16, assert_same_bits
from support.op_inputs import BORDERS, TUNED, Heads, mixer_case, offsets, qwen_case
from support.op_runner import CUDA

BUILDERS = pytest.mark.parametrize("build", [qwen_case, mixer_case])
HALF_TYPES = pytest.mark.parametrize("dtype", [F16, BF16])
STATES = ["initial_state", "past_conv", "past_recurrent"]
TOKENS = ["query", "decay", "beta", "projection"]


@BUILDERS
@pytest.mark.parametrize("ratio", [5, 9])
def test_large_head_groups(each_path, build, ratio):
    cases = (build(BF16, (2, n), Heads(1, ratio, 128, 128)) for n in (1, 8, 100))
    each_path.check_all(cases, in_place=True)


@BUILDERS
@pytest.mark.parametrize("batch", [1, 6])
def test_borders_between_kernels(each_path, build, batch):
    each_path.check_all((build(F16, (batch, n), TUNED) for n in BORDERS), in_place=True)


@BUILDERS
def test_long_sequence(each_path, build):
    each_path.check(build(BF16, (1, 2500), Heads(1, 3, 128, 128)), in_place=True)


def repeated(case, copies):
    inputs = {n: x for n, x in case.inputs.items() if n in STATES + TOKENS}
    return case.with_inputs(**{n: np.concatenate([x] * copies) for n, x in inputs.items()})


@pytest.mark.gpu
@BUILDERS
@HALF_TYPES
@pytest.mark.parametrize("tokens", [40, 130, 1100])
def test_a_request_has_the_same_bits_in_a_batch_of_any_size(build, dtype, tokens):
    """On an H100 these take clusters of five, four, three and two, and then several jobs each."""
    case = build(dtype, (1, tokens), TUNED)
    alone = CUDA.run(case)
    case.assert_matches(alone)
    for copies in (4, 6, 11, 23):
        expected = {name: np.concatenate([x] * copies) for name, x in alone.items()}
        shapes = {name: x.shape for name, x in expected.items()}
        assert_same_bits(CUDA.run(repeated(case, copies), shapes=shapes), expected)


@BUILDERS
@HALF_TYPES
@pytest.mark.parametrize(
    "lengths",
    [
        [1] * 40 + [900, 0, 20, 3],  # a lead past the first 32 requests, and others beside it
        [300, 1, 300, 300],  # none
        [17, 1, 70, 0] * 18,  # more requests than clusters
    ],
    ids=["lead", "no_lead", "many"],
)
def test_ragged_batches(each_path, build, dtype, lengths):
    each_path.check(build(dtype, lengths, TUNED), in_place=True)


@pytest.mark.gpu
def test_a_replayed_launch_finds_the_lead_anew():
    case = qwen_case(BF16, [900, 20, 20, 1], TUNED)
    bound = CUDA.bind(case)
    for lengths in ([900, 20, 20, 1], [235, 235, 235, 236], [1, 0, 30, 910]):
        bound.inputs["cu_seqlens"].write(offsets(lengths))
        case.with_inputs(cu_seqlens=offsets(lengths)).assert_matches(bound.run())
