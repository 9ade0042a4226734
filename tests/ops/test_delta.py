"""GatedDeltaNet against its reference."""

import numpy as np
import pytest

from ortgdn import reference
from support.op_case import BF16, DTYPES, F16, F32, TOLERANCE, assert_close, assert_same_bits
from support.op_inputs import (
    LENGTHS,
    MIXED,
    ODD,
    ROUTES,
    SMALL,
    TUNED,
    TUNED_RATIOS,
    Heads,
    delta_case,
    ints,
    on_each_route,
    qwen_case,
    subsets,
)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [SMALL, ODD, *TUNED_RATIOS])
def test_every_length(each_path, dtype, heads):
    each_path.check_all(qwen_case(dtype, (2, steps), heads) for steps in LENGTHS)


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_head_sizes(runner, dtype):
    sizes = [(1, 1), (64, 64), (256, 256), (128, 64), (64, 128), (32, 200), (300, 5)]
    runner.check_all(
        qwen_case(dtype, (2, steps), Heads(2, 4, *size)) for size in sizes for steps in (1, 5, 27)
    )


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_all_the_heads_of_a_real_layer(each_path, dtype):
    each_path.check_all(qwen_case(dtype, (1, steps), Heads(16, 48, 128, 128)) for steps in (1, 66))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rule", ["linear", "gated", "delta", "gated_delta"])
def test_update_rules(each_path, dtype, rule):
    each_path.check_all(on_each_route(delta_case, dtype, update_rule=rule))


@pytest.mark.parametrize(
    "form",
    [
        {"gate_activation": "softplus"},
        {"gate_activation": "sigmoid"},
        {"gate_activation": "kda", "gate_lower_bound": -0.5},
        {"gate_activation": "softplus", "update_rule": "gated"},
        {"beta_activation": "sigmoid", "update_rule": "delta"},
        {"qk_l2_norm": 1},
        {"scale": 0.7, "chunk_size": 32},
        {"packed": True},
        {"gate_dtype": F16},
    ],
)
def test_each_attribute_alone(each_path, form):
    each_path.check_all(on_each_route(delta_case, F16, **form))


@pytest.mark.parametrize(("name", "alias"), [("softplus", "qwen"), ("sigmoid", "kda")])
def test_aliases_are_bit_identical(runner, name, alias):
    for case in on_each_route(qwen_case, BF16, gate_activation=name):
        assert_same_bits(runner.run(case), runner.run(case.with_attributes(gate_activation=alias)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "form",
    [{}, {"update_rule": "gated"}, {"gate_activation": "softplus"}, {"gate_activation": "kda"}],
)
def test_per_key_decay(runner, dtype, form):
    options = {"per_key": True, "gate_dtype": dtype, "state_update_capacity": 3}
    runner.check_all(on_each_route(delta_case, dtype, **options, **form))


@pytest.mark.parametrize("shape", [(6, 16), (96,)])
def test_per_key_bias(runner, shape):
    case = delta_case(F32, (2, 9), per_key=True, gate_activation="kda")
    runner.check(case.with_inputs(dt_bias=np.linspace(-2, 2, 96, dtype=F32).reshape(shape)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [SMALL, TUNED])
def test_ragged_requests(each_path, dtype, heads):
    batches = [MIXED, [3, 0, 2], [0, 0], [1] * 5, [8, 1, 5], [63, 64, 65]]
    cases = [qwen_case(dtype, lengths, heads) for lengths in batches]
    each_path.check_all(cases)
    each_path.check_all(cases, in_place=True)


@pytest.mark.parametrize("packed", [False, True])
def test_one_token_axis_divides_evenly_without_offsets(runner, packed):
    runner.check_all(
        qwen_case(F16, [steps] * 3, TUNED, packed=packed).without_inputs("cu_seqlens")
        for steps in (0, *ROUTES)
    )


@pytest.mark.parametrize("omitted", subsets("initial_state"))
@pytest.mark.parametrize("unnamed", subsets("final_state", "state_update"))
def test_omitted_inputs_and_outputs(each_path, omitted, unnamed):
    options = {"packed": False, "state_update_capacity": 2}
    cases = on_each_route(qwen_case, BF16, **options)
    cases += [qwen_case(BF16, rows, TUNED, **options) for rows in [(2, 0), [3, 0, 20]]]
    each_path.check_all(case.without_inputs(*omitted).without_outputs(*unnamed) for case in cases)


def test_empty_batch(runner):
    runner.check_all(qwen_case(F16, rows, TUNED) for rows in [(0, 3), []])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("capacity", [1, 7, 8])
def test_capture_at_any_length(each_path, dtype, capacity):
    options = {"state_update_capacity": capacity}
    cases = [
        qwen_case(dtype, (3, steps), heads, counts=[capacity, 2, 0], **options)
        for heads in (ODD, TUNED)
        for steps in (0, 1, 4, 8, 9, 70)
    ]
    cases.append(qwen_case(dtype, MIXED, TUNED, counts=[8, 3, 4, 99, 0, 2, -1, 1, 5], **options))
    each_path.check_all(cases, in_place=True)


@pytest.mark.parametrize("per_key", [False, True])
@pytest.mark.parametrize("steps", [8, 70])
def test_replaying_a_captured_prefix_equals_running_it(runner, per_key, steps):
    case = qwen_case(F32, (1, steps), TUNED, per_key=per_key, state_update_capacity=8)
    (capsule,), (past,) = runner.run(case)["state_update"], case.inputs["initial_state"]
    for count in range(9):
        prefix = case.with_inputs(
            **{name: case.inputs[name][:, :count] for name in ("query", "decay", "beta")}
        )
        replayed = reference.replay_capsule(past, capsule, count, capacity=8, per_key_decay=per_key)
        assert_close(replayed, prefix.expected["final_state"][0], TOLERANCE[F32], f"after {count}")


@pytest.mark.parametrize("steps", ROUTES)
def test_capture_can_be_switched_off(runner, steps):
    case = qwen_case(F16, (2, steps), TUNED, state_update_capacity=4)
    assert runner.check(case.with_inputs(state_update_active=ints([1])))["state_update"].any()
    assert not runner.check(case.with_inputs(state_update_active=ints([0])))["state_update"].any()
