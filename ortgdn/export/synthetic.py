"""Dense Qwen3.5 checkpoints with random weights, for the demo and the benchmark."""

import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
import tokenizers

from ortgdn.export.checkpoint.shards import CONFIG_FILE, SINGLE_FILE
from ortgdn.export.families import Family, read_family
from ortgdn.export.matrix import Array
from ortgdn.tokenizer import TOKENIZER_CONFIG, TOKENIZER_FILE

QWEN3_5_0_8B = {
    "model_type": "qwen3_5_text",
    "vocab_size": 248320,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 32768,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
    "tie_word_embeddings": True,
    "eos_token_id": 256,
}
_END = "<|endoftext|>"
_POOL_SIZE = 1_000_003
"""Weights repeat after this prime, so that no two rows line up and a billion take a second."""


def write_random_checkpoint(folder: Path, *, seed: int = 0, **changes: Any) -> Path:
    """Write a bf16 checkpoint of Qwen3.5-0.8B's geometry, with `changes` to its config."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG_FILE).write_text(json.dumps(QWEN3_5_0_8B | changes, indent=2))
    generator = np.random.default_rng(seed)
    pool = generator.normal(0, 0.02, _POOL_SIZE).astype(ml_dtypes.bfloat16)

    def draw(name: str, shape: tuple[int, ...]) -> Array:
        if name.endswith("A_log"):  # from heads that remember for long to heads that do not
            return np.linspace(-5, 1, shape[0], dtype=np.float32)
        if name.endswith(("conv1d.weight", "linear_attn.norm.weight")):
            return generator.uniform(-1, 1, shape).astype(ml_dtypes.bfloat16)
        values = np.roll(pool, generator.integers(_POOL_SIZE))[: math.prod(shape)]
        return np.resize(values, shape)

    shapes = _shapes(read_family(folder))
    tensors = {name: draw(name, shape) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})
    _write_byte_tokenizer(folder)
    return folder


def _shapes(family: Family) -> dict[str, tuple[int, ...]]:
    config, inner = family.config, family.text.integer("intermediate_size")
    hidden, geometry = config.hidden_size, config.geometry
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    common = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
        "mlp.gate_proj.weight": (inner, hidden),
        "mlp.up_proj.weight": (inner, hidden),
        "mlp.down_proj.weight": (hidden, inner),
    }
    attention = {
        "self_attn.q_proj.weight": (2 * queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "self_attn.q_norm.weight": (config.head_size,),
        "self_attn.k_norm.weight": (config.head_size,),
    }
    linear = {
        "linear_attn.in_proj_qkv.weight": (geometry.conv_channels, hidden),
        "linear_attn.in_proj_z.weight": (geometry.value_channels, hidden),
        "linear_attn.in_proj_b.weight": (geometry.value_heads, hidden),
        "linear_attn.in_proj_a.weight": (geometry.value_heads, hidden),
        "linear_attn.conv1d.weight": (geometry.conv_channels, 1, geometry.conv_width),
        "linear_attn.A_log": (geometry.value_heads,),
        "linear_attn.dt_bias": (geometry.value_heads,),
        "linear_attn.norm.weight": (geometry.value_size,),
        "linear_attn.out_proj.weight": (hidden, geometry.value_channels),
    }
    shapes = {
        "model.embed_tokens.weight": (config.vocab_size, hidden),
        "model.norm.weight": (hidden,),
    }
    if not config.tied:
        shapes["lm_head.weight"] = (config.vocab_size, hidden)
    for index in range(config.layers):
        layer = common | (attention if index in config.attention_layers else linear)
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes


def _write_byte_tokenizer(folder: Path) -> None:
    """One token for each byte, then the end of text."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: index for index, character in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / TOKENIZER_FILE))
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": _END}
    (folder / TOKENIZER_CONFIG).write_text(json.dumps(settings))
