"""The n-gram pass, on exports and on blocks of stock ops as other tools write them."""

import numpy as np
import onnx.parser
import onnx_ir as ir
import pytest
from onnx import numpy_helper

import ortgdn
from ortgdn import modelfile, passes, runtime
from ortgdn.passes import NGramPass
from support.ngrams import ngram_checkpoint
from support.op_case import assert_close
from support.op_ngrams import EOS, MULTIPLIERS
from support.op_runner import needs_stock_ops

pytestmark = needs_stock_ops
BLOCK = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
block (int64[B, S] ids, int64[B, 2] past_ids, float[B, S, 4, 8] x, float[B, 32, 9] past_conv)
    => (float[B, S, 4, 8] y, int64[B, 2] present_ids, float[B, 32, 9] present_conv) {
    rows, present_ids = com.microsoft.NGramHashMapping
        <max_ngram_size = 3, n_head_per_ngram = 1, pad_id = 0, reset_on_eos = 1>
        (ids, multipliers, sizes, past_ids, offsets, eos)
    found = Gather(table, rows)  joined = Reshape(found, flat)
    keys = MatMul(joined, key_proj)  key = Reshape(keys, apart)  value = MatMul(joined, value_proj)
    gated, normed = com.microsoft.EngramGate(key, x, value, key_gain, query_gain, conv_gain)
    wide = Reshape(normed, flat)  turned = Transpose<perm = [0, 2, 1]>(wide)
    conv, present_conv = com.microsoft.CausalConvWithState<activation = "silu", dilation = 3>
        (turned, taps, , past_conv)
    back = Transpose<perm = [0, 2, 1]>(conv)  local = Reshape(back, apart)
    change = Add(gated, local)  y = Add(x, change) }"""
QUANTISED = "com.microsoft.GatherBlockQuantized<block_size = 16, bits = {}>(codes{}, rows, scales)"
VARIANTS = {
    "channels first": [],
    "another order of sums": [
        ("Add(gated, local)", "Add(gated, x)"),
        ("x, change", "local, change"),
    ],
    "channels last": [
        ("32, 9", "9, 32"),
        ("Transpose<perm = [0, 2, 1]>", "Identity"),
        ("dilation = 3", "dilation = 3, channels_last = 1"),
    ],
    "int4": [("Gather(table, rows)", QUANTISED.format(4, 4))],
    "int8": [("Gather(table, rows)", QUANTISED.format(8, 8))],
}
LOOKALIKES = {
    "do not end at a fixed EOS": ("reset_on_eos = 1", "reset_on_eos = 0"),
    "not a plain one": ('"silu"', '"none"'),
    "are not added to the streams": ("Add(gated, local)", "Add(normed, local)"),
    "not added to the streams": ("Add(x, change)", "Add(key, change)"),
    "takes its normalised value": ("Reshape(normed, flat)", "Reshape(gated, flat)"),
}


def block(*edits):
    rng, text = np.random.default_rng(0), BLOCK
    for old, new in edits:
        text = text.replace(old, new)
    shapes = {"table": (60, 32), "scales": (60, 2), "key_proj": (64, 32), "value_proj": (64, 8)}
    shapes |= {f"{part}_gain": (4, 8) for part in ("key", "query", "conv")} | {"taps": (32, 1, 4)}
    weights = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    weights |= {f"codes{n}": rng.integers(256, size=(60, 4 * n), dtype=np.uint8) for n in (4, 8)}
    weights |= {"multipliers": MULTIPLIERS[:3], "sizes": [29, 31], "offsets": [0, 29], "eos": EOS}
    weights |= {"flat": [0, 0, -1], "apart": [0, 0, 4, 8]}
    proto = onnx.parser.parse_model(text)
    proto.graph.initializer.extend(
        numpy_helper.from_array(np.array(x), name) for name, x in weights.items()
    )
    return ir.from_proto(proto)


def run(model, library):
    rng, feeds = np.random.default_rng(0), {}
    for value in model.graph.inputs:
        shape = [
            dim if isinstance(dim, int) else {"B": 2, "S": 12}[dim.value] for dim in value.shape
        ]
        is_id = "ids" in value.name
        feeds[value.name] = rng.integers(6, size=shape) if is_id else rng.random(shape, np.float32)
    serialized = ir.to_proto(model).SerializeToString()
    return runtime.create_session(serialized, library=library).run(None, feeds)


def statuses(result):
    return [finding.status for finding in result.findings if "NGram" in finding.rewrite]


@pytest.mark.parametrize("variant", VARIANTS)
def test_other_tools_blocks_keep_their_results(variant):
    model = block(*VARIANTS[variant])
    expected = run(model, library=False)
    assert statuses(NGramPass()(model)) == ["fused"] * 2
    assert not {"NGramHashMapping", "EngramGate", "Gather"} & {node.op_type for node in model.graph}
    assert statuses(NGramPass()(model)) == ["already fused"] * 2
    for library in (False, True):
        for pair in zip(run(model, library), expected, strict=True):
            assert_close(*pair, 1e-5, variant)


@pytest.mark.parametrize("reason", LOOKALIKES)
def test_lookalikes_are_declined(reason):
    (refusal,) = NGramPass()(block(LOOKALIKES[reason])).refusals
    assert reason in refusal.reason


@pytest.mark.parametrize("quantize", [None, "int4"])
def test_an_export_goes_to_stock_ops_and_back_and_its_conv_is_no_delta_layer(tmp_path, quantize):
    source = ngram_checkpoint(tmp_path / "source")
    options = {"device": "cpu", "quantize": quantize, "check": False}
    model = modelfile.load(ortgdn.export(source, tmp_path / "model", **options).folder)
    passes.pipeline(ops="contrib")(model)
    assert not {"NGramEmbedding", "NGramMixer"} & {node.op_type for node in model.graph}
    result = passes.pipeline()(model)
    assert statuses(result) == ["fused"] * 2
    layers = [each.status for each in result.findings if each.rewrite == "GatedDeltaMixer"]
    assert layers == ["fused"] * 2
