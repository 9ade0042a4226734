"""The references against stock ONNX Runtime and transformers, and as onnx.reference ops."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from ortgdn import reference
from support.op_case import BF16, DTYPES, F16, F32, TOLERANCE, Case, assert_close
from support.op_inputs import (
    LENGTHS,
    QWEN_CONV,
    SMALL,
    TUNED,
    commit_case,
    conv_case,
    delta_case,
    ints,
    mixer_case,
    norm_case,
    qwen_case,
    varlen_case,
)
from support.op_runner import needs_stock_ops

POSITIVE_LENGTHS = LENGTHS[1:]


@pytest.fixture(params=[pytest.param(None, marks=needs_stock_ops, id="stock")])
def stock(runner):
    return replace(runner, library=False)


@pytest.mark.parametrize(
    "form", [{}, {"activation": "silu", "dilation": 2}, {"activation": "swish", "channels_last": 1}]
)
def test_stock_conv(stock, form):
    cases = [conv_case(F32, (2, steps), **form) for steps in POSITIVE_LENGTHS]
    stock.check_all([*cases, cases[3].without_inputs("bias", "past_state")])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)  # stock has no CPU kernel for these
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "form",
    [
        {"state_window": 4},
        {"state_window": 3, "channels_last": 1},
        {"state_length": 4, "state_update_capacity": 7, **QWEN_CONV},
        {"input_channels": 40, "input_channel_offset": 8, "input_width": 56, "channels_last": 1},
    ],
)
def test_stock_extended_conv(stock, dtype, form):
    stock.check_all(conv_case(dtype, (2, steps), **form) for steps in POSITIVE_LENGTHS)


@pytest.mark.parametrize("dtype", DTYPES)
def test_stock_ragged_conv(stock, dtype):
    options = {"activation": "silu", "dilation": 2, "state_update_capacity": 4}
    stock.check(varlen_case(dtype, [70, 1, 8, 3], counts=[4, 9, 2, -1], **options))


@pytest.mark.parametrize("dtype", [F32, F16])
@pytest.mark.parametrize("activation", ["silu", "sigmoid"])
def test_stock_norm(stock, dtype, activation):
    stock.check(norm_case(dtype, (2, 5, 3 * 24), 24, activation=activation))


@pytest.mark.parametrize("dtype", [F32, F16])
def test_stock_delta_at_every_length(stock, dtype):
    stock.check_all(qwen_case(dtype, (2, steps)) for steps in POSITIVE_LENGTHS)


def test_stock_bfloat16(stock):
    cases = [qwen_case(BF16, (2, steps), TUNED) for steps in (1, 8, 65)]
    stock.check_all([*cases, norm_case(BF16, (5, 256), 128)])


@pytest.mark.parametrize(
    "form",
    [
        {"update_rule": "linear"},
        {"update_rule": "gated"},
        {"update_rule": "delta", "scale": 0.7},
        {"gate_activation": "qwen", "packed": True},
        {"gate_activation": "kda", "gate_lower_bound": -2.0, "per_key": True},
        {"per_key": True, "state_update_capacity": 3},
        {"qk_l2_norm": 1, "state_update_capacity": 8, "counts": [99, 2]},
    ],
)
def test_stock_delta_forms(stock, form):
    stock.check_all(delta_case(F32, rows, **form) for rows in [(2, 5), [17, 3]])


def test_stock_norm_of_tiny_keys(stock):
    case = qwen_case(F32, (2, 5))
    stock.check(case.with_values(query=case.inputs["query"] * 1e-6))


@pytest.mark.parametrize("heads", [SMALL, TUNED])
def test_commit_reads_capsules_that_stock_wrote(stock, runner, heads):
    verify = qwen_case(F32, (3, 6), heads, state_update_capacity=6)
    accepted, past = [0, 2, 6], verify.inputs["initial_state"]
    commit = commit_case(F32, accepted, heads, layers=1, capacity=6)
    commit = commit.with_inputs(recurrent0=past, capsule0=stock.run(verify)["state_update"])
    committed = runner.check(commit)["new_recurrent0"]
    for i, count in enumerate(accepted):
        prefix = {name: verify.inputs[name][:, :count] for name in ("query", "decay", "beta")}
        expected = verify.with_inputs(**prefix).expected["final_state"][i]
        assert_close(committed[i], expected, TOLERANCE[F32], f"after {count}")


@pytest.fixture(scope="module")
def torch():
    return pytest.importorskip("torch")


@pytest.fixture(scope="module")
def qwen():
    return pytest.importorskip("transformers.models.qwen3_5.modeling_qwen3_5")


@pytest.mark.parametrize("steps", POSITIVE_LENGTHS)
def test_transformers_conv(torch, qwen, steps):
    case = conv_case(F32, (2, steps), activation="silu")
    x, weight, bias, state = (torch.tensor(array) for array in case.inputs.values())
    output = qwen.causal_conv1d_update(x, state, weight[:, 0], bias, "silu")
    case.assert_matches({"output": output.numpy(), "present_state": state.numpy()})


@pytest.mark.parametrize("steps", POSITIVE_LENGTHS)
@pytest.mark.parametrize(
    "name", ["torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"]
)
def test_transformers_delta_rule(torch, qwen, steps, name):
    case = delta_case(F32, (2, steps)).without_outputs("state_update")
    q, k, v, g, beta, state = (torch.tensor(array) for array in case.inputs.values())
    output, state = getattr(qwen, name)(
        q.repeat_interleave(3, dim=2),
        k.repeat_interleave(3, dim=2),
        v,
        g=g,
        beta=beta,
        initial_state=state.mT,
        output_final_state=True,
    )
    case.assert_matches({"output": output.numpy(), "final_state": state.mT.numpy()})


@pytest.mark.parametrize("steps", [1, 5, 65])
@pytest.mark.parametrize("magnitude", [1, 1e-3])
def test_transformers_layer(torch, qwen, steps, magnitude):
    """At the small magnitude, the epsilons of both norms decide the result."""
    sizes = ["num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim"]
    config = qwen.Qwen3_5TextConfig(
        hidden_size=32, **{f"linear_{name}": n for name, n in zip(sizes, SMALL, strict=True)}
    )
    torch.manual_seed(0)
    layer = qwen.Qwen3_5GatedDeltaNet(config, 0).requires_grad_(False)
    layer.norm.weight.normal_()
    layer.A_log -= 4
    layer.out_proj = torch.nn.Identity()
    x = magnitude * torch.randn(2, steps, 32)
    parts = layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a
    inputs = {
        "projection": torch.cat([part(x) for part in parts], dim=-1),
        "conv_weight": layer.conv1d.weight,
        "a_log": layer.A_log,
        "dt_bias": layer.dt_bias,
        "norm_weight": layer.norm.weight,
    }
    attributes = mixer_case(F32, (2, steps)).attributes
    case = Case("GatedDeltaMixer", {name: t.numpy() for name, t in inputs.items()}, attributes)
    assert_close(layer(x).numpy(), case.expected["output"], TOLERANCE[F32], "output")


@pytest.mark.parametrize(
    "case",
    [
        conv_case(BF16, (2, 5), state_update_capacity=2, **QWEN_CONV).without_inputs("bias"),
        varlen_case(F16, [3, 0, 2]),
        norm_case(F32, (2, 48), 24),
        qwen_case(F16, (2, 5), state_update_capacity=2).without_outputs("final_state"),
        mixer_case(BF16, (2, 5), state_dtype=F16).with_inputs(lengths=ints([5, 2])),
        commit_case(BF16, [1, 3], state_layout="kv"),
    ],
    ids=lambda case: case.op,
)
def test_evaluator_gives_the_reference_in_the_declared_types(case):
    evaluator = ReferenceEvaluator(case.model(), new_ops=reference.onnx_ops())
    outputs = evaluator.run(None, case.inputs)
    for (name, dtype), output in zip(case.output_types.items(), outputs, strict=True):
        assert output.dtype == dtype
        np.testing.assert_array_equal(output, case.expected[name].astype(dtype))
