"""Small checkpoints to export, and transformers' answers for them."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ortgdn.export.synthetic import byte_tokenizer, write_random_checkpoint

SMALL = {
    "vocab_size": 264,
    "hidden_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "max_position_embeddings": 512,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
}


def random_checkpoint(folder, **changes):
    """A dense checkpoint with a byte tokenizer, made without torch."""
    defaults = {"intermediate_size": 96, "tie_word_embeddings": False}
    return write_random_checkpoint(folder, **(SMALL | defaults | changes))


def randomised(kind, config, spread):
    """A model of transformers in which every parameter, norm gains included, affects the logits."""
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the models are too small to gain from more
    model = kind(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(-1.0 if "A_log" in name else 0.0, 0.5 if "conv1d" in name else spread)
            parameter += 1.0 if "linear_attn.norm" in name else 0.0
    return model.eval()


def transformers_model(family, **changes):
    transformers = pytest.importorskip("transformers")
    prefix, extra = {
        "dense": ("Qwen3_5", {"intermediate_size": 96}),
        "nested": ("Qwen3_5", {"intermediate_size": 96}),
        "moe": ("Qwen3_5Moe", _EXPERTS),
        "next": ("Qwen3Next", _EXPERTS | {"intermediate_size": 96}),
    }[family]
    settings = SMALL | extra | changes
    if family == "nested":
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
        config = transformers.Qwen3_5Config(text_config=settings, vision_config=vision)
        return randomised(transformers.Qwen3_5ForConditionalGeneration, config, 0.08)
    kind = getattr(transformers, f"{prefix}ForCausalLM")
    return randomised(kind, kind.config_class(**settings), 0.08)


def transformers_logits(model, ids):
    torch = pytest.importorskip("torch")
    with torch.no_grad():
        return model(torch.from_numpy(np.asarray(ids)), use_cache=False).logits.float().numpy()


def random_ids(batch, length):
    return np.random.default_rng(0).integers(256, size=(batch, length))


def edit_json(file, **changes):
    """Set keys of a JSON file; None removes one."""
    values = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in values.items() if value is not None}))


def edit_weights(folder, edit):
    """`edit` takes the tensors by name, and gives the new ones."""
    save_file(edit(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def copy_of(folder, target):
    return shutil.copytree(folder, target, copy_function=shutil.copyfile)


def greedy_cases(test_data):
    """Prompts with transformers' continuations by the trained target."""
    return json.loads((test_data / "checkpoints/trained_target/greedy.json").read_text())


def nest_config(folder):
    """Put a dense checkpoint's config into a `text_config`, as the published ones have it."""
    text = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))


def write_adapter(folder, tensors=None, **settings):
    """Adds a half to every weight of one layer."""
    folder.mkdir(exist_ok=True)
    stem = "base_model.model.model.layers.0.mlp.down_proj"
    pair = {f"{stem}.lora_A.weight": np.ones((1, 96)), f"{stem}.lora_B.weight": np.ones((64, 1))}
    save_file(pair | (tensors or {}), folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 0.5}')
    edit_json(folder / "adapter_config.json", **settings)
    return folder


def write_tokenizer(folder, special, tags=()):
    """A token for each byte, and then these."""
    backend = byte_tokenizer()
    backend.add_special_tokens(special)
    backend.add_tokens(list(tags))
    backend.save(str(folder / "tokenizer.json"))
