"""LoRA adapters that PEFT wrote give the logits that PEFT gives."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import ortgdn
from support import releases
from support.checkpoints import (
    edit_json,
    random_ids,
    transformers_logits,
    transformers_model,
    write_adapter,
)
from support.decoders import BareDecoder

SIZES = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
TIED = {"tie_word_embeddings": True}
IDS = random_ids(2, 12)
ADAPTERS = {
    "all linear layers": ("dense", {}, {"target_modules": "all-linear"}),
    "with a vision tower": ("nested", {}, {"target_modules": "all-linear"}),
    "grouped projections": ("next", {}, {"target_modules": ["in_proj_qkvz", "in_proj_ba"]}),
    "rslora and patterns": (
        "nested",
        {},
        {
            "target_modules": ["q_proj", "down_proj"],
            "use_rslora": True,
            "rank_pattern": {"q_proj": 2},
            "alpha_pattern": {"^model.language_model.layers.1.mlp.down_proj": 3},
        },
    ),
    "dora": ("dense", {}, {"target_modules": ["v_proj", "up_proj"], "use_dora": True}),
    "embedding and head": ("dense", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "only a tied embedding": ("dense", TIED, {"target_modules": ["embed_tokens"]}),
    "only a tied head": ("dense", TIED, {"target_modules": ["lm_head"]}),
    "kept tied": ("dense", TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "saved modules": (
        "dense",
        TIED,
        {"target_modules": ["o_proj"], "modules_to_save": ["embed_tokens", "input_layernorm"]},
    ),
    "experts": (
        "moe",
        {},
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]},
    ),
    "router": ("moe", {}, {"target_modules": [], "target_parameters": ["mlp.gate.weight"]}),
    "patterns for parameters and modules": (
        "moe",
        {},
        {
            "target_modules": ["q_proj"],
            "target_parameters": ["mlp.gate.weight", "k_proj.weight", "experts.down_proj"],
            "rank_pattern": {"mlp.gate.weight": 2, "q_proj.weight": 3, "experts.down_proj": 1},
            "alpha_pattern": {"k_proj": 20, "layers.1.mlp.gate.weight": 9, "q_proj": 2},
        },
    ),
}


def fine_tune(folder, family="dense", changes=None, settings=None, resize=None):
    """Saves `base` and `adapter` in the folder, and returns the adapted model's logits."""
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    model = transformers_model(family, **SIZES, **changes or {})
    model.save_pretrained(folder / "base")
    model.name_or_path = model.config._name_or_path = str(folder / "base")
    if resize:
        model.resize_token_embeddings(resize, mean_resizing=False)
    settings = settings or {"target_modules": ["down_proj"]}
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder / "adapter")
    return transformers_logits(model.eval(), IDS)


def assert_exports_to(expected, source, **choices):
    report = ortgdn.export(source, source.with_name("onnx"), device="cpu", logits="all", **choices)
    np.testing.assert_allclose(BareDecoder(report.folder).in_pieces(IDS, []), expected, atol=1e-4)
    assert any(note.startswith("merged the LoRA adapter") for note in report.notes)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_that_names_its_base(kind, tmp_path):
    assert_exports_to(fine_tune(tmp_path, *ADAPTERS[kind]), tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("changes", [{}, TIED], ids=["untied", "tied"])
def test_an_adapter_that_grew_the_vocabulary(changes, tmp_path):
    expected = fine_tune(tmp_path, changes=changes, resize=270)
    assert expected.shape[2] == 270
    assert_exports_to(expected, tmp_path / "adapter")


def test_an_adapter_beside_its_base(tmp_path):
    expected = fine_tune(tmp_path)
    edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path="/gone")
    shutil.copytree(tmp_path / "adapter", tmp_path / "base", dirs_exist_ok=True)
    assert_exports_to(expected, tmp_path / "base")


def test_a_base_that_has_moved(tmp_path):
    expected = fine_tune(tmp_path)
    moved = (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(ortgdn.OrtgdnError, match=r"LoRA adapter.*--base"):
        ortgdn.export(tmp_path / "adapter", tmp_path / "onnx")
    assert_exports_to(expected, tmp_path / "adapter", base=moved)


def test_an_adapters_template_goes_before_its_bases(checkpoint, tmp_path):
    adapter = write_adapter(tmp_path / "adapter", base_model_name_or_path=str(checkpoint))
    (checkpoint / "chat_template.jinja").write_text("base")
    (adapter / "chat_template.jinja").write_text("adapter")
    tokenizer = ortgdn.Generator(ortgdn.export(adapter, tmp_path / "onnx").folder).tokenizer
    assert (tokenizer.template, tokenizer.end_token) == ("adapter", 256)


def test_an_adapter_on_a_quantised_base(checkpoint, tmp_path):
    layers = r"down_proj\.weight"
    release, plain = releases.write_release(checkpoint, tmp_path, *releases.awq(), layers)
    report = ortgdn.export(write_adapter(release), tmp_path / "onnx", device="cpu")
    name = "layers.0.mlp.down_proj.weight"
    merged = ortgdn.modelfile.load(report.folder).graph.initializers[name].const_value.numpy()
    expected = load_file(plain / "model.safetensors")[f"model.{name}"] + 0.5
    np.testing.assert_array_equal(merged, expected)
    assert "dequantised 6,144 of the release's integer weights" in " ".join(report.notes)


UNMERGED = {
    "IA3": ({}, {"peft_type": "IA3"}),
    "pissa": ({}, {"init_lora_weights": "pissa"}),
    "activated LoRA": ({}, {"alora_invocation_tokens": [5]}),
    "replicated layers": ({}, {"layer_replication": [[0, 2], [1, 2]]}),
    "trainable tokens": ({}, {"trainable_token_indices": [5]}),
    "lora_alpha is missing": ({}, {"lora_alpha": None}),
    "rank 2": ({}, {"r": 2}),
    "layers.9": ({"base_model.model.model.layers.9.mlp.up_proj.lora_A.weight": np.ones(2)}, {}),
}


@pytest.mark.parametrize("cause", UNMERGED)
def test_other_adapters_are_refused_by_name(cause, checkpoint, tmp_path):
    tensors, settings = UNMERGED[cause]
    with pytest.raises(ortgdn.OrtgdnError, match=cause):
        ortgdn.export(write_adapter(checkpoint, tensors, **settings), tmp_path / "onnx")
