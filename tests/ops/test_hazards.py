"""Inputs on which other implementations of these ops have gone wrong."""

import numpy as np
import pytest

from support.op_case import DTYPES, F16, TOLERANCE, assert_close, assert_same_bits
from support.op_inputs import (
    SMALL,
    TUNED,
    Heads,
    commit_case,
    conv_case,
    delta_case,
    mixer_case,
    offsets,
    qwen_case,
    varlen_case,
)

both_sizes = pytest.mark.parametrize("heads", [SMALL, TUNED])
every_type = pytest.mark.parametrize("dtype", DTYPES)


def uniform(low, high, like):
    return np.random.default_rng(1).uniform(low, high, like.shape)


@both_sizes
@every_type
@pytest.mark.parametrize("steps", [8, 64, 256])
def test_strong_gates(each_path, heads, dtype, steps):
    case = delta_case(dtype, (1, steps), heads, qk_l2_norm=1)
    decay, value = case.inputs["decay"], case.inputs["value"]
    resets = (np.arange(steps) % 37 == 5)[:, None]
    each_path.check_all(
        [
            case.with_values(decay=-28),
            case.with_values(decay=-300),
            case.with_values(decay=uniform(-316, 0, decay), value=uniform(-0.3, 25, value)),
            case.with_values(decay=np.where(resets, -np.inf, -28)),
            # Weak gates must not be lost in a sum with strong ones.
            case.with_values(decay=np.where(resets, -np.inf, decay)),
            case.with_values(decay=np.where(resets, -300, -0.01)),
        ]
    )


@both_sizes
@every_type
def test_saturated_gate_activations(each_path, heads, dtype):
    for steps in (8, 70):
        case = mixer_case(dtype, (1, steps), heads, separate=("gates",))
        each_path.check(case.with_values(gates=uniform(-120, 120, case.inputs["gates"])))


@both_sizes
@every_type
@pytest.mark.parametrize("steps", [8, 256])
def test_repeated_keys_without_decay(each_path, heads, dtype, steps):
    case = delta_case(dtype, (1, steps), heads, qk_l2_norm=1).with_values(decay=0)
    keys = case.inputs["key"].astype(np.float32)
    similar = keys[:, :1] + keys / 3  # a cosine of 0.9
    each_path.check_all(
        [
            case.with_values(beta=1),
            case.with_values(key=keys[:, :1], beta=1),
            case.with_values(key=keys[:, :1], beta=0.999),
            case.with_values(key=similar, beta=uniform(0.9, 1, case.inputs["beta"])),
        ]
    )


@both_sizes
@every_type
@pytest.mark.parametrize("steps", [8, 70])
def test_tiny_and_zero_queries_and_keys(each_path, heads, dtype, steps):
    case = qwen_case(dtype, (1, steps), heads, packed=False)
    factor = np.where(np.arange(steps) == 3, 0, 1e-4)[:, None, None]
    each_path.check(
        case.with_values(query=case.inputs["query"] * factor, key=case.inputs["key"] * factor)
    )


@both_sizes
@every_type
@pytest.mark.parametrize(
    ("epsilon", "min_norm"), [(1e-6, 0.0), (1e-12, 0.0), (0.0, 1e-12), (0.0, 1e-3)]
)
def test_each_form_of_the_query_and_key_norm(each_path, heads, dtype, epsilon, min_norm):
    for steps in (8, 70):
        case = mixer_case(dtype, (1, steps), heads, qk_epsilon=epsilon, qk_min_norm=min_norm)
        case.inputs["projection"][:, 2:6, : heads.channels] = 0  # the conv gives zeros at token 5
        case.inputs["conv_weight"][: heads.channels - heads.value_width] *= dtype.type(2e-4)
        each_path.check(case.without_inputs("conv_bias"))


@pytest.mark.parametrize("norms", [(1 / 30, 1 / 30), (120, 120), (1 / 30, 120), (1e-3, 1e4)])
def test_long_and_short_keys_under_float16(each_path, norms):
    """The chunked kernels scale the keys first only if a norm lies outside 1/32 to 128."""
    case = qwen_case(F16, (1, 192), TUNED, packed=False)
    keys = case.inputs["key"].astype(np.float32)
    lengths = np.exp(uniform(*np.log(norms), keys[..., :1]))
    each_path.check(
        case.with_values(key=keys / np.linalg.norm(keys, axis=-1, keepdims=True) * lengths)
    )


@pytest.mark.parametrize("batch", [1, 14])
@pytest.mark.parametrize("rule", ["gated_delta", "gated"])
def test_a_few_huge_rows_of_the_state_under_float16(each_path, batch, rule):
    """They decay at once, so all that follows must be as exact as without them."""
    case = delta_case(F16, (batch, 200), TUNED, qk_l2_norm=1, update_rule=rule)
    case.inputs["initial_state"][:, ::2, 70:73] *= 1e8
    case.inputs["decay"][:, 0] = -19
    each_path.check(case, in_place=True)


@both_sizes
@pytest.mark.parametrize("steps", [1, 8, 70])
def test_huge_state_under_float16(each_path, heads, steps):
    """The plain op's output overflows to infinity, as a cast would; the mixer's stays right."""
    mixer = mixer_case(F16, (1, steps), heads, separate=("gates",))
    huge = mixer.inputs["past_recurrent"] * 3e6
    each_path.check_all(
        [mixer.with_values(past_recurrent=huge), mixer.with_values(past_recurrent=huge, gates=-60)]
    )

    plain = delta_case(F16, (1, steps), heads, qk_l2_norm=1)
    plain = plain.with_values(initial_state=huge, beta=0, decay=0)
    outputs, largest = each_path.run(plain), float(np.finfo(F16).max)
    assert np.isinf(outputs["output"]).any()
    assert_close(outputs["final_state"], huge, TOLERANCE[F16], "final_state")
    actual, expected = (x["output"].clip(-largest, largest) for x in (outputs, plain.expected))
    assert_close(actual, expected, TOLERANCE[F16], "output")


@pytest.mark.parametrize("layout", ["vk", "kv"])
@pytest.mark.parametrize("steps", [1, 8, 70])
def test_square_state_is_not_transposed(each_path, layout, steps):
    case = mixer_case(F16, (1, steps), TUNED, state_layout=layout)
    state = np.zeros((128, 128))
    state[0, 1] = 100
    each_path.check(case.with_values(past_recurrent=state))


@pytest.mark.parametrize("steps", [1, 9])
def test_more_heads_in_the_batch_than_a_grid_axis_holds(runner, steps):
    heads = Heads(16, 32, 4, 4)
    runner.check(qwen_case(F16, (2049, steps), heads))


def test_more_requests_than_a_grid_axis_holds(runner):
    """The reference runs on two requests, which the batch then repeats."""
    heads, copies = Heads(1, 1, 4, 4), 33_000
    per_request = {"input", "past_state", "query", "decay", "beta", "initial_state", "projection"}
    per_request |= {"past_conv", "past_recurrent", "accepted"}
    for case in [
        conv_case(F16, (2, 2), 8, channels_last=1),
        qwen_case(F16, (2, 2), heads),
        mixer_case(F16, (2, 2), heads),
        commit_case(F16, [1, 2], heads, layers=1),
    ]:
        names = case.inputs.keys() if case.op == "StateCommit" else per_request & case.inputs.keys()
        many = case.with_inputs(**{x: np.concatenate([case.inputs[x]] * copies) for x in names})
        shapes = {name: (2 * copies, *x.shape[1:]) for name, x in case.expected.items()}
        outputs = runner.run(many, shapes=shapes)
        case.assert_matches({name: x[-2:] for name, x in outputs.items()})


@both_sizes
@pytest.mark.parametrize("lengths", [[3, 5, 2], [70, 5, 66], [5, 70, 1]])
@pytest.mark.parametrize("poison", [np.nan, np.inf])
def test_a_nan_stays_in_its_request(each_path, heads, lengths, poison):
    start, stop = offsets(lengths)[1:3]
    for case, names in [
        (varlen_case(F16, lengths, heads.channels), ["input"]),
        (qwen_case(F16, lengths, heads), ["query", "decay", "beta"]),
        (mixer_case(F16, lengths, heads), ["projection"]),
    ]:

        def of_the_others(outputs, case=case):
            states = {name: outputs[name][[0, 2]] for name in case.past_of}
            return states | {"output": np.delete(outputs["output"], slice(start, stop), axis=0)}

        shapes, clean = case.shapes, each_path.check(case)
        for name in names:
            case.inputs[name][start:stop] = poison
        for name in case.past_of.values():
            case.inputs[name][1] = poison
        poisoned = each_path.run(case, shapes=shapes)
        assert not np.isfinite(poisoned["output"][start:stop]).any(), case.op
        assert_same_bits(of_the_others(clean), of_the_others(poisoned))


@pytest.mark.parametrize("steps", [1, 70])
def test_state_offsets_past_32_bits(runner, steps):
    """Only the last row of the pool is ever touched, so the rest costs no physical memory."""
    torch = pytest.importorskip("torch")
    heads, rows = Heads(1, 2, 128, 128), 2**16 + 1
    case = mixer_case(F16, (1, steps), heads, state_dtype=F16, slots=[0])
    execution = runner.bind(case)
    execution.inputs["state_slots"].write(np.int32([rows - 1]))
    pools = {}
    for new, past in case.past_of.items():
        (row,) = case.inputs[past]
        pools[new] = torch.empty((rows, *row.shape), dtype=torch.float16, device=runner.device)
        pools[new][-1] = torch.from_numpy(row)
        where = (runner.device, 0, np.float16, tuple(pools[new].shape), pools[new].data_ptr())
        execution.binding.bind_input(past, *where)
        execution.binding.bind_output(new, *where)
    assert pools["present_recurrent"][:-1].numel() >= 2**31
    outputs = execution.run()
    case.assert_matches(outputs | {name: pool[-1:].cpu().numpy() for name, pool in pools.items()})
