"""The pass that makes Experts nodes."""

import re

import numpy as np
import onnx_ir as ir
import pytest

from ortgdn import modelfile, reference
from ortgdn.passes import ExpertsPass
from support.fusing import assert_close, outputs
from support.op_case import BF16, F16
from support.op_products import DENSE, INT4, Form
from support.op_runner import needs_stock_ops
from support.product_graphs import FLOAT, FLOAT16, HIDDEN, WIDTH, Source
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


@pytest.mark.parametrize("normalise", [None, 0, 1, 2])
@pytest.mark.parametrize("form", [DENSE, INT4, Form(4, 64, True), Form(8, 32, True)], ids=str)
def test_routing_is_what_the_stock_cpu_kernel_computes(form, normalise):
    """Its `QMoE` normalises whatever it is told, and its `MoE` only if told 1."""
    s = Source()
    y = s.routed(s.x, form, normalize_routing_weights=normalise)
    model, _ = check(s, y, tolerance=3e-2 if form.bits == 8 else 1e-4)  # rounds its input to int8
    assert steps(model) == ["Experts(3)"]


def test_for_cuda_half_precision_follows_the_attribute_and_float_the_cpu():
    for dtype, normalised in ((FLOAT16, 0), (FLOAT, 1)):
        s = Source(dtype)
        model = ir.from_proto(s.model(s.routed(s.x, INT4, weights_prepacked=0)))
        ExpertsPass(device="cuda")(model)
        node, feed = model.graph[-1], s.feed()
        weights = [value and value.const_value.numpy() for value in node.inputs[1:]]
        y = reference.experts(feed["x"], *weights, k=2, normalize_routing_weights=normalised)
        for library in (False, True):
            actual = outputs(ir.to_proto(model), feed, library=library)
            assert_close(actual, {node.outputs[0].name: y}, 4e-3)


def prepacked_and_raw(bits, **attributes):
    """One model twice, with the codes that ONNX Runtime's own tool gives in either layout."""
    torch = pytest.importorskip("torch")
    tool = pytest.importorskip("onnxruntime.quantization.cuda_quantizer").CudaQuantizer
    quantisers = (
        (tool.qmoe_prepacked_blockwise_quantize, attributes),
        (tool.matmulnbits_blockwise_quantize, {"weights_prepacked": 0}),
    )
    for quantise, layout in quantisers:
        s = Source(FLOAT16)
        y = s.routed(s.x, Form(bits), router=DENSE, **RENORMALISE, **layout)
        for index, rows, columns in ((2, 2 * WIDTH, HIDDEN), (5, HIDDEN, WIDTH)):
            floats = torch.from_numpy(s.rng.standard_normal((4, rows, columns), np.float32))
            codes = np.stack([quantise(w, bits, 32, abs_scales=False)[0].numpy() for w in floats])
            weight = y.producer().inputs[index]
            weight.const_value = ir.tensor(codes.reshape(*codes.shape[:2], -1), name=weight.name)
            weight.shape = weight.const_value.shape
        yield s, s.model(y)


@pytest.mark.parametrize("attributes", [{}, {"weights_prepacked": 1}], ids=str)
@pytest.mark.parametrize("bits", [4, 8])
def test_prepacked_experts_get_their_raw_codes_back(bits, attributes, tmp_path):
    found = []
    for index, (_, proto) in enumerate(prepacked_and_raw(bits, **attributes)):
        model = ir.from_proto(proto)
        assert not ExpertsPass(device="cuda")(model).refusals
        modelfile.save(model, tmp_path / f"{index}.onnx")
        saved = modelfile.load(tmp_path / f"{index}.onnx").graph
        assert len(saved.initializers) == 5
        found.append([value.const_value.numpy() for value in saved[0].inputs[3:] if value])
    for ours, raw in zip(*found, strict=True):
        np.testing.assert_array_equal(ours, raw, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("normalise", [0, 1])
def test_prepacked_experts_give_what_the_stock_cuda_kernel_does(bits, normalise):
    s, proto = next(prepacked_and_raw(bits))
    model, feed = ir.from_proto(proto), s.feed()
    model.graph[-1].attributes.add(ir.AttrInt64("normalize_routing_weights", normalise))
    expected = outputs(ir.to_proto(model), feed, "cuda")
    assert ExpertsPass(device="cuda")(model).modified
    for library in (False, True):
        assert_close(outputs(ir.to_proto(model), feed, "cuda", library), expected, 1e-2)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({}, "not one row for each output|sizes and types"),  # raw, but CUDA reads it as packed
        ({"form": Form(4, 64, True), "weights_prepacked": 0}, "misreads zero points"),
    ],
    ids=str,
)
def test_experts_declined_for_cuda(settings, reason):
    s = Source(FLOAT16)
    proto = s.model(s.routed(s.x, **{"form": INT4, **settings}))
    result = ExpertsPass(device="cuda")(ir.from_proto(proto))
    assert not result.modified
    assert re.search(reason, result.refusals[0].reason)


@pytest.mark.parametrize("router", [None, DENSE, Form(4, 32, True)], ids=str)
def test_a_router_with_equal_rows_is_left_to_the_stock_kernel(router):
    s = Source()
    y = s.routed(s.x, router=router)
    for weight in s.weights[:-2]:
        array = weight.const_value.numpy().copy()
        rows = array if router else array.T
        rows[2] = rows[0]
        weight.const_value = ir.tensor(array, name=weight.name)
    model, reasons = check(s, y)
    assert "MoE" in steps(model)
    assert "equal rows" in reasons[0]


def test_a_shared_expert_of_another_input_stays_apart():
    s = Source()
    model, _ = check(s, s.with_shared(s.routed(s.x), s.op("Neg", s.x)))
    assert "Experts(3 add)" in steps(model)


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
        (FLOAT16, {"form": INT4, "weights_prepacked": 0}, "only CUDA obeys"),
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
