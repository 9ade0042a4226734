"""The pass that makes `StreamMix` nodes, on hyper-connection ops and on standard ones."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ortgdn.graph.dims import static_dims
from ortgdn.passes import StockProductsPass, StreamMixPass
from support.fusing import assert_same_interface, assert_same_results, census, fused, statuses
from support.op_runner import needs_stock_ops

pytestmark = needs_stock_ops
COUNT, SIZE, RANK = 3, 8, 5
FEED = {"x": np.random.default_rng(0).standard_normal((2, 4, COUNT * SIZE), np.float32)}
PARTS = """
    n@ = com.microsoft.BranchwiseRMSNorm<num_branches=3, epsilon=0.1>(STREAMS, gain@)
    d@ = MatMul(n@, down@)
    l@ = com.microsoft.ScaledSiLU<alpha=0.5>(d@)
    u@ = MatMul(l@, up@)
    g@ = Sigmoid(u@)
    mixed@ = com.microsoft.HyperConnectionPreMix<num_branches=3, reduction_scale=0.25>(n@, g@)
    i@ = MatMul(n@, inject@)
    j@ = Div(i@, four)
    k@ = Sigmoid(j@)
    share@ = Mul(two, k@)
"""
WRITE = """
    f@ = Tanh(mixed@)
    s@ = com.microsoft.HyperConnectionPostMix<num_branches=3>(STREAMS, f@, share@)
"""
SPELLED = """
    a@ = Reshape(STREAMS, apart)
    square@ = Pow(a@, two)
    mean@ = ReduceMean(square@, last)
    under@ = Add(mean@, epsilon)
    root@ = Sqrt(under@)
    unit@ = Div(a@, root@)
    joined@ = Reshape(unit@, flat)
    plus@ = Add(two, gain@)
    n@ = Mul(joined@, plus@)
    d@ = MatMul(n@, down@)
    e@ = Div(d@, four)
    h@ = Sigmoid(e@)
    l@ = Mul(e@, h@)
    u@ = MatMul(l@, up@)
    g@ = Sigmoid(u@)
    ga@ = Reshape(g@, apart)
    na@ = Reshape(n@, apart)
    gated@ = Mul(ga@, na@)
    mixed@ = ReduceMean<keepdims=0>(gated@, second_last)
    i@ = MatMul(n@, inject@)
    j@ = Div(i@, four)
    k@ = Sigmoid(j@)
    share@ = Mul(two, k@)
    f@ = Tanh(mixed@)
    row@ = Unsqueeze(f@, second_last)
    column@ = Unsqueeze(share@, last)
    outer@ = Mul(row@, column@)
    added@ = Reshape(outer@, flat)
    s@ = Add(STREAMS, added@)
"""


def twice(block):
    return "".join(
        block.replace("@", str(i)).replace("STREAMS", streams)
        for i, streams in enumerate(("x", "s0"))
    )


TWO_BLOCKS, TWO_SPELLED = twice(PARTS + WRITE), twice(SPELLED)
CONSTANTS = """float four = {4}, float two = {2}, float epsilon = {0.1}, int64[1] last = {-1},
    int64[1] second_last = {-2}, int64[4] apart = {0, 0, 3, 8}, int64[3] flat = {0, 0, 24},
    int64[4] across = {0, 0, 8, 3}, int64[4] swapped = {4, 2, 3, 8}, int64[3] back = {2, 4, 24}"""
WHOLE = """HyperConnectionLowRankMix<num_branches=3, epsilon=0.1, silu_alpha=0.5,
    reduction_scale=0.25, gate_div=4.0, gate_mul=2.0>"""


def model(nodes, outputs=("s1",)):
    results = ", ".join(f"float[2, 4, ?] {name}" for name in outputs)
    proto = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
        f"g (float[2, 4, {COUNT * SIZE}] x) => ({results})"
        f"<{CONSTANTS}> {{ {nodes} }}"
    )
    rng, width = np.random.default_rng(1), COUNT * SIZE
    shapes = {"gain": [width], "down": [width, RANK], "up": [RANK, width], "inject": [width, COUNT]}
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32), f"{name}{i}")
        for name, shape in shapes.items()
        for i in range(2)
    )
    return proto


def fuse(proto, step=None):
    result = (step or StreamMixPass())(ir.from_proto(proto))
    return ir.to_proto(result.model), result.findings


@pytest.mark.parametrize("outputs", [["s1"], ["s1", "s0", "mixed0", "share0"]])
@pytest.mark.parametrize("scaling", ["Div(i0, four)", "Mul(i0, two)"])
def test_a_chain_of_gates_and_writes(outputs, scaling):
    source = model(TWO_BLOCKS.replace("Div(i0, four)", scaling), outputs)
    result, _ = fuse(source)
    assert census(result) == {
        "StreamMix": 1,
        "StreamMix_1": 1,
        "Tanh": 2,
        "HyperConnectionPostMix": 1,
    }
    assert_same_interface(result, source)
    assert_same_results(result, source, FEED)
    again, findings = fuse(result)
    assert again == result
    assert {finding.status for finding in findings} == {"already fused"}
    stock, _ = fuse(result, StockProductsPass())
    assert not stock.functions
    assert_same_results(stock, source, FEED)


def test_the_whole_gate_of_onnx_runtime_runs_on_the_cpu():
    result, _ = fuse(
        model(f"""
        mixed0, share0 = com.microsoft.{WHOLE}(x, gain0, down0, up0, inject0)
        f0 = Tanh(mixed0)
        mixed1, share1, s0 = com.microsoft.{WHOLE}(x, gain1, down1, up1, inject1, f0, share0)
        {WRITE.replace("@", "1").replace("STREAMS", "s0")}""")
    )
    assert "HyperConnectionLowRankMix" not in census(result)
    assert_same_results(result, model(TWO_BLOCKS), FEED)


@pytest.mark.parametrize(
    ("old", "new", "outputs", "reason"),
    [
        ("Sigmoid(u1)", "Tanh(u1)", [], "not a Sigmoid"),
        ("Sigmoid(j1)", "Tanh(j1)", [], "does not end in a sigmoid"),
        ("MatMul(n1, down1)", "MatMul(x, down1)", [], "reads more than the streams"),
        ("(s0, gain1)", "(s0)", [], "normalised with a gain"),
        ("", "", ["n1"], "something else reads"),
        ("", "", ["l1"], "for it alone"),
    ],
)
def test_a_gate_that_differs_is_left(old, new, outputs, reason):
    source = model(TWO_BLOCKS.replace(old, new), ["s1", *outputs])
    result, (first, second) = fuse(source)
    assert (first.status, second.status) == ("fused", "declined")
    assert reason in second.reason
    assert_same_results(result, source, FEED)


def test_a_write_with_a_gate_for_each_channel_stays_apart():
    wide = "t = Constant<value_ints=[2, 4, 3, 8]>() w = Reshape(x, t) f0 = Tanh(mixed0)"
    source = model(TWO_BLOCKS.replace("f0 = Tanh(mixed0)", wide).replace("f0, share0", "f0, w"))
    result, _ = fuse(source)
    assert census(result)["HyperConnectionPostMix"] == 2
    assert_same_results(result, source, FEED)


def spelled_model(nodes, outputs=("s1",)):
    return onnx.shape_inference.infer_shapes(model(nodes, outputs))


@pytest.mark.parametrize("scaling", ["Div(d1, four)", "Mul(two, d1)"])
def test_a_chain_in_standard_ops(scaling):
    source = spelled_model(TWO_SPELLED.replace("Div(d1, four)", scaling))
    result, findings = fuse(source)
    assert [finding.status for finding in findings] == ["fused", "fused"]
    last_write = {"Unsqueeze": 2, "Mul": 1, "Reshape": 1, "Add": 1}
    assert census(result) == {"StreamMix": 1, "StreamMix_1": 1, "Tanh": 2} | last_write
    assert_same_interface(result, source)
    assert_same_results(result, source, FEED)
    assert fuse(result)[0] == result


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"(s0, apart)": "(s0, across)"}, "normalised with a gain"),
        ({"(s0, apart)": "(s0, swapped)", "(unit1, flat)": "(unit1, back)"}, "with a gain"),
        ({"(square1, last)": "(square1, second_last)"}, "normalised with a gain"),
        ({"Mul(e1, h1)": "Mul(d1, h1)"}, "not a ScaledSiLU"),
        ({"Div(d1, four)": "Div(four, d1)"}, "reads more than the streams"),
        ({"Add(two, gain1)": "Mul(two, gain1)"}, "computed"),
        ({"keepdims=0>(gated1, second_last": "keepdims=0>(gated1, last"}, "over the streams"),
    ],
)
def test_a_lookalike_in_standard_ops_is_left(changes, reason):
    nodes = TWO_SPELLED[: TWO_SPELLED.index("row1 =")]
    for old, new in changes.items():
        nodes = nodes.replace(old, new)
    source = spelled_model(nodes, ["f1", "share1"])
    result, (first, second) = fuse(source)
    assert (first.status, second.status) == ("fused", "declined")
    assert reason in second.reason
    assert_same_results(result, source, FEED)


def test_a_write_that_lays_the_streams_across_stays_apart():
    nodes = TWO_SPELLED.replace("(f0, second_last)", "(f0, last)")
    source = spelled_model(nodes.replace("(share0, last)", "(share0, second_last)"))
    result, _ = fuse(source)
    assert census(result)["Unsqueeze"] == 4
    assert_same_results(result, source, FEED)


def test_gates_in_half_precision_are_normalised_in_float():
    torch = pytest.importorskip("torch")
    from transformers import Qwen4TextConfig
    from transformers.models.qwen4.modeling_qwen4 import Qwen4TextGatedResidual

    torch.manual_seed(0)
    config = Qwen4TextConfig(hidden_size=SIZE, hc_count=COUNT, hc_lowrank=RANK)
    gate, x = Qwen4TextGatedResidual(config).half(), FEED["x"].astype(np.float16)
    gate.hc_norm.weight.data.normal_()
    program = torch.onnx.export(gate.eval(), (torch.tensor(x),), input_names=["x"], dynamo=True)
    result, (finding,) = fuse(program.model_proto)
    assert finding.status == "fused"
    assert "Cast" not in census(result)
    assert_same_results(result, program.model_proto, {"x": x}, 3e-3)


def test_a_qwen4_decode_step_from_transformers():
    torch = pytest.importorskip("torch")
    from transformers import Qwen4ForCausalLM, Qwen4TextConfig
    from transformers.exporters import OnnxConfig, OnnxExporter
    from transformers.exporters.utils import decompose_for_generation

    torch.manual_seed(0)
    sizes = ("hidden_size", "intermediate_size", "head_dim", "indexer_head_dim", "vocab_size")
    sizes += ("linear_key_head_dim", "linear_value_head_dim", "hc_lowrank", "indexer_budget")
    heads = ("num_attention_heads", "num_key_value_heads", "indexer_n_heads", "num_hidden_layers")
    heads += ("linear_num_key_heads", "linear_num_value_heads")
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}
    decoder = Qwen4ForCausalLM(
        Qwen4TextConfig(
            **dict.fromkeys(sizes, 32) | dict.fromkeys(heads, 2),
            layer_types=["linear_attention", "indexed_attention"],
            rope_parameters=rope | {"partial_rotary_factor": 0.25},
            initializer_range=0.2,
        )
    )
    prompt = {"input_ids": torch.randint(32, (2, 45))}
    step = decompose_for_generation(decoder.eval(), prompt)["decode"]
    source = ir.to_proto(OnnxExporter().export(*step, OnnxConfig(dynamic=False)).program)
    result, report = fused(source)
    kinds = Counter(node.op_type.partition("_")[0] for node in result.graph.node)
    assert (statuses(report), kinds["StreamMix"]) == (["fused"], 5)
    rng, feed = np.random.default_rng(0), {}
    for value in ir.from_proto(source).graph.inputs:
        drawn = rng.standard_normal(static_dims(value))
        feed[value.name] = np.array(drawn if value.dtype.is_floating_point() else abs(drawn) + 1)
        feed[value.name] = feed[value.name].astype(value.dtype.numpy())
    assert_same_results(result, source, feed)
