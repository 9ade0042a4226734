"""What sampling cannot see: thresholds beyond the trials, and layers that only resemble another."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ortgdn.fusions.gated_delta_mixer.identify import runner
from ortgdn.graph.builder import END, Builder
from support.fusing import assert_same_results, fused, nodes, statuses
from support.mutants import insert
from support.source_graphs import Source

FLOAT = ir.DataType.FLOAT


def size(b, x, axis):
    return b.op("Gather", b.op("Shape", x), b.constant(axis))


def number(b, value):
    return b.constant(value, FLOAT)


def negated_if(b, condition, x):
    return b.op("Where", condition, b.op("Neg", x), x)


def negated_from(b, x, start, axis):
    tail = b.op("Neg", b.slice(x, start, END, axis))
    return b.op("Concat", b.slice(x, 0, start, axis), tail, axis=axis)


def grown_by(b, x, count):
    return b.op("Add", x, b.op("Mul", x, b.op("Cast", count, to=int(FLOAT))))


def above(b, x, axis, limit):
    return b.op("Greater", size(b, x, axis), b.constant(limit))


HIDDEN = {
    "long": lambda b, x: negated_if(b, above(b, x, 1, 256), x),
    "just longer": lambda b, x: negated_if(b, above(b, x, 1, 130), x),
    "wide": lambda b, x: negated_if(b, above(b, x, 0, 3), x),
    "one length": lambda b, x: negated_if(b, b.op("Equal", size(b, x, 1), b.constant(37)), x),
    "long and wide": lambda b, x: negated_if(
        b, b.op("And", above(b, x, 0, 1), above(b, x, 1, 20)), x
    ),
    "late tokens": lambda b, x: negated_from(b, x, 200, 1),
    "late rows": lambda b, x: negated_from(b, x, 3, 0),
    "late tokens of later rows": lambda b, x: b.op(
        "Concat", b.slice(x, 0, 1, 0), negated_from(b, b.slice(x, 1, END, 0), 20, 1), axis=0
    ),
    "quotient": lambda b, x: grown_by(b, x, b.op("Div", size(b, x, 1), b.constant(512))),
    "narrow integer": lambda b, x: grown_by(
        b,
        x,
        b.op(
            "Sub",
            size(b, x, 1),
            b.op("Cast", b.op("Cast", size(b, x, 1), to=int(ir.DataType.UINT8)), to=7),
        ),
    ),
    "cap": lambda b, x: b.op("Min", x, number(b, 1e9)),
    "floor": lambda b, x: b.op("Max", x, number(b, -1e9)),
    "soft cap": lambda b, x: b.op(
        "Mul", number(b, 1e9), b.op("Tanh", b.op("Div", x, number(b, 1e9)))
    ),
    "smooth gate": lambda b, x: b.op("Mul", x, b.op("Sigmoid", b.op("Sub", number(b, 1e9), x))),
    "slow drift": lambda b, x: b.op("Mul", x, number(b, 1.000002)),
    "no NaN": lambda b, x: b.op("Where", b.op("IsNaN", x), number(b, 0), x),
}
INERT = {
    "times one": lambda b, x: b.op("Mul", x, number(b, 1)),
    "endless cap": lambda b, x: b.op("Min", x, number(b, np.inf)),
    "whole slice": lambda b, x: b.slice(x, 0, END, 1),
    "never negative": lambda b, x: negated_if(b, b.op("Less", size(b, x, 1), b.constant(-1)), x),
    "same either way": lambda b, x: b.op("Where", above(b, x, 1, 16), b.op("Identity", x), x),
}


@pytest.mark.parametrize("name", [*HIDDEN, *INERT])
def test_change_to_the_second_layer(name):
    source = Source("linear_attention", conv="op", layers=2)
    model = source.model()
    insert(nodes(model, "Softplus")[1].outputs[0], (HIDDEN | INERT)[name])
    proto = ir.to_proto(model)
    result, report = fused(proto)
    assert statuses(report) == ["fused", "declined" if name in HIDDEN else "fused"], report
    if name in INERT:
        assert_same_results(result, proto, source.feed(5, 300), 1e-3)


@pytest.mark.parametrize(("axis", "limit"), [(0, 2), (1, 63), (1, 129)])
@pytest.mark.parametrize("op_type", ["Split", "ReduceSum", "Sqrt", "LinearAttention"])
def test_factor_that_a_norm_hides_at_some_sizes(op_type, axis, limit):
    model = Source("linear_attention", conv="op").model()
    insert(
        nodes(model, op_type)[0].outputs[0],
        lambda b, x: b.op("Where", above(b, x, axis, limit), b.op("Add", x, x), x),
    )
    assert "its output differs" in fused(ir.to_proto(model))[1].layers[0].reason


def test_branch_on_a_remainder_that_grows_with_the_sampled_lengths():
    model = Source("chunk").model()

    def change(b, x):
        remainder = b.op("Mod", size(b, x, 1), b.constant(37))
        return negated_if(b, b.op("Equal", remainder, b.constant(0)), x)

    insert(nodes(model, "Softplus")[0].outputs[0], change)
    assert "at sizes beyond those checked" in fused(ir.to_proto(model))[1].layers[0].reason


@pytest.mark.parametrize("limit", [71, 1000])
@pytest.mark.parametrize("tokens", [("batch", 1), (1, 1)])
def test_branch_on_the_length_of_the_past(tokens, limit):
    model = Source("step", tokens=tokens, masked=True).model()
    mask = model.graph.inputs[1]
    insert(
        nodes(model, "Softplus")[0].outputs[0],
        lambda b, x: negated_if(b, above(b, mask, 1, limit), x),
    )
    assert "at sizes beyond those checked" in fused(ir.to_proto(model))[1].layers[0].reason


def test_branch_on_a_loop_counter():
    model = Source("loop").model()
    (loop,) = nodes(model, "Loop")
    body = loop.attributes["body"].as_graph()
    insert(
        next(node for node in body if node.op_type == "Exp").outputs[0],
        lambda b, x: negated_if(b, b.op("Greater", body.inputs[0], b.constant(300)), x),
    )
    assert "at sizes beyond those checked" in fused(ir.to_proto(model))[1].layers[0].reason


def test_layer_that_never_ends(monkeypatch):
    monkeypatch.setattr(runner, "_LONGEST_RUN_SECONDS", 0.2)
    model = Source("loop").model()
    (loop,) = nodes(model, "Loop")
    body = loop.attributes["body"].as_graph()
    build = Builder("endless")
    loop.replace_input_with(0, build.constant(END))
    body.inputs[0].replace_all_uses_with(build.constant(0))
    loop.prepend(build.nodes)
    assert "runs for over 0.2 s" in fused(ir.to_proto(model))[1].layers[0].reason


def test_branch_on_an_empty_input(test_data):
    model = ir.from_proto(onnx.load(test_data / "exports/genai018_cpu_fp32/model.onnx"))
    recurrence = nodes(model, "LinearAttention")[0]
    state, build = recurrence.inputs[3], Builder("state")
    is_empty = build.op("Equal", size(build, recurrence.inputs[0], 1), build.constant(0))
    recurrence.replace_input_with(3, negated_if(build, is_empty, state))
    recurrence.prepend(build.nodes)
    assert "1 x 0 tokens" in fused(ir.to_proto(model))[1].layers[0].reason


def test_inner_value_of_a_later_layer_is_an_output():
    source = Source("linear_attention", conv="op", layers=2)
    model = source.model()
    inner = nodes(model, "CausalConvWithState")[1].inputs[0]
    inner.dtype = FLOAT
    model.graph.outputs.append(inner)
    proto = ir.to_proto(model)
    result, report = fused(proto)
    assert statuses(report) == ["fused", "declined"]
    assert_same_results(result, proto, source.feed())


def test_vector_that_is_wrong_only_in_a_later_layer():
    """It places the last row of the inverse, which a short check would not reach."""
    model = Source("chunk", layers=2).model()
    place = [n for n in nodes(model, "Constant") if n.outputs[0].shape == ir.Shape([64, 1])][-1]
    place.attributes["value"] = ir.AttrTensor("value", ir.tensor(np.zeros((64, 1), np.float32)))
    assert statuses(fused(ir.to_proto(model))[1]) == ["fused", "declined"]


def test_weight_that_is_rounded_on_its_way_to_the_product():
    source = Source()
    model = source.model()
    product, build = nodes(model, "MatMul")[0], Builder("rounding")
    whole = build.op("Cast", product.inputs[1], to=int(ir.DataType.BFLOAT16))
    product.replace_input_with(1, build.op("Cast", whole, to=int(FLOAT)))
    product.prepend(build.nodes)
    proto = ir.to_proto(model)
    assert_same_results(fused(proto)[0], proto, source.feed())
