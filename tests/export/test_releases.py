"""Quantised releases keep their integers, or are dequantised, as their own packages read them."""

import numpy as np
import pytest
from safetensors.numpy import load_file

import ortgdn
from ortgdn import modelfile
from ortgdn.export import graph
from ortgdn.export.checkpoint import Checkpoint
from support import releases
from support.checkpoints import (
    edit_json,
    edit_weights,
    random_checkpoint,
    random_ids,
    transformers_model,
)
from support.decoders import BareDecoder
from support.releases import write_release

SIZES = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
DOWN = "layers.0.mlp.down_proj"


def compressed(*arguments, **changes):
    return lambda: releases.compressed_tensors(*arguments, **changes)


# How to write each, and the bits, block size and zero points that its down projection gets.
INTEGERS = {
    "gptq int4": (releases.gptq, (4, 32, False)),
    "gptq with zero points": (lambda: releases.gptq(4, 64, sym=False), (4, 64, True)),
    "gptq int8 by channel": (lambda: releases.gptq(8, -1, sym=False), (8, 64, True)),
    "gptq act-order": (lambda: releases.gptq(desc_act=True), (4, 32, False)),
    "gptq with a short last group": (lambda: releases.gptq(4, 128), (4, 64, False)),
    "awq": (releases.awq, (4, 32, True)),
    "W4A16": (compressed("W4A16", "pack-quantized", group_size=32), (4, 32, False)),
    "W4A16_ASYM": (compressed("W4A16_ASYM", "pack-quantized", group_size=64), (4, 64, True)),
    "W8A16": (compressed("W8A16", "pack-quantized", group_size=64), (8, 64, False)),
    "W8A8": (compressed("W8A8", "int-quantized"), (8, 64, False)),
    "W8A8 asymmetric": (compressed("W8A8", "int-quantized", symmetric=False), (8, 64, True)),
}
# compressed-tensors gives FP4 weights back as bfloat16.
FLOATS = {
    "FP8 32x32": (compressed("FP8_BLOCK", "float-quantized", block_structure=[32, 32]), 1e-6),
    "MXFP8": (compressed("MXFP8A16", "mxfp8-quantized"), 1e-6),
    "MXFP4": (compressed("MXFP4A16", "mxfp4-pack-quantized"), 1e-6),
    "NVFP4": (compressed("NVFP4A16", "nvfp4-pack-quantized"), 2**-7),
    "ModelOpt NVFP4": (releases.modelopt_nvfp4, 1e-6),
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("dense"), intermediate_size=192, **SIZES)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    folder = tmp_path_factory.mktemp("moe")
    model = transformers_model("next", moe_intermediate_size=64, **SIZES)
    model.bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def float_activations(monkeypatch):
    """So that the logits show the weights, and not the rounding of activations to int8."""
    monkeypatch.setattr(graph, "_INT8_ARITHMETIC", 0)


def export(source, **choices):
    folder = source.with_name(f"{source.name}-onnx")
    return ortgdn.export(source, folder, **{"device": "cpu", "logits": "all"} | choices)


def assert_same_logits(release, plain, tolerance=1e-4, **choices):
    reports = export(release, **choices), export(plain, check=False)
    actual, expected = (BareDecoder(r.folder).in_pieces(random_ids(2, 12), [11]) for r in reports)
    np.testing.assert_allclose(actual, expected, atol=tolerance * abs(expected).max())
    return reports[0]


def dequantised(folder, name, columns):
    """What the ops make of a matrix's tensors; and its bits, block, and if it has zero points."""
    tensors = modelfile.load(folder).graph.initializers
    codes, scales, zeros, order = (
        value.const_value.numpy() if (value := tensors.get(f"{name}.{part}")) else None
        for part in ("codes", "scales", "zero_points", "order")
    )
    scales = scales.reshape(-1, scales.shape[-1]).astype(np.float32)
    bits, block = codes.size * 8 // (len(scales) * columns), columns // scales.shape[1]

    def unpacked(data):
        data = data.reshape(len(scales), -1)
        fields = data if bits == 8 else np.stack([data & 15, data >> 4], 2).reshape(len(data), -1)
        return fields.astype(np.float32)

    offsets = 2 ** (bits - 1) if zeros is None else unpacked(zeros)[:, : scales.shape[1], None]
    weights = (unpacked(codes).reshape(len(scales), -1, block) - offsets) * scales[..., None]
    places = slice(None) if order is None else np.argsort(order)
    return weights.reshape(-1, columns)[:, places], (bits, block, zeros is not None)


@pytest.mark.parametrize("form", INTEGERS)
def test_integers_are_kept_bit_for_bit(form, dense, tmp_path):
    make, scheme = INTEGERS[form]
    release, plain = write_release(dense, tmp_path, *make())
    report = assert_same_logits(release, plain)
    assert report.notes == [f"kept the release's int{scheme[0]} weights as they are"]
    weights, found = dequantised(report.folder, DOWN, 192)
    np.testing.assert_array_equal(
        weights, load_file(plain / "model.safetensors")[f"model.{DOWN}.weight"]
    )
    assert found == scheme


@pytest.mark.parametrize("form", ["gptq int4", "awq", "W8A8"])
def test_experts_are_kept_bit_for_bit(form, moe, tmp_path):
    make, scheme = INTEGERS[form]
    release, plain = write_release(moe, tmp_path, *make())
    report = assert_same_logits(release, plain)
    tensors = load_file(plain / "model.safetensors")
    expected = [tensors[f"model.layers.1.mlp.experts.{i}.down_proj.weight"] for i in range(4)]
    weights, found = dequantised(report.folder, "layers.1.mlp.experts.down_proj", 64)
    np.testing.assert_array_equal(weights, np.concatenate(expected))
    assert found == scheme


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
def test_quantised_experts_with_raw_routing_weights(ops, moe, tmp_path):
    folders = write_release(moe, tmp_path, *releases.awq())
    for folder in folders:
        edit_json(folder / "config.json", norm_topk_prob=False)
    assert_same_logits(*folders, ops=ops)


def test_experts_in_act_order_are_dequantised_with_a_note(moe, tmp_path):
    report = assert_same_logits(*write_release(moe, tmp_path, *releases.gptq(desc_act=True)))
    assert "dequantised 98,304 of the release's integer weights" in " ".join(report.notes)


def test_layers_of_one_product_may_differ(dense, tmp_path):
    (settings, int4), (_, int8) = releases.gptq(), releases.gptq(8, 64)

    def write(weight, name):
        return (int8 if "k_proj" in name or "up_proj" in name else int4)(weight, name)

    layers = r"([qk]_proj|gate_proj|up_proj|in_proj_z)\.weight"
    report = assert_same_logits(*write_release(dense, tmp_path, settings, write, layers))
    assert not any("dequantised" in note for note in report.notes)


def test_quantize_leaves_the_releases_own_integers(dense, tmp_path):
    release, plain = write_release(dense, tmp_path, *releases.awq(), r"down_proj\.weight")
    folder = export(release, quantize="int8").folder
    expected = load_file(plain / "model.safetensors")[f"model.{DOWN}.weight"]
    np.testing.assert_array_equal(dequantised(folder, DOWN, 192)[0], expected)
    assert dequantised(folder, "lm_head", 64)[1] == (8, 32, False)


def test_second_gptq_format_has_no_offset(dense, tmp_path):
    settings, first = releases.gptq(sym=False)

    def write(weight, name):
        stored, weights = first(weight, name)
        return stored | {"qzeros": stored["qzeros"] + 0x11111111}, weights

    release, plain = write_release(dense, tmp_path, None, write)
    (release / "quantize_config.json").write_text("{}")
    edit_json(release / "quantize_config.json", **settings, checkpoint_format="gptq_v2")
    assert_same_logits(release, plain)


@pytest.mark.parametrize(
    ("make", "packing"),
    [(releases.gptq, None), (releases.gptq, "auto_round:gptq"), (releases.awq, "auto_round:awq")],
)
def test_auto_round_as_transformers_names_it(make, packing, dense, tmp_path):
    settings = {"quant_method": "auto-round", "packing_format": packing}
    assert_same_logits(*write_release(dense, tmp_path, settings, make()[1], r"down_proj\.weight"))


def test_mxfp8_as_transformers_names_it(dense, tmp_path):
    _, first = FLOATS["MXFP8"][0]()

    def write(weight, name):
        stored, weights = first(weight, name)
        return {"weight": stored["weight"], "weight_scale_inv": stored["weight_scale"]}, weights

    settings = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    assert_same_logits(*write_release(dense, tmp_path, settings, write, r"down_proj\.weight"))


def test_the_scales_of_quantised_attention_are_ignored(checkpoint):
    stem = "model.layers.3.self_attn"
    extra = {f"{stem}.{x}_{end}": np.ones(1, "f") for x in "qkv" for end in ("scale", "zero_point")}
    extra[f"{stem}.k_proj.k_bias"] = np.ones(1, "f")  # ModelOpt's zero point
    edit_weights(checkpoint, lambda tensors: tensors | extra)
    assert "ignored the release's activation and KV cache scales" in export(checkpoint).notes


def test_cuda_takes_the_type_of_the_releases_scales(dense, tmp_path):
    release, _ = write_release(dense, tmp_path, *releases.awq())
    assert export(release, device="cuda", check=False).options.dtype == "fp16"
    notes = export(release, device="cuda", dtype="bf16", check=False).notes
    assert "rounded the release's scales to bf16, the --dtype" in notes


@pytest.mark.parametrize("form", FLOATS)
def test_floats_are_dequantised(form, dense, tmp_path):
    make, tolerance = FLOATS[form]
    release, plain = write_release(dense, tmp_path, *make())
    expected = load_file(plain / "model.safetensors")[f"model.{DOWN}.weight"]
    weights = Checkpoint(release).array(f"{DOWN}.weight", 64, 192)
    np.testing.assert_allclose(weights, expected, rtol=tolerance)
    report = assert_same_logits(release, plain, max(tolerance * 4, 1e-4))
    assert report.notes[0] == f"dequantised the FP{4 if 'FP4' in form else 8} weights"


REFUSED = {
    "bitsandbytes": ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
    "marlin": ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
    "gemv": ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
    "gemv, as transformers names it": ({"quant_method": "awq", "format": "gemv"}, "gemv"),
    "2:4": ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "marlin-24"),
    "rotated": (
        {"quant_method": "compressed-tensors", "transform_config": {"config_groups": {"u": {}}}},
        "no rotations",
    ),
    "modelopt int8": ({"quant_method": "modelopt", "quant_algo": "W8A16"}, "W8A16"),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
}


@pytest.mark.parametrize("form", REFUSED)
def test_other_formats_are_refused_by_name(form, checkpoint):
    settings, message = REFUSED[form]
    edit_json(checkpoint / "config.json", quantization_config=settings)
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        export(checkpoint)


def test_other_bit_widths_are_refused(dense, tmp_path):
    release, _ = write_release(dense, tmp_path, *releases.gptq(3), r"down_proj\.weight")
    with pytest.raises(ortgdn.OrtgdnError, match="holds 3-bit codes"):
        export(release)


def test_a_scale_that_nothing_applies_is_refused(checkpoint):
    extra = {f"model.{DOWN}.pre_quant_scale": np.ones(96, np.float32)}
    edit_weights(checkpoint, lambda tensors: tensors | extra)
    edit_json(checkpoint / "config.json", quantization_config={"quant_method": "modelopt"})
    with pytest.raises(ortgdn.OrtgdnError, match="pre_quant_scale belongs to a modelopt layout"):
        export(checkpoint)
