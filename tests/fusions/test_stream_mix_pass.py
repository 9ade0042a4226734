"""The pass that makes `StreamMix` nodes, on graphs of ONNX Runtime's hyper-connection ops."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ortgdn.fusions.stock_products import StockProductsPass
from ortgdn.fusions.stream_mix.fusion import StreamMixPass
from support.fusing import assert_same_interface, assert_same_results, census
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
TWO_BLOCKS = "".join(
    (PARTS + WRITE).replace("@", str(i)).replace("STREAMS", streams)
    for i, streams in enumerate(("x", "s0"))
)
WHOLE = """HyperConnectionLowRankMix<num_branches=3, epsilon=0.1, silu_alpha=0.5,
    reduction_scale=0.25, gate_div=4.0, gate_mul=2.0>"""


def model(nodes, outputs=("s1",)):
    results = ", ".join(f"float[2, 4, ?] {name}" for name in outputs)
    proto = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
        f"g (float[2, 4, {COUNT * SIZE}] x) => ({results})"
        f"<float four = {{4}}, float two = {{2}}> {{ {nodes} }}"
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
