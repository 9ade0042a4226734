"""FP8 releases keep their bytes, and `quantize="fp8"` makes such models."""

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ortgdn
from ortgdn import modelfile
from ortgdn.export.checkpoint.shards import read_shards
from ortgdn.export.quantize.rounding import round_to_fp8
from ortgdn.export.synthetic import write_random_checkpoint
from support import releases
from support.checkpoints import edit_json, random_checkpoint, random_ids, relative_error
from support.decoders import BareDecoder
from support.engines import alone
from support.op_runner import needs_stock_ops
from support.releases import write_release

FP8 = ml_dtypes.float8_e4m3fn
KEPT = "kept the release's FP8 weights as they are"
SIZES = {
    "vocab_size": 264,
    "hidden_size": 256,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "max_position_embeddings": 1024,
    "tie_word_embeddings": False,
}
EXPERTS = {
    "model_type": "qwen3_5_moe_text",
    "num_experts": 2,
    "num_experts_per_tok": 2,  # all, so that rounding changes no choice
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}


def compressed(preset):
    return lambda: releases.compressed_tensors(preset, "float-quantized")


# How to write each, what shares a scale in its export, and whether it asks for rounded activations.
RELEASES = {
    "Qwen": (releases.qwen_fp8, "tile", True),
    "compressed-tensors FP8": (compressed("FP8"), "row", True),
    "compressed-tensors FP8_DYNAMIC": (compressed("FP8_DYNAMIC"), "row", True),
    "compressed-tensors FP8_BLOCK": (compressed("FP8_BLOCK"), "tile", True),
    "ModelOpt FP8": (releases.modelopt_fp8, "row", True),
    "ModelOpt FP8_PB_WO": (releases.modelopt_fp8_tiles, "tile", False),
}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return write_random_checkpoint(tmp_path_factory.mktemp("dense"), intermediate_size=512, **SIZES)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    """With a tensor for each matrix of each expert, as FP8 releases have."""
    folder = write_random_checkpoint(tmp_path_factory.mktemp("moe"), **SIZES, **EXPERTS)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        stem, _, kind = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for i, expert in enumerate(tensors.pop(name)):
            matrices = zip(parts, np.split(expert, len(parts)), strict=True)
            tensors |= {f"{stem}.{i}.{part}.weight": matrix for part, matrix in matrices}
    save_file(tensors, folder / "model.safetensors")
    return folder


def export(source, folder, **choices):
    return ortgdn.export(
        source, folder, **{"device": "cpu", "logits": "all", "check": False} | choices
    )


def logits(report, tokens=12, **options):
    """Of a prompt, a few tokens, and one."""
    decoder = BareDecoder(report.folder, report.options.device, **options)
    return decoder.in_pieces(random_ids(1, tokens), [tokens - 7, 6])


def fp8_nodes(report):
    return [node for node in modelfile.load(report.folder).graph if "fp8_scales" in node.attributes]


def rounds(report):
    return {node.attributes.get_int("fp8_activations", 0) for node in fp8_nodes(report)}


@pytest.mark.parametrize("form", RELEASES)
@pytest.mark.parametrize(("model", "nodes"), [("dense", 8), ("moe", 6)])
def test_a_release_keeps_its_bytes(form, model, nodes, device, request, tmp_path):
    make, sharing, asks = RELEASES[form]
    release, plain = write_release(request.getfixturevalue(model), tmp_path, *make())
    report = export(release, tmp_path / "fp8", device=device)
    assert KEPT in report.notes
    assert not any("dequantised" in note for note in report.notes)
    assert [node.attributes.get_string("fp8_scales") for node in fp8_nodes(report)] == [
        sharing
    ] * nodes
    assert rounds(report) == {asks}

    name = "layers.1.self_attn.o_proj"
    codes = modelfile.load(report.folder).graph.initializers[f"{name}.codes"].const_value
    assert codes.tobytes() == read_shards(release)[f"{name}.weight"].table().tobytes()
    tokens = 12 if device == "cpu" else 400
    expected = logits(export(plain, tmp_path / "exact"), tokens)
    # bfloat16 loses 2^-9 at each step of the model, and an FP8 activation 2^-5.
    tolerance = 1e-5 if device == "cpu" else 0.08 if asks else 0.02
    assert relative_error(logits(report, tokens), expected) < tolerance


def test_the_user_decides_on_rounded_activations(dense, tmp_path):
    release, _ = write_release(dense, tmp_path, *releases.qwen_fp8())
    out = tmp_path / "onnx"
    assert "--no-fp8-activations" in " ".join(export(release, out, device="cuda").notes)
    assert rounds(export(release, out, fp8_activations=False)) == {0}
    assert rounds(export(dense, out, quantize="fp8")) == {0}
    assert rounds(export(dense, out, quantize="fp8", fp8_activations=True)) == {1}
    with pytest.raises(ortgdn.OrtgdnError, match="needs FP8 weights"):
        export(dense, out, fp8_activations=True)


def test_one_layer_without_rounded_activations_keeps_all_exact(dense, tmp_path):
    settings, write = compressed("FP8_DYNAMIC")()
    groups = settings["config_groups"]
    groups["group_1"] = groups["group_0"] | {"input_activations": None}
    release, _ = write_release(dense, tmp_path, settings, write)
    assert rounds(export(release, tmp_path / "onnx")) == {0}


@pytest.mark.parametrize("choices", [{"quantize": "int8"}, {"ops": "contrib"}], ids=str)
def test_other_choices_dequantise_a_release(choices, dense, tmp_path):
    release, _ = write_release(dense, tmp_path, *releases.qwen_fp8())
    assert export(release, tmp_path / "onnx", **choices).notes == ["dequantised the FP8 weights"]


def test_layers_of_one_product_may_differ(dense, tmp_path):
    (settings, tiles), (_, whole) = releases.qwen_fp8(), releases.modelopt_fp8()

    def write(weight, name):
        return (tiles if "q_proj" in name or "gate_proj" in name else whole)(weight, name)

    layers = r"([qk]_proj|gate_proj|up_proj|in_proj_[zab]|lm_head)\.weight"
    release, plain = write_release(dense, tmp_path, settings, write, layers)
    report = export(release, tmp_path / "fp8")
    assert "dequantised 1,024 of the release's FP8 weights" in " ".join(report.notes)
    assert relative_error(logits(report), logits(export(plain, tmp_path / "exact"))) < 1e-5


def test_a_release_with_nans_is_refused(dense, tmp_path):
    settings, first = releases.qwen_fp8()

    def write(weight, name):
        stored, weights = first(weight, name)
        stored["weight"][3, 5] = float("nan")
        return stored, weights

    release, _ = write_release(dense, tmp_path, settings, write, r"1.mlp.down_proj\.weight")
    with pytest.raises(
        ortgdn.OrtgdnError, match=r"layers.1.mlp.down_proj has weights that are NaN"
    ):
        export(release, tmp_path / "onnx")


def test_rounding_takes_the_nearest_code():
    values = np.arange(127, dtype=np.uint8).view(FP8).astype(np.float32)
    ties = (values[1:] + values[:-1]) / 2
    sizes = np.concatenate([values, ties, np.nextafter(ties, 0), np.nextafter(ties, 999)])
    weights = np.stack([sizes, -sizes / 8, sizes * 0.0123, sizes * 0])
    codes, scales = round_to_fp8(weights[:, None, None])
    assert scales[:2, 0].tolist() == [1, 1 / 8]
    assert 0.0123 <= scales[2, 0] == scales[2, 0].astype(ml_dtypes.bfloat16) < 0.0124
    np.testing.assert_array_equal(codes[:, 0, 0], (weights / scales).astype(FP8).view(np.uint8))
    assert np.isnan(round_to_fp8(np.array([[[[1, np.nan]]], [[[1, np.inf]]]]))[1]).all()


@pytest.mark.parametrize("model", ["dense", "moe"])
def test_quantize_makes_tiles(model, device, request, tmp_path):
    source = request.getfixturevalue(model)
    report = export(source, tmp_path / "fp8", quantize="fp8", device=device, check=True)
    assert {node.attributes.get_string("fp8_scales") for node in fp8_nodes(report)} == {"tile"}
    assert report.bits_per_weight < 8.3
    assert 0.01 < relative_error(logits(report), logits(export(source, tmp_path / "exact"))) < 0.08


@needs_stock_ops
@pytest.mark.parametrize("model", ["dense", "moe"])
def test_stock_ops_compute_the_same(model, request, tmp_path):
    source = request.getfixturevalue(model)
    fused = export(source, tmp_path / "fused", quantize="fp8")
    plain = export(source, tmp_path / "plain", quantize="fp8", ops="contrib")
    expected = logits(fused)
    assert relative_error(logits(fused, library=False), expected) < 1e-5
    assert relative_error(logits(plain, library=False), expected) < 1e-5

    ortgdn.fuse(plain.folder, tmp_path / "again")
    again = modelfile.load(tmp_path / "again").graph
    assert sum("fp8_scales" in node.attributes for node in again) == len(fp8_nodes(fused))
    assert not any(node.op_type == "DequantizeLinear" for node in again)


def test_other_sizes_get_a_scale_for_each_row_and_draft(device, tmp_path):
    source = random_checkpoint(tmp_path / "checkpoint", mtp=True, intermediate_size=40)
    edit_json(source / "config.json", eos_token_id=None)
    report = export(source, tmp_path / "onnx", quantize="fp8", device=device, draft_tokens=3)
    assert {node.attributes.get_string("fp8_scales") for node in fp8_nodes(report)} == {"row"}
    prompt = random_ids(1, 9)[0].tolist()
    expected = BareDecoder(report.folder, device).greedy(prompt, 2)
    assert alone(report.folder, draft="mtp")(prompt, max_new_tokens=2) == expected
