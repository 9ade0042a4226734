"""The forms in which checkpoints come, and the ways in which they are broken."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ortgdn
from ortgdn.folder import ModelFolder
from support.checkpoints import (
    YARN,
    edit_json,
    edit_weights,
    nest_config,
    random_checkpoint,
    random_ids,
    transformers_logits,
    transformers_model,
)
from support.decoders import BareDecoder
from support.folders import into_hub_cache

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
UP = "model.layers.1.mlp.up_proj.weight"
CONV, HEAD = "model.layers.0.linear_attn.conv1d.weight", "lm_head.weight"
FP8 = ml_dtypes.float8_e4m3fn


def logits_of(source):
    folder = ortgdn.export(source, source.with_name("onnx"), device="cpu", logits="all").folder
    return BareDecoder(folder).in_pieces(random_ids(1, 9), [])


def shard(folder):
    tensors = load_file(folder / WEIGHTS)
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"weight_map": files}))
    (folder / WEIGHTS).unlink()


def recode(encoding):
    def spoil(folder):
        for name in ("config.json", "tokenizer.json", "tokenizer_config.json"):
            text = (folder / name).read_text(encoding="utf-8").replace("\n", "\r\n")
            (folder / name).write_bytes(text.encode(encoding))

    return spoil


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def weights(edit):
    return lambda folder: edit_weights(folder, edit)


def overwrite(name, data):
    return lambda folder: (folder / name).write_bytes(data)


def sharded(spoil):
    return lambda folder: (shard(folder), spoil(folder))


def renamed(rename):
    return weights(lambda tensors: {rename(name): tensors[name] for name in tensors})


def superseded_copy(folder):
    """An old copy of a tensor in every shard that the index does not give for it."""
    shard(folder)
    for file in folder.glob("part-*"):
        save_file({UP: np.zeros((96, 64), np.float32)} | load_file(file), file)


def as_mlx(folder):
    save_file(load_file(folder / WEIGHTS), folder / WEIGHTS, {"format": "mlx"})


def only(name):
    return lambda folder: (folder / WEIGHTS).rename(folder / name)


def link_out(folder):
    (folder / WEIGHTS).rename(folder.parent / WEIGHTS)
    (folder / WEIGHTS).symlink_to(folder.parent / WEIGHTS)


SAME_MODEL = {
    "sharded": shard,
    "superseded copies": superseded_copy,
    "repeated prefix": renamed(lambda n: n.replace("model.", "model." + "language_model." * 3)),
    "no prefix": renamed(lambda name: name.removeprefix("model.")),
    "compiled": renamed(lambda n: "_orig_mod." + n.replace(".mlp.", "._orig_mod.mlp.")),
    "nested config": nest_config,
    "default keys": config(max_position_embeddings=None, tie_word_embeddings=None),
    "settings of a quantiser that was undone": config(quantization_config={"quant_method": "awq"}),
    "fp32": weights(lambda tensors: {k: v.astype(np.float32) for k, v in tensors.items()}),
    "BOM and CRLF": recode("utf-8-sig"),
    "UTF-16": recode("utf-16"),
    "older keys": config(
        rope_parameters=None,
        rope_theta=10_000_000,
        torch_dtype="bfloat16",
        full_attention_interval=4,
    ),
    "whole floats": config(hidden_size=64.0),
    "no tokenizer": lambda folder: (folder / "tokenizer.json").unlink(),
}


@pytest.mark.parametrize("form", SAME_MODEL)
def test_other_forms_give_the_same_model(checkpoint, form):
    expected = logits_of(checkpoint)
    SAME_MODEL[form](checkpoint)
    np.testing.assert_array_equal(logits_of(checkpoint), expected)


def test_fp16_checkpoint(checkpoint):
    edit_weights(checkpoint, lambda tensors: {k: v.astype(np.float16) for k, v in tensors.items()})
    half = logits_of(checkpoint)
    SAME_MODEL["fp32"](checkpoint)
    np.testing.assert_array_equal(half, logits_of(checkpoint))


@pytest.mark.parametrize("shared", [False, True])
def test_hub_cache_links(checkpoint, tmp_path, shared):
    expected = logits_of(checkpoint)
    snapshot = into_hub_cache(checkpoint, tmp_path / "cache", shared=shared)
    np.testing.assert_array_equal(logits_of(snapshot), expected)


def stack_experts(tensors):
    """From one tensor for each expert to one for all."""
    for name in [name for name in tensors if name.endswith("experts.0.down_proj.weight")]:
        prefix = name.removesuffix(".0.down_proj.weight")
        gate, up, down = (
            np.stack([tensors.pop(f"{prefix}.{expert}.{part}_proj.weight") for expert in range(4)])
            for part in ("gate", "up", "down")
        )
        tensors[f"{prefix}.gate_up_proj"] = np.concatenate([gate, up], axis=1)
        tensors[f"{prefix}.down_proj"] = down
    assert "model.layers.0.mlp.experts.gate_up_proj" in tensors
    return tensors


def test_experts_in_one_tensor(tmp_path):
    source = tmp_path / "checkpoint"
    transformers_model("moe").save_pretrained(source)
    expected = logits_of(source)
    edit_weights(source, stack_experts)
    np.testing.assert_array_equal(logits_of(source), expected)


@pytest.mark.parametrize("stacked", [False, True])
def test_block_fp8_is_dequantised(tmp_path, stacked):
    source, random = tmp_path / "checkpoint", np.random.default_rng(0)
    transformers_model("moe").save_pretrained(source)
    exact = load_file(source / WEIGHTS)
    exact, coded = stack_experts(exact) if stacked else exact, {}
    block = (24, 40)  # divides none of the sizes
    for name in [name for name in exact if "proj" in name]:
        *leading, rows, columns = exact[name].shape
        grid = (*leading, -(-rows // block[0]), -(-columns // block[1]))
        scales = random.uniform(0.001, 0.01, grid).astype(np.float32)
        spread = scales.repeat(block[0], -2).repeat(block[1], -1)[..., :rows, :columns]
        codes = (exact[name] / spread).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
        coded |= {name: codes, f"{name}_scale_inv": scales}
        exact[name] = codes.astype(np.float32) * spread
    save_file(exact, source / WEIGHTS)
    expected = logits_of(source)
    save_file(exact | coded, source / WEIGHTS)
    config(quantization_config={"quant_method": "fp8", "weight_block_size": block})(source)
    np.testing.assert_array_equal(logits_of(source), expected)


def test_vision_and_mtp_weights_are_skipped_with_a_note(checkpoint, tmp_path):
    extra = {"model.visual.pos_embed.weight": np.ones(3), "mtp.fc.weight": np.ones(3)}
    edit_weights(checkpoint, lambda tensors: tensors | extra)
    assert ortgdn.export(checkpoint, tmp_path / "onnx", device="cpu").notes == [
        "skipped the multi-token prediction head",
        "skipped the vision tower",
    ]


def test_norms_that_hold_their_one_already_are_noted(checkpoint, tmp_path):
    def shift(pattern):
        edit_weights(checkpoint, lambda t: t | {n: t[n] + 1 for n in t if re.search(pattern, n)})
        return ortgdn.export(checkpoint, tmp_path / "onnx", device="cpu", check=False).notes

    assert shift(r"input_layernorm|model\.norm") == []  # trained ones may be far from 0
    [note] = shift("post_attention_layernorm")
    assert "as MLX converts them" in note


def test_a_single_file_goes_before_shards_with_a_note(checkpoint, tmp_path):
    expected, single = logits_of(checkpoint), (checkpoint / WEIGHTS).read_bytes()
    edit_weights(checkpoint, lambda tensors: tensors | {UP: tensors[UP] * 2})
    shard(checkpoint)
    (checkpoint / WEIGHTS).write_bytes(single)
    np.testing.assert_array_equal(logits_of(checkpoint), expected)
    [note] = ortgdn.export(checkpoint, tmp_path / "onnx", device="cpu", check=False).notes
    assert "not the indexed shards such as part-0.safetensors" in note
    for file in checkpoint.glob("part-*"):
        file.unlink()
    assert ortgdn.export(checkpoint, tmp_path / "onnx", device="cpu", check=False).notes == []


def test_the_embedding_overrules_a_stale_vocabulary_size(checkpoint):
    expected = logits_of(checkpoint)
    config(vocab_size=257)(checkpoint)
    np.testing.assert_array_equal(logits_of(checkpoint), expected)
    report = ortgdn.export(checkpoint, checkpoint.with_name("onnx"), check=False)
    assert "vocab_size is 257 in config.json, but the embedding has 264" in report.notes[0]
    assert ModelFolder.open(report.folder).vocab_size == 264


NOTED = {
    "ignored rope_theta, rms_norm_eps beside text_config": (
        "nested",
        {"rope_theta": 50, "rms_norm_eps": 0.1, "hidden_size": 64, "pad_token_id": 3},
    ),
    "ignored norm_topk_prob": ("moe", {"norm_topk_prob": False}),
    "ignored mlp_only_layers": ("moe", {"mlp_only_layers": [1]}),
}


@pytest.mark.parametrize("note", NOTED)
def test_settings_that_transformers_ignores_are_noted(note, tmp_path):
    family, changes = NOTED[note]
    model, source = transformers_model(family), tmp_path / "checkpoint"
    model.save_pretrained(source)
    config(**changes)(source)
    expected = transformers_logits(type(model).from_pretrained(source), random_ids(1, 9))
    np.testing.assert_allclose(logits_of(source), expected, atol=1e-4)
    assert ortgdn.export(source, tmp_path / "onnx", check=False).notes[0].startswith(note)


def test_rope_scaling_adds_to_rope_parameters_with_a_note(checkpoint, tmp_path):
    plain = json.loads((checkpoint / "config.json").read_text())["rope_parameters"]
    config(rope_parameters=plain | YARN)(checkpoint)
    expected = logits_of(checkpoint)
    config(rope_parameters=plain, rope_scaling=YARN)(checkpoint)
    np.testing.assert_array_equal(logits_of(checkpoint), expected)
    assert "rope_scaling on top of" in ortgdn.export(checkpoint, tmp_path / "onnx").notes[0]


def test_a_tied_matrix_may_be_saved_as_the_head(tmp_path):
    source = random_checkpoint(tmp_path / "checkpoint", tie_word_embeddings=True)
    expected = logits_of(source)
    renamed(lambda name: HEAD if "embed_tokens" in name else name)(source)
    np.testing.assert_array_equal(logits_of(source), expected)


def test_a_saved_head_that_differs_is_not_tied(checkpoint):
    expected = logits_of(checkpoint)
    config(tie_word_embeddings=True)(checkpoint)
    np.testing.assert_array_equal(logits_of(checkpoint), expected)


BROKEN = {
    "llama": (config(model_type="llama"), "'llama': ortgdn exports qwen3_5, .*qwen3_next"),
    "no config": (lambda folder: (folder / "config.json").unlink(), "config.json is missing"),
    "empty config": (overwrite("config.json", b""), "not valid JSON"),
    "deep config": (overwrite("config.json", b"[" * 100_000), "not valid JSON"),
    "list config": (overwrite("config.json", b"[]"), "JSON object"),
    "text for a size": (config(hidden_size="64"), 'hidden_size is "64"'),
    "absurd layers": (config(num_hidden_layers=10**9), "num_hidden_layers is 1000000000"),
    "absurd context": (config(max_position_embeddings=10**12), "max_position_embeddings"),
    "negative epsilon": (config(rms_norm_eps=-1), "positive number"),
    "head ratio": (config(linear_num_key_heads=4), "a multiple of linear_num_key_heads"),
    "layer types": (config(layer_types=["linear_attention"]), "4 entries"),
    "activation": (config(hidden_act="gelu"), "hidden_act"),
    "rope": (config(rope_scaling={"rope_type": "longrope"}), "default or yarn"),
    "old rope key": (config(rope_scaling={"type": "dynamic"}), "default or yarn"),
    "other size": (config(intermediate_size=128), r"\[128, 64\], not \[96, 64\]"),
    "more layers": (config(num_hidden_layers=5), "needs the tensor layers.4"),
    "fewer layers": (config(num_hidden_layers=3), "no place for model.layers.3"),
    "no weights": (lambda folder: (folder / WEIGHTS).unlink(), "model.safetensors is missing"),
    "empty weights": (overwrite(WEIGHTS, b""), "truncated"),
    "truncated": (
        lambda folder: (folder / WEIGHTS).write_bytes((folder / WEIGHTS).read_bytes()[:-1]),
        "truncated",
    ),
    "LFS": (overwrite(WEIGHTS, b"version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
    "no tensor": (weights(lambda t: {k: t[k] for k in t if k != UP}), "up_proj.weight, which is"),
    "integers": (weights(lambda t: t | {UP: t[UP].astype(np.int8)}), "has type I8"),
    "NaN": (weights(lambda t: t | {UP: t[UP] * np.float32("nan")}), "not finite"),
    "no shard": (sharded(lambda f: (f / "part-1.safetensors").unlink()), "part-1.* is missing"),
    "shard outside": (
        sharded(lambda f: edit_json(f / INDEX, weight_map={UP: "../other.safetensors"})),
        "file in the folder",
    ),
    "no index": (sharded(lambda f: (f / INDEX).unlink()), "model.safetensors is missing"),
    "shards alone": (only("model-00001-of-00002.safetensors"), "add their model.safetensors.index"),
    "pickle": (only("pytorch_model.bin"), "pytorch_model.bin is a pickle"),
    "GGUF": (only("model.gguf"), "is a GGUF file"),
    "twice": (weights(lambda t: t | {f"model.{UP}": t[UP]}), "one tensor twice"),
    "MLX header": (as_mlx, "MLX conversion"),
    "MLX conv": (weights(lambda t: t | {CONV: t[CONV].swapaxes(1, 2).copy()}), "MLX conversion"),
    "MLX settings": (config(quantization={"bits": 4, "group_size": 64}), "MLX conversion"),
    "half resized": (weights(lambda t: t | {HEAD: t[HEAD][:260]}), "264 tokens .* one of 260"),
    "unmerged": (renamed(lambda n: n.replace("up_proj.", "up_proj.base_layer.")), "LoRA.*unmerged"),
    "FP8 tiles": (
        weights(lambda t: t | {UP: t[UP].astype(FP8), f"{UP}_scale": np.ones((5, 7), "f")}),
        r"\[5, 7\], which is no FP8 or FP4 scale layout",
    ),
    "link outside": (link_out, "leaves its folder"),
    "tokenizer": (overwrite("tokenizer.json", b"{}"), "is not a tokenizer"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_broken_checkpoints_are_refused_in_one_line(checkpoint, tmp_path, fault):
    spoil, message = BROKEN[fault]
    spoil(checkpoint)
    before = set(tmp_path.iterdir())
    with pytest.raises(ortgdn.OrtgdnError, match=message) as refusal:
        ortgdn.export(checkpoint, tmp_path / "new/onnx", device="cpu")
    assert "\n" not in str(refusal.value)
    assert "it again" not in str(refusal.value) or "truncated" in message
    assert str(tmp_path / ".ortgdn") not in str(refusal.value)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    "choices",
    [
        *({"dtype": "fp8"}, {"quantize": "int3"}, {"device": "tpu"}),
        *({"draft_tokens": count} for count in (8, 3.0, True)),
        {"block_size": np.int64(32), "quantize": "int4"},
    ],
    ids=str,
)
def test_unknown_choices_are_refused(checkpoint, tmp_path, choices):
    with pytest.raises(ortgdn.OrtgdnError, match=re.escape(next(iter(choices)))):
        ortgdn.export(checkpoint, tmp_path / "onnx", **choices)


def test_sizes_that_cannot_be_quantised_are_refused(tmp_path):
    source = random_checkpoint(tmp_path / "checkpoint", intermediate_size=40)
    with pytest.raises(ortgdn.OrtgdnError, match="40 inputs"):
        ortgdn.export(source, tmp_path / "onnx", device="cpu", quantize="int4")
