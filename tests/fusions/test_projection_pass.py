"""The pass that makes Projection nodes."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortgdn
from ortgdn import modelfile
from ortgdn.graph.builder import END
from ortgdn.passes import pipeline
from support.checkpoints import random_checkpoint
from support.fusing import assert_close, outputs
from support.op_case import BF16, F16
from support.op_products import DENSE, INT4, INT8, Form
from support.op_runner import needs_stock_ops
from support.product_graphs import FLOAT, FLOAT16, HIDDEN, WIDTH, Source
from support.product_passes import BLOCK, check, run_passes, steps

pytestmark = needs_stock_ops


@pytest.mark.parametrize("dtype", [FLOAT, FLOAT16])
@pytest.mark.parametrize(
    ("style", "opset"),
    [("simplified", 21), ("standard", 23), ("reciprocal", 20), ("one_over", 17), ("divide", 14)],
)
def test_norms(dtype, style, opset):
    s = Source(dtype, opset)
    y = s.op("Add", s.x, s.feed_forward(s.norm(s.x, style)))
    model, reasons = check(s, y, tolerance=1e-4 if dtype == FLOAT else 4e-3)
    assert [step for step in steps(model) if step != "Cast"] == BLOCK
    assert not reasons
    onnx.checker.check_model(ir.to_proto(model))


@pytest.mark.parametrize("style", ["sigmoid", "quick", "split"])
@pytest.mark.parametrize(
    "form", [None, DENSE, Form(dtype=BF16), INT8, Form(4, 64, True), Form(4, dtype=F16)], ids=str
)
def test_weights_and_activations(style, form):
    s = Source()
    model, _ = check(s, s.op("Add", s.feed_forward(s.norm(s.x), style, form=form), s.x))
    assert steps(model) == [f"Projection(norm {1 if style == 'split' else 2} swiglu)", BLOCK[1]]
    if form and form.dtype:
        assert form.dtype in {
            v.const_value.dtype.numpy() for v in model.graph.initializers.values()
        }


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("attributes", [{}, {"limit": 0.5}, {"activation_alpha": 1.7}], ids=str)
def test_the_swiglu_op_that_only_cuda_has(packed, attributes):
    s = Source()
    products = [s.linear(s.x, 2 * WIDTH) for _ in range(1 if packed else 2)]
    proto = s.model(s.contrib("SwiGLU", *products, **attributes))
    run_passes(model := ir.from_proto(proto))
    count = len(products)
    fused, apart = [f"Projection({count} swiglu)"], [f"Projection({count})", "SwiGLU"]
    assert steps(model) == (apart if attributes else fused)


def test_a_chain_of_skip_norms():
    s = Source()
    x, residual = s.norm(s.x), s.x
    for _ in range(2):
        x, residual = s.skip_norm(residual, s.feed_forward(x))
    model, _ = check(s, s.linear(x, 10), residual)
    assert steps(model) == [*BLOCK, *BLOCK, "Projection(norm 1)"]


def test_products_of_one_input_share_nodes_by_kind():
    s = Source()
    x = s.norm(s.x)
    forms = [INT4, None, INT8, INT4, None, None, INT8]
    model, _ = check(s, *(s.linear(x, 8 + i, form=form) for i, form in enumerate(forms)))
    assert sorted(steps(model)) == ["Projection(norm 3)", "Projection(norm 4)"]


@pytest.mark.parametrize(("levels", "kept"), [((4, 4), 4), ((4, 0), 0), ((1, 1), 1), ((7, 7), 0)])
def test_activations_are_rounded_only_where_the_source_allows(levels, kept):
    s = Source()
    gate, up, *others = (s.linear(s.x, 32, form=INT4, accuracy_level=n) for n in levels * 2)
    model, _ = check(s, s.op("Mul", s.silu(gate), up), *others, tolerance=3e-2)
    found = [
        value.producer().attributes.get_int("accuracy_level", 0) for value in model.graph.outputs
    ]
    assert found == [kept, *(level if level <= 4 else 0 for level in levels)]


def test_gemm_and_transposed_weights_are_read_in_place():
    s = Source(tokens=["N"])
    first = s.op("Gemm", s.x, s.random(8, HIDDEN), transB=1)
    second = s.op("MatMul", s.x, s.op("Transpose", s.random(9, HIDDEN)))
    model, reasons = check(s, first, second)
    assert (steps(model), reasons) == (["Projection(2)"], [])
    assert list(model.graph.initializers) == [weight.name for weight in s.weights]


def test_products_inside_a_branch():
    s, inner = Source(), Source()
    inner.prefix = "inner"
    y = inner.op("Add", s.x, inner.feed_forward(s.norm(s.x)))
    y.dtype = FLOAT
    then = ir.Graph([], [y], nodes=inner.nodes, initializers=inner.weights, name="then")
    same = ir.node("Identity", [s.x], outputs=[ir.val("same", FLOAT)])
    otherwise = ir.Graph([], same.outputs, nodes=[same], name="else")
    condition = s.constant(True, ir.DataType.BOOL)
    model, _ = check(s, s.op("If", condition, then_branch=then, else_branch=otherwise))
    assert sum(node.domain == "ai.ortgdn" for node in model.graph.all_nodes()) == 2


def read_twice(s):
    """The steps of a block, any of which a model may also give out."""
    x = s.norm(s.x)
    gate, up = s.linear(x, WIDTH), s.linear(x, WIDTH)
    sigmoid = s.op("Sigmoid", gate)
    silu = s.op("Mul", gate, sigmoid)
    down = s.linear(s.op("Mul", silu, up), HIDDEN, WIDTH)
    values = {"norm": x, "gate": gate, "up": up, "sigmoid": sigmoid, "silu": silu, "down": down}
    return s.op("Add", s.x, down), values


@pytest.mark.parametrize("name", ["norm", "gate", "up", "sigmoid", "silu", "down"])
@pytest.mark.parametrize("as_output", [False, True])
def test_a_step_that_something_else_reads_is_kept_and_no_product_runs_twice(name, as_output):
    s = Source()
    y, values = read_twice(s)
    model, _ = check(s, y, values[name] if as_output else s.op("Neg", values[name]))
    assert sum(sum(map(bool, n.inputs[3::3])) for n in model.graph if n.overload) == 3
    assert "MatMul" not in steps(model)


def two_inputs(s):
    return s.op("Mul", s.silu(s.linear(s.x, 8)), s.linear(s.op("Neg", s.x), 8))


def wrong_sigmoid(s):
    gate, up = s.linear(s.x, 8), s.linear(s.x, 8)
    return s.op("Mul", s.op("Mul", gate, s.op("Sigmoid", up)), gate)


def swapped_halves(s):
    up, gate = s.split(s.linear(s.x, 16), [8, 8])
    return s.op("Mul", s.silu(gate), up)


def gelu(s):
    return s.op("Mul", s.contrib("QuickGelu", s.linear(s.x, 8)), s.linear(s.x, 8))


def declared_broadcast(s):
    pooled = s.op("ReduceMean", s.x, s.constant([1]))
    product = s.linear(pooled, HIDDEN)
    product.dtype, product.shape = FLOAT, ir.Shape(["B", 1, HIDDEN])
    return s.op("Add", s.x, product)


LOOKALIKES = {
    "two_inputs": two_inputs,
    "wrong_sigmoid": wrong_sigmoid,
    "swapped_halves": swapped_halves,
    "gelu": gelu,
    "broadcast_up": lambda s: s.op("Mul", s.silu(s.linear(s.x, 8)), s.linear(s.x, 1)),
    "bias": lambda s: s.op("Add", s.linear(s.x, HIDDEN), s.gain()),
    "declared_broadcast": declared_broadcast,
    "narrow_branch": lambda s: s.op("Add", s.x, s.linear(s.x, 1)),
    "doubled": lambda s: s.op("Add", *[s.linear(s.x, HIDDEN)] * 2),
    "norm_over_tokens": lambda s: s.linear(s.norm(s.x, "divide", axis=1), 8),
    "fourth_power": lambda s: s.linear(s.norm(s.x, "divide", power=4), 8),
    "skip_norm_with_bias": lambda s: s.linear(s.skip_norm(s.x, s.x, s.gain())[0], 8),
    "rounded_norm": lambda s: s.linear(
        s.cast(s.cast(s.norm(s.x), FLOAT, FLOAT16), FLOAT16, FLOAT), 8
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_stay_outside_the_node(name):
    s = Source()
    model, _ = check(s, LOOKALIKES[name](s))
    ours = {step for step in steps(model) if step.startswith("Projection")}
    assert ours in ({"Projection(1)"}, {"Projection(2)"})


def with_bias(s):
    inputs = [*s.stored(INT4, HIDDEN, HIDDEN), None, s.gain()]
    return s.contrib("MatMulNBits", s.x, *inputs, K=HIDDEN, N=HIDDEN, block_size=32)


def float_zero_points(s):
    inputs = [*s.stored(INT4, 8, HIDDEN)[:2], s.random(8, 2)]
    return s.contrib("MatMulNBits", s.x, *inputs, K=HIDDEN, N=8, block_size=32)


def shared_weights(s):
    weight = s.random(HIDDEN, HIDDEN)
    return s.op("Add", s.op("MatMul", s.x, weight), s.op("Gather", weight, s.constant(0)))


def narrowed(s):
    return s.op("MatMul", s.x, s.cast(s.cast(s.random(HIDDEN, 8), FLOAT, FLOAT16), FLOAT16, FLOAT))


DECLINED = {
    "adds a bias": with_bias,
    "not packed integers": float_zero_points,
    "blocks of 16": lambda s: s.linear(s.x, 8, form=Form(4, 16)),
    "scales the product": lambda s: s.linear(s.x, 8, form=DENSE, alpha=0.5),
    "stored twice": shared_weights,
    "cast from FLOAT to FLOAT16": narrowed,
}


@pytest.mark.parametrize("reason", DECLINED)
def test_declined_products(reason):
    s = Source()
    model = ir.from_proto(proto := s.model(DECLINED[reason](s)))
    modified, (given,) = run_passes(model)
    assert reason in given
    assert not modified
    assert ir.to_proto(model) == proto


def test_float_products_stay_on_cudas_stock_kernels():
    s = Source()
    modified, reasons = run_passes(ir.from_proto(s.model(s.routed(s.x))), device="cuda")
    assert not modified
    assert all("faster on the stock kernels" in reason for reason in reasons)


@pytest.mark.parametrize("tie", ["transposed", "copied", "untied"])
def test_a_tied_head_shares_the_embeddings_table(tie, tmp_path):
    s = Source()
    head = s.random(HIDDEN, 600)
    table = head.const_value.numpy().T.copy()
    table[-1, -1] += tie == "untied"
    table = s.op("Transpose", head) if tie == "transposed" else s.array(table)
    x = s.op("Add", s.x, s.op("Gather", table, s.constant([599])))
    proto = s.model(s.op("MatMul", x, head))
    feed = s.feed()
    expected = outputs(proto, feed)
    onnx.save(proto, tmp_path / "in.onnx", save_as_external_data=True)

    run_passes(model := modelfile.load(tmp_path / "in.onnx"))
    tensors = [value.const_value for value in model.graph.initializers.values()]
    assert len(tensors) == (2 if tie == "untied" else 1)
    assert all(isinstance(tensor, ir.LazyTensor | ir.ExternalTensor) for tensor in tensors)
    modelfile.save(model, tmp_path / "out.onnx")
    assert_close(outputs(onnx.load(tmp_path / "out.onnx"), feed, library=True), expected)


BROADCAST_TERMS = {
    "vector": lambda s: s.gain(),
    "row": lambda s: s.random(1, 1, HIDDEN),
    "computed_vector": lambda s: s.op("Mul", s.gain(), s.constant(0.5, FLOAT)),
    "product_of_a_vector": lambda s: s.linear(s.gain(), HIDDEN),
    "mean_of_tokens": lambda s: s.op("ReduceMean", s.x, s.constant([1])),
    "last_token": lambda s: s.slice(s.x, -1, END, axis=1),
    "first_row": lambda s: s.op("Gather", s.x, s.constant(0)),
    "one_channel": lambda s: s.slice(s.x, 0, 1),
}


@pytest.mark.parametrize("declared", [False, True])
@pytest.mark.parametrize("name", BROADCAST_TERMS)
def test_a_term_that_broadcasts_is_no_residual(name, declared):
    """Although the product's input derives from it, as from a residual. Nor can it take one."""
    s = Source()
    term = BROADCAST_TERMS[name](s)
    y = s.op("Add", term, s.linear(s.op("Add", s.x, term), HIDDEN))
    pooled = s.linear(s.op("Mul", term, s.gain()), HIDDEN)
    if declared:
        s.model = lambda *outputs, model=s.model: onnx.shape_inference.infer_shapes(model(*outputs))
    model, _ = check(s, y, s.op("Add", s.x, pooled))
    assert steps(model).count("Projection(1 add)") == (name == "one_channel")


@pytest.mark.parametrize("tokens", [("B", "S"), (None, None), (2, 3)], ids=str)
def test_a_residual_is_found_through_heads_and_unknown_ops(tokens):
    s = Source(tokens=tokens)
    heads = s.op("Tanh", s.reshape(s.linear(s.x, WIDTH), [0, 0, 4, -1]))
    x = s.op("Sin", s.op("Add", s.x, s.linear(s.reshape(heads, [0, 0, -1]), HIDDEN, WIDTH)))
    x.dtype = FLOAT
    model, _ = check(s, s.op("Add", x, s.feed_forward(s.norm(x))))
    assert steps(model).count("Projection(1 add)") == 2


@pytest.mark.parametrize("sum_first", [False, True])
def test_a_product_may_read_a_skip_norms_sum(sum_first):
    s = Source()
    values = s.skip_norm(s.x, s.linear(s.x, HIDDEN))
    model, _ = check(s, *(s.linear(x, 8) for x in values[:: -1 if sum_first else 1]))
    assert sorted(steps(model)) == ["Projection(1 add)", "Projection(1)", "Projection(norm 1)"]


def test_an_op_that_is_expanded_by_its_inputs_shape_still_loads():
    s = Source(opset=27)
    channels = s.op("Transpose", s.linear(s.x, 8), perm=[0, 2, 1])
    conv = s.node("CausalConvWithState", channels, s.random(8, 1, 4), outputs=2)
    check(s, *conv.outputs)


def test_a_malformed_neighbour_gives_a_message():
    s = Source()
    with pytest.raises(ortgdn.OrtgdnError, match=r"not valid \(Mul has no input 1"):
        run_passes(ir.from_proto(s.model(s.op("Mul", s.linear(s.x, 8)))))


LAYER = ["Projection(norm 1)", "GatedDeltaMixer", "Projection(1 add)", *BLOCK]


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_an_exported_delta_layer_is_five_nodes(tmp_path, quantize):
    ortgdn.export(
        random_checkpoint(tmp_path / "in"), tmp_path / "out", device="cpu", quantize=quantize
    )
    found = steps(modelfile.load(tmp_path / "out"))
    start = found.index("GatedDeltaMixer") - 1
    layer = [f"Projection(norm {2 if quantize else 1})", *LAYER[1:]]
    assert found[start : start + 15] == layer * 3
    assert not {"FusedMatMul", "MatMul", "MatMulNBits"} & set(found)


@pytest.mark.parametrize(
    "name", ["genai018_cpu_int4", "genai0132_cpu_fp32", "mobius_default", "dynamo_q35_decode"]
)
def test_other_exporters_models_keep_no_stock_product_with_weights(test_data, name):
    result = pipeline()(model := modelfile.load(test_data / "exports" / name))
    assert not result.refusals
    found = Counter(steps(model))
    assert found[BLOCK[0]] == 4
    assert found[BLOCK[1]] == 8
    assert not found["SkipSimplifiedLayerNormalization"]


def test_released_folders_fuse_on_their_own_weights(test_data):
    model = modelfile.load(test_data / "released/41de000/int8_drafting")
    before = dict(model.graph.initializers)
    assert run_passes(model) == (True, [])
    assert dict(model.graph.initializers) == before
    assert np.isin(LAYER[2:], steps(model)).all()
