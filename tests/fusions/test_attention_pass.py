"""The attention pass keeps what a layer computes, with the library and without, or declines."""

import numpy as np
import onnx_ir as ir
import pytest

import ortgdn
from ortgdn import modelfile, passes
from support.attention_graphs import FLOAT, HEADS, HIDDEN, INT32, KV_HEADS, PAIRS, Layer
from support.checkpoints import random_checkpoint
from support.op_case import assert_close
from support.op_runner import CPU, Runner, needs_stock_ops

pytestmark = needs_stock_ops
FLOAT16 = ir.DataType.FLOAT16
STOCK = Runner("cpu", library=False)


def run(layer, model, runner):
    return layer.steps(runner.new_session(ir.to_proto(model).SerializeToString()))


def fused_node(model):
    [node] = [node for node in model.graph if node.op_type == "GatedAttention"]
    return node


def fuse_and_compare(layer, tolerance=1e-5):
    """The fused model's op types, once it, its fallback and its undoing agree with the source."""
    model = layer.model()
    expected = run(layer, model, STOCK)
    assert [x.status for x in passes.AttentionPass()(model).findings] == ["fused"]
    assert not passes.AttentionPass()(model).modified
    op_types = {node.op_type for node in model.graph} - {"Constant"}
    attributes = {name: x.value for name, x in fused_node(model).attributes.items()}
    results = [run(layer, model, CPU), run(layer, model, STOCK)]
    passes.StockProductsPass()(model)
    assert not model.functions
    results.append(run(layer, model, STOCK))
    for actual in results:
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs.astype(np.float64), tolerance, "an output")
    if len(op_types - {"Cast"}) == 2:
        passes.AttentionPass()(model)
        assert {name: x.value for name, x in fused_node(model).attributes.items()} == attributes
    return op_types


@pytest.mark.parametrize(
    ("rotary", "layout"),
    [("mrope", 0), ("mrope", 1), ("lookup", 0), ("lookup", 1), ("plain", 0), ("inside", 0)],
)
def test_each_form_becomes_one_node(rotary, layout):
    layer = Layer(rotary, layout=layout, attention={"scale": 0.3})
    assert fuse_and_compare(layer) == {"MatMul", "GatedAttention"}


@pytest.mark.parametrize("rotary", ["mrope", "inside", None])
def test_half_precision(rotary):
    layer = Layer(rotary, dtype=FLOAT16, size=128)
    assert fuse_and_compare(layer, 4e-3) == {"MatMul", "Cast", "GatedAttention"}


@pytest.mark.parametrize("rotary", ["mrope", "inside"])
def test_real_tokens_get_the_stock_kernel_s_results_on_each_device(device, rotary):
    layer = Layer(rotary, dtype=FLOAT16, size=256)
    expected = run(layer, model := layer.model(), Runner(device, library=False))
    passes.AttentionPass()(model)
    actual = run(layer, model, Runner(device))
    for ours, theirs in zip(actual[3::3], expected[3::3], strict=True):
        assert_close(ours, theirs, 4e-3, "a decode step")
    assert_close(actual[0][:, :3], expected[0][:, :3], 4e-3, "the prompt's real tokens")


def test_defaults_may_be_written_out():
    defaults = {"causal": 1, "local_window_size": -1, "softcap": 0.0, "k_quant_type": "NONE"}
    layer = Layer(attention=defaults, turn={"scale": 1.0, "interleaved": 0})
    assert fuse_and_compare(layer) == {"MatMul", "GatedAttention"}


def doubled(build, x):
    return build.op("Mul", x, build.constant(2, build.dtype))


def rounded(to):
    return lambda build, x: build.cast(build.cast(doubled(build, x), FLOAT, to), to, FLOAT)


def truncated(build, x):
    return build.cast(build.cast(x, FLOAT, INT32), INT32, FLOAT)


def reversed_along(axis):
    def edit(build, x):
        return build.op("Slice", x, *(build.constant([i]) for i in (-1, -(2**62), axis, -1)))

    return edit


def halves_swapped(axis, halves):
    return lambda build, x: build.op("Concat", *build.split(x, halves, axis)[::-1], axis=axis)


def pooled(build, x):
    """One gate for a whole row, which the product broadcasts."""
    weights = build.stored(build.random.normal(size=(HIDDEN, HEADS * build.size)))
    mean = build.op("ReduceMean", build.inputs["x"], build.constant([1]))
    return build.op("MatMul", mean, weights)


def padded_first(build, x):
    """Twice the channels, whose first half is read as so many more tokens and then dropped."""
    wide = build.reshape(build.op("Concat", doubled(build, x), x, axis=1), [0, 2, -1])
    return build.reshape(build.slice(wide, 1, 2, axis=1), [0, -1, KV_HEADS * build.size])


KEPT = {
    "a cast that truncates": ({"value": truncated}, "Cast"),
    "a cast to fewer bits": ({"normalised key": rounded(ir.DataType.BFLOAT16)}, "Cast"),
    "a truncated output": ({"output": truncated}, "Cast"),
    "a truncated factor": ({"factor": rounded(INT32)}, "Cast"),
    "a scale after the norm": ({"normalised query": doubled}, "SimplifiedLayerNormalization"),
    "a scale before the norm": ({"key": doubled}, "Mul"),
    "a scaled gate": ({"gate": doubled}, "Mul"),
    "two sigmoids": ({"gate": lambda build, x: build.op("Sigmoid", x)}, "Sigmoid"),
    "a gate for a whole row": ({"gate": pooled}, "Sigmoid"),
    "channels in reverse": ({"value": reversed_along(2)}, "Slice"),
    "heads swapped": ({"key": halves_swapped(2, [32, 32])}, "Concat"),
    "a slice of tokens": ({"value": padded_first}, "Slice"),
    "a scaled past": ({"past_value": doubled}, "Mul"),
    "a scaled present": ({"present": doubled}, "Mul"),
    "positions in reverse": (dict.fromkeys(["query ids", "key ids"], "shared"), "Slice"),
}


@pytest.mark.parametrize("name", KEPT)
def test_what_the_op_cannot_do_stays_around_it(name):
    (edits, kept), made = KEPT[name], []

    def shared(build, ids):
        made.append(made[0] if made else reversed_along(0)(build, ids))
        return made[0]

    edits = {place: shared if edit == "shared" else edit for place, edit in edits.items()}
    tolerance = 1e-3 if name == "a cast to fewer bits" else 1e-5
    assert kept in fuse_and_compare(Layer(edits=edits), tolerance)


def test_a_reshape_that_regroups_tokens_stays():
    def one_row(build, x):
        return build.reshape(x, [1, -1, KV_HEADS * build.size])

    model = passes.AttentionPass()(Layer(edits={"value": one_row}).model()).model
    assert fused_node(model).inputs[2].producer().op_type == "Reshape"


def sink(build, _):
    return [None, None, build.stored(np.ones(HEADS))]


def skipping(build, _):
    return [*[None] * 7, build.inputs["last"]]


def by_token(build, angles):
    """A choice that depends on the token, and not on the frequency."""
    late = build.op("Greater", angles, build.constant(0, FLOAT))
    return build.op("Where", late, angles, doubled(build, angles))


DECLINED = [
    ("local_window_size=4", {"attention": {"local_window_size": 4}}),
    ("softcap=30", {"attention": {"softcap": 30.0}}),
    ("causal=0", {"attention": {"causal": 0}}),
    ("smooth_softmax=1", {"attention": {"smooth_softmax": 1}}),
    ("scale=-1", {"attention": {"scale": -1.0}}),
    ("rotary_interleaved=1", {"rotary": "inside", "attention": {"rotary_interleaved": 1}}),
    ("interleaved=1", {"turn": {"interleaved": 1}}),
    ("rotary_embedding_dim=8", {"turn": {"rotary_embedding_dim": PAIRS}}),
    ("num_heads=1", {"turn": {"num_heads": 1}}),
    ("also has", {"edits": {"more inputs": sink}}),
    ("skips tokens by last", {"edits": {"more inputs": skipping}}),
    ("differ in epsilon", {"edits": {"key eps": lambda build, _: 0.5}}),
    ("rotate its queries and keys alike", {"edits": {"key ids": reversed_along(2)}}),
    ("rotate its queries and keys alike", {"edits": {"rotated query": doubled}}),
    ("turns each token's heads", {"edits": {"normalised key": reversed_along(1)}}),
    ("neither of M-RoPE's", {"rotary": "lookup", "edits": {"axes": lambda build, x: x[::-1]}}),
    ("one stored table", {"rotary": "lookup", "edits": {"angles": by_token}}),
    ("one for each token", {"rotary": "lookup", "edits": {"count": reversed_along(0)}}),
    ("faster on the stock op", {"dtype": FLOAT16}),
    ("more than 256", {"size": 272}),
    ("malformed", {"attention": {"do_rotary": 1}}),
]


@pytest.mark.parametrize(("reason", "options"), DECLINED, ids=[reason for reason, _ in DECLINED])
def test_declines_with_the_cause(reason, options):
    model = Layer(**options).model()
    before = ir.to_proto(model)
    [refusal] = passes.AttentionPass()(model).refusals
    assert reason in refusal.reason
    assert ir.to_proto(model) == before


def test_the_engine_may_have_heads_of_any_size():
    result = passes.AttentionPass(for_packing=True)(Layer(dtype=FLOAT16).model())
    assert fused_node(result.model).attributes["head_size"].value == 32


@pytest.mark.parametrize(
    ("device", "dtype", "ops"),
    [("cpu", "fp32", "mixer"), ("cuda", "fp32", "mixer"), ("cuda", "bf16", "contrib")],
)
def test_exports_fuse_whole_and_carry_their_sections(tmp_path, device, dtype, ops):
    rope = {"rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [7, 5, 4]}
    source = random_checkpoint(tmp_path / "checkpoint", head_dim=128, rope_parameters=rope)
    choices = {"device": device, "dtype": dtype, "ops": ops, "check": False}
    model = modelfile.load(ortgdn.export(source, tmp_path / "onnx", **choices).folder)
    assert "position_ids" not in {value.name for value in model.graph.inputs}
    for expected in ("already fused" if ops == "mixer" else "fused", "fused"):
        assert [x.status for x in passes.AttentionPass()(model).findings] == [expected]
        node = fused_node(model)
        sections = [node.attributes[f"mrope_{x}"].value for x in ("layout", "height", "width")]
        assert (sections, all(node.inputs[:10])) == (["interleaved", 5, 4], True)
        passes.StockProductsPass()(model)


@pytest.mark.parametrize("change", [{}, {"is_causal": 1, "kv_cache_layout": "SEPARATE"}])
def test_paged_attention_is_fused_only_for_the_engine(test_data, change):
    model = modelfile.load(test_data / "exports/genai018_cuda_paged")
    [node] = [node for node in model.graph if node.op_type == "PagedAttention"]
    node.attributes.update({x.name: x for x in ir.convenience.convert_attributes(change)})
    assert "the engine converts" in passes.AttentionPass()(model).refusals[0].reason
    bidirectional = model.clone()
    assert not passes.AttentionPass(for_packing=True)(model).refusals
    for node in bidirectional.graph:
        if node.op_type == "PagedAttention":
            node.attributes.add(ir.AttrInt64("is_causal", 0))
    [refusal] = passes.AttentionPass(for_packing=True)(bidirectional).refusals
    assert "is_causal=0" in refusal.reason
