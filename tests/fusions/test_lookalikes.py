"""A layer that only resembles a gated delta net is declined, or fused into what it does compute."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortgdn
from ortgdn.fusions.layer import Geometry
from ortgdn.graph.matching import literal
from support.fusing import assert_same_results, census, fused, nodes, statuses, without_layers
from support.mutants import SWAPS
from support.source_graphs import Source


def scale_constant(node, factor):
    array = literal(node.outputs[0]).numpy()
    node.attributes["value"] = ir.AttrTensor("value", ir.tensor(np.asarray(array * factor)))


def cap_values(model):
    v = nodes(model, "Split")[0].outputs[2]
    limit = ir.node("Constant", [], {"value_float": 1e4})
    clip = ir.node("Min", [None, limit.outputs[0]])
    v.replace_all_uses_with(clip.outputs[0])
    clip.replace_input_with(0, v)
    v.producer().append([limit, clip])


def assert_declined(model, reason):
    proto = ir.to_proto(model)
    result, report = fused(proto)
    assert statuses(report) == ["declined"]
    assert reason in report.layers[0].reason
    assert result == proto


@pytest.mark.parametrize("source", [Source("scan"), Source("step", tokens=("batch", 1))])
def test_no_swapped_operator_fuses_into_the_unswapped_meaning(source):
    count = len(nodes(source.model(), *SWAPS)) - 1  # the last is the residual Add
    assert count > 25
    kept = []
    for index in range(count):
        model = source.model()
        node = nodes(model, *SWAPS)[index]
        original, node.op_type = node.op_type, SWAPS[node.op_type]
        proto = ir.to_proto(model)
        result, report = fused(proto)
        if statuses(report) == ["fused"]:
            assert_same_results(result, proto, source.feed(scale=0.01))
            kept.append(original)
    assert kept == ["Div", "Exp"]  # another scale of q, and another decay rate


@pytest.mark.parametrize("factor", [np.float32(1.01), np.float32(10)])
def test_changed_scalars_are_kept_or_declined(factor):
    source, results = Source(), []

    def scalars(model):
        constants = nodes(model, "Constant")
        return [node for node in constants if node.outputs[0].dtype == ir.DataType.FLOAT]

    for index in range(len(scalars(source.model()))):
        model = source.model()
        scale_constant(scalars(model)[index], factor)
        proto = ir.to_proto(model)
        result, report = fused(proto)
        results += statuses(report)
        assert_same_results(result, proto, source.feed(scale=1e-3))
    # q's epsilon, q's scale, k's epsilon, the output norm's epsilon: q and k must agree.
    assert results == ["declined", "fused", "declined", "fused"]


@pytest.mark.parametrize("row", [3, 40, 63])
def test_one_wrong_row_of_an_unrolled_inverse(row):
    model = Source("chunk").model()
    places = [n for n in nodes(model, "Constant") if n.outputs[0].shape == ir.Shape([64, 1])]
    scale_constant(places[row - 1], np.float32(0.9))
    assert_declined(model, "differs from a gated delta net's")


def test_fault_in_one_of_several_twin_layers():
    source = Source(layers=3)
    model = source.model()
    nodes(model, "Softplus")[1].op_type = "Relu"
    proto = ir.to_proto(model)
    result, report = fused(proto)
    assert statuses(report) == ["fused", "declined", "fused"]
    assert census(result)["Scan"] == 1
    assert_same_results(result, proto, source.feed())


def test_twin_layers_do_not_share_what_their_weights_decide():
    source = Source(layers=2)
    model = source.model()
    weight = nodes(model, "Conv")[0].inputs[1]
    weight.const_value = ir.tensor(weight.const_value.numpy() * np.float32([0, 1, 1, 1]))
    proto = ir.to_proto(model)
    result, report = fused(proto)
    assert [layer.formula.geometry.conv_width for layer in report.layers] == [3, 4]
    assert_same_results(result, proto, source.feed())


@pytest.mark.parametrize(("key_size", "seed"), [(16, 80), (4, 16), (4, 92), (4, 109)])
def test_head_that_cancels_on_a_trial(key_size, seed):
    """It is no reason to decline a layer, and no cover for a fault."""
    geometry = Geometry(2, 4, key_size, max(key_size, 8))
    source = Source(conv="padded", geometry=geometry, seed=seed)
    result, report = fused(source.proto())
    assert statuses(report) == ["fused"], report
    assert_same_results(result, source.proto(), source.feed())
    model = source.model()
    cap_values(model)
    assert_declined(model, "on huge inputs")


def test_tiled_key_heads():
    assert_declined(Source(tiled_heads=True).model(), "not a gated delta net")


def test_state_that_is_written_transposed():
    model = Source(geometry=Geometry(2, 4, 16, 16)).model()
    present = model.graph.outputs[2]
    flip = ir.node("Transpose", [present], {"perm": [0, 1, 3, 2]})
    model.graph.append(flip)
    model.graph.outputs[2] = flip.outputs[0]
    assert_declined(model, "its present_recurrent differs")


def test_clipping_that_only_large_values_reach():
    model = Source().model()
    cap_values(model)
    assert_declined(model, "on huge inputs")


def test_wrong_branch_that_only_decode_takes():
    model = Source("step_or_loop").model()
    (branching,) = nodes(model, "If")
    decode = branching.attributes["then_branch"].as_graph()
    next(node for node in decode if node.op_type == "Sub").op_type = "Add"
    assert_declined(model, "x 1 tokens")


def test_absurd_declared_state():
    model = Source().model()
    model.graph.inputs[2].shape = ir.Shape(["batch", 10**4, 10**4, 10**4])
    assert_declined(model, "too large to check")


def test_weights_that_the_caller_can_override():
    model = Source().model()
    model.graph.inputs.append(nodes(model, "Exp")[0].inputs[0])
    assert_declined(model, "for which the mixer has no input")


@pytest.mark.parametrize(("activation", "status"), [("Sigmoid", "fused"), ("Tanh", "declined")])
def test_function_named_like_a_built_in_op_must_compute_it(activation, status):
    source = Source("linear_attention", conv="op")
    model = source.model()
    (conv,) = nodes(model, "CausalConvWithState")
    conv.attributes["activation"] = ir.AttrString("activation", "silu")
    silu = next(node for node in conv.outputs[0].consumers() if node.op_type == "Mul")
    silu.outputs[0].replace_all_uses_with(conv.outputs[0])
    proto = ir.to_proto(model)
    kept = [n for n in proto.graph.node if conv.outputs[0].name not in n.input or len(n.attribute)]
    del proto.graph.node[:]
    proto.graph.node.extend(kept)
    proto.functions.append(
        onnx.parser.parse_function(f"""
            <domain: "com.microsoft", opset_import: ["": 17]>
            CausalConvWithState <activation> (x, w, bias, past) => (y, present) {{
                joined = Concat <axis = 2> (past, x)
                start = Constant <value_ints = [-3]> ()
                stop = Constant <value_ints = [1000000]> ()
                axis = Constant <value_ints = [2]> ()
                present = Slice(joined, start, stop, axis)
                sums = Conv <group = {source.geometry.conv_channels}> (joined, w)
                gate = {activation}(sums)
                y = Mul(sums, gate)
            }}""")
    )
    result, report = fused(proto, ops="contrib")
    assert statuses(report) == [status]
    assert len(result.functions) == (status == "declined")
    if status == "declined":
        assert "with the bodies of its local functions" in report.layers[0].reason


def test_api_warns_of_what_it_leaves():
    with pytest.warns(UserWarning, match="layer 0 is not fused: it is not a gated delta net"):
        ortgdn.fuse(Source(tiled_heads=True).proto())
    with pytest.warns(UserWarning, match="no gated delta net layer"):
        assert census(ortgdn.fuse(without_layers())) == {"Neg": 1}
