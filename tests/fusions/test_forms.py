"""Every way of writing the layer fuses, and the result computes what its source did."""

import warnings

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortgdn
from ortgdn.fusions.layer import Geometry
from support.fusing import (
    assert_close,
    assert_same_interface,
    assert_same_results,
    census,
    fused,
    outputs,
    statuses,
)
from support.source_graphs import Source

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
FORMS = {
    "scan": Source(layers=3),
    "loop": Source("loop", history=3),
    "if": Source("step_or_loop"),
    "whole stack in a branch": Source("loop", in_branch=True),
    "decode step": Source("step", tokens=("batch", 1)),
    "chunk": Source("chunk"),
    "chunk without a cache": Source("chunk", conv="padded"),
    "static": Source("chunk", tokens=(2, 5)),
    "ops": Source("linear_attention", conv="op", qk_norm="lp"),
    "conv bias": Source(conv_bias=True),
    "sigmoid gate": Source(gate="sigmoid"),
    "square state": Source(geometry=Geometry(2, 4, 16, 16)),
    "as many heads as channels in one": Source(geometry=Geometry(4, 8, 8, 8)),
    "one head": Source(geometry=Geometry(1, 1, 16, 16)),
    "masked": Source(masked=True, layers=2),
    "unfolded weights": Source(weights="transposed"),
    "biased projections": Source(weights="biased"),
    "int4": Source(weights="int4"),
    "int4 with float gates": Source(weights="int4_qkvz"),
    "interleaved": Source(projections="interleaved"),
    "interleaved, ratio 1": Source(projections="interleaved", geometry=Geometry(2, 2, 16, 24)),
    "interleaved int4": Source(projections="interleaved", weights="int4"),
    "interleaved with bias": Source(projections="interleaved", weights="biased"),
    "float16": Source(dtype=ir.DataType.FLOAT16),
}
UNFUSED_OPS = {"Conv", "Softplus", "Scan", "Loop", "CumSum", "LinearAttention"}


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
@pytest.mark.parametrize("name", FORMS)
def test_form_fuses_once_and_keeps_its_results(name, ops):
    source = FORMS[name]
    proto = source.proto()
    result, report = fused(proto, ops=ops)

    assert statuses(report) == ["fused"] * source.layers, report
    assert report.layers[0].formula.geometry == source.geometry
    counts = census(result)
    assert counts["GatedDeltaMixer" if ops == "mixer" else "GatedDeltaNet"] == source.layers
    assert not counts.keys() & UNFUSED_OPS
    assert_same_interface(result, proto)
    assert_same_results(result, proto, source.feed(), 1e-4 if name != "float16" else 5e-3)

    again, report = fused(result, ops=ops)
    assert statuses(report) == ["already fused"] * source.layers, report
    assert again == result


@pytest.mark.parametrize(
    ("name", "products"),
    [
        ("scan", {"MatMul": 6}),
        ("masked", {"MatMul": 4, "Mul": 2}),
        ("unfolded weights", {"MatMul": 2, "Transpose": 0}),
        ("interleaved", {"MatMul": 2, "Concat": 0}),
        ("interleaved int4", {"MatMulNBits": 1, "Concat": 0}),
        ("int4 with float gates", {"MatMulNBits": 1, "MatMul": 2}),
    ],
)
def test_projections_merge_and_their_old_weights_go(name, products):
    proto = FORMS[name].proto()
    result, _ = fused(proto, products=False)
    counts = census(result)
    assert {op: counts[op] for op in products} == products
    mixer = next(node for node in ir.from_proto(result).graph if node.op_type == "GatedDeltaMixer")
    assert mixer.inputs[0].shape[-1] % 8 == 0
    stored = [sum(t.ByteSize() for t in model.graph.initializer) for model in (result, proto)]
    assert stored[0] < 1.05 * stored[1]


def test_projection_that_something_else_needs_is_not_duplicated():
    source = Source()
    model = source.model()
    qkv = next(node for node in model.graph if node.op_type == "MatMul").outputs[0]
    qkv.dtype = ir.DataType.FLOAT
    model.graph.outputs.append(qkv)
    proto = ir.to_proto(model)
    result, report = fused(proto, products=False)
    assert statuses(report) == ["fused"]
    assert census(result)["MatMul"] == 4  # qkv, z, the gates and the output projection
    assert_same_results(result, proto, source.feed())


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
@pytest.mark.parametrize("qk_norm", ["epsilon", "clamp", "lp", "bare"])
def test_qk_norm_keeps_its_formula_on_tiny_and_zero_tokens(qk_norm, ops):
    source = Source(qk_norm=qk_norm)
    proto = source.proto()
    result, _ = fused(proto, ops=ops)
    feed = source.feed(scale=1e-4)
    feed["past.0.conv"][0] = feed["inputs_embeds"][0, 0] = 0
    assert np.isnan(outputs(proto, feed)["hidden"]).any() == (qk_norm == "bare")
    assert_same_results(result, proto, feed)


def test_fused_trace_is_right_past_the_length_where_its_source_fails():
    traced, exact = Source("chunk"), Source("scan")
    feed = traced.feed(length=130)
    with pytest.raises(Exception, match="Status Message"):
        outputs(traced.proto(), feed)
    result, report = fused(traced.proto())
    assert "breaks at 1 x 65 tokens" in report.layers[0].notes[0]
    assert_same_results(result, exact.proto(), feed)


def with_types(source, types):
    """The source's model and feed, with casts that give its first inputs and outputs `types`."""
    model, feed = source.model(), source.feed()
    graph = model.graph
    inputs = [value for value in graph.inputs if value.name != "attention_mask"]
    for index, (past, dtype) in enumerate(zip(inputs, types, strict=True)):
        if dtype == past.dtype:
            continue
        present = graph.outputs[index]
        inner = ir.node("Cast", [None], {"to": int(past.dtype)})
        past.replace_all_uses_with(inner.outputs[0])
        inner.replace_input_with(0, past)
        past.dtype, feed[past.name] = dtype, feed[past.name].astype(dtype.numpy())
        outer = graph.outputs[index] = ir.val(f"cast_{present.name}", dtype, present.shape)
        graph.extend([inner, ir.node("Cast", [present], {"to": int(dtype)}, outputs=[outer])])
    graph.sort()
    return model, feed


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
@pytest.mark.parametrize(
    ("inside", "types"),
    [(HALF, (HALF, FLOAT, FLOAT)), (HALF, (FLOAT, HALF, HALF)), (FLOAT, (FLOAT, HALF, HALF))],
)
def test_onnx_community_form_in_mixed_types(inside, types, ops):
    """One `Scan` a layer, a conv state of width 4, and the mask on each projection."""
    model, feed = with_types(Source(dtype=inside, masked=True), types)
    for value, name in zip(
        model.graph.inputs[-2:], ("past_conv.0", "past_recurrent.0"), strict=True
    ):
        feed[name], value.name = feed.pop(value.name), name
    proto = ir.to_proto(model)
    result, report = fused(proto, ops=ops)
    assert statuses(report) == ["fused"]
    assert_same_interface(result, proto)
    assert_same_results(result, proto, feed, 5e-3)
    assert fused(result, ops=ops)[0] == result


def test_layer_inside_a_local_function():
    source = Source()
    inner = source.proto()
    graph = inner.graph
    names = [value.name for value in (*graph.input, *graph.initializer)]
    results = [value.name for value in graph.output]
    inner.functions.append(
        onnx.helper.make_function("local", "Stack", names, results, graph.node, inner.opset_import)
    )
    del graph.node[:], graph.value_info[:]
    graph.node.append(onnx.helper.make_node("Stack", names, results, domain="local"))
    inner.opset_import.add(domain="local", version=1)
    result, report = fused(inner)
    assert statuses(report) == ["fused"]
    assert_same_results(result, inner, source.feed())


def test_contrib_form_goes_on_to_the_mixer_and_back():
    source = Source(layers=2)
    proto = result = source.proto()
    for ops, device in [
        ("contrib", "cpu"),
        ("contrib", "cuda"),
        ("mixer", "cpu"),
        ("contrib", "cpu"),
    ]:
        result, report = fused(result, ops=ops, device=device, products=False)
        assert statuses(report) == ["fused"] * 2
        assert len(result.functions) == (ops == "mixer")
        assert_close(outputs(result, source.feed(), library=True), outputs(proto, source.feed()))


@pytest.mark.parametrize("make", [Source.model, Source.proto])
def test_api_returns_the_same_kind_and_leaves_its_argument_alone(make):
    model = make(Source())
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = ortgdn.fuse(model)
    assert type(result) is type(model)
    before, after = (ir.to_proto(m) if isinstance(m, ir.Model) else m for m in (model, result))
    assert before == Source().proto()
    assert census(after)["GatedDeltaMixer"] == 1


def test_api_refuses_a_proto_whose_weights_are_elsewhere(tmp_path):
    ir.save(Source().model(), tmp_path / "model.onnx", external_data="weights")
    with pytest.raises(ortgdn.OrtgdnError, match="external data is not loaded"):
        ortgdn.fuse(onnx.load(tmp_path / "model.onnx", load_external_data=False))
