"""The pass that makes Experts nodes."""

import onnx_ir as ir
import pytest

from ortgdn import reference
from ortgdn.passes import ExpertsPass
from support.fusing import assert_close, outputs
from support.op_case import BF16, F16
from support.op_products import INT4, Form
from support.op_runner import needs_stock_ops
from support.product_graphs import FLOAT, FLOAT16, Source
from support.product_passes import RENORMALISE, check, steps

pytestmark = needs_stock_ops


@pytest.mark.parametrize(
    ("routed", "shared", "matrices"),
    [
        ({}, None, 3),
        ({"bias": 0, **RENORMALISE}, {"gated_add": True}, 7),
        ({"form": Form(dtype=BF16)}, {"style": "quick", "form": Form(dtype=BF16)}, 7),
        (
            {"form": INT4, "weights_prepacked": 0, **RENORMALISE},
            {"style": "split", "form": INT4},
            6,
        ),
        ({"form": Form(4, 64, True, F16), "k": 3, **RENORMALISE}, {"form": INT4}, 7),
    ],
    ids=str,
)
def test_experts(routed, shared, matrices):
    s = Source()
    x = s.norm(s.x)
    y = s.routed(x, **routed)
    x, _ = s.skip_norm(s.x, y if shared is None else s.with_shared(y, x, **shared))
    model, reasons = check(s, s.linear(x, 10))
    assert steps(model) == [f"Experts(norm {matrices} add)", "Projection(norm 1)"]
    assert not reasons


def test_quantised_experts_that_do_not_renormalise():
    """The stock CPU `QMoE` ignores the attribute, so the reference is the judge."""
    s = Source()
    ExpertsPass()(model := ir.from_proto(s.model(s.routed(s.x, INT4))))
    (node,), feed = model.graph, s.feed()
    weights = [value and value.const_value.numpy() for value in node.inputs[1:]]
    expected = {node.outputs[0].name: reference.experts(feed["x"], *weights, k=2)}
    for library in (False, True):
        assert_close(outputs(ir.to_proto(model), feed, library=library), expected)


def test_a_shared_expert_of_another_input_stays_apart():
    s = Source()
    model, _ = check(s, s.with_shared(s.routed(s.x), s.op("Neg", s.x)))
    assert "Experts(3)" in steps(model)


@pytest.mark.parametrize(
    ("dtype", "settings", "reason"),
    [
        (FLOAT, {"bias": 0.5}, "adds a bias"),
        (FLOAT, {"swiglu_limit": 1.0}, "swiglu_limit is 1.0"),
        (FLOAT, {"activation_alpha": 1.5}, "activation_alpha is 1.5"),
        (FLOAT, {"swiglu_fusion": 2}, "swiglu_fusion is 2"),
        (FLOAT, {"use_sparse_mixer": 1}, "use_sparse_mixer is 1"),
        (FLOAT, {"router_input": True}, "logits are not"),
        (FLOAT, {"form": Form(4, 16)}, "blocks of 16"),
        (FLOAT, {"form": INT4, "weights_prepacked": 1}, "prepacked"),
        (FLOAT16, {"form": INT4}, "prepacked"),
    ],
    ids=str,
)
def test_declined_experts(dtype, settings, reason):
    s = Source(dtype)
    if "router_input" in settings:
        settings = {"router_input": s.op("Neg", s.x)}
    result = ExpertsPass()(ir.from_proto(s.model(s.routed(s.x, **settings))))
    assert not result.modified
    assert reason in result.refusals[0].reason
