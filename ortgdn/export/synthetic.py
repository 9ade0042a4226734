"""Qwen3.5 checkpoints with random weights, for the demo and the benchmark."""

import itertools
import json
import math
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
import tokenizers

from ortgdn.arrays import Array
from ortgdn.export.checkpoint.shards import CONFIG_FILE, INDEX_FILE, SINGLE_FILE
from ortgdn.export.families import read_family
from ortgdn.export.families.family import Family
from ortgdn.tokenizer.files import TOKENIZER_CONFIG, TOKENIZER_FILE

Shapes = dict[str, tuple[int, ...]]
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
_SHARD_ELEMENTS = 2**30
_END = "<|endoftext|>"
SPREAD = 0.02
POOL_SIZE = 1_000_003
"""Weights repeat after this prime, so that no two rows line up and a billion take a second."""


def write_random_checkpoint(
    folder: Path, *, seed: int = 0, mtp: bool = False, **changes: Any
) -> Path:
    """Write a bf16 checkpoint of Qwen3.5-0.8B's geometry, with `changes` to its config."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG_FILE).write_text(json.dumps(QWEN3_5_0_8B | changes, indent=2))
    write_random_tensors(folder, tensor_shapes(read_family(folder), mtp=mtp), seed=seed)
    write_byte_tokenizer(folder)
    return folder


def draw_special(name: str, shape: tuple[int, ...], generator: np.random.Generator) -> Array | None:
    """A tensor whose values are not small and around zero, or None."""
    if name.endswith("A_log"):  # from heads that remember for long to heads that do not
        return np.linspace(-5, 1, shape[0], dtype=np.float32)
    if name.endswith(("conv1d.weight", "linear_attn.norm.weight")):
        return generator.uniform(-1, 1, shape).astype(ml_dtypes.bfloat16)
    return None


def write_random_tensors(folder: Path, shapes: Shapes, *, seed: int) -> None:
    generator = np.random.default_rng(seed)
    pool = generator.normal(0, SPREAD, POOL_SIZE).astype(ml_dtypes.bfloat16)

    def draw(name: str, shape: tuple[int, ...]) -> Array:
        if (special := draw_special(name, shape, generator)) is not None:
            return special
        values = np.roll(pool, generator.integers(POOL_SIZE))[: math.prod(shape)]
        return np.resize(values, shape)

    ends = itertools.accumulate(map(math.prod, shapes.values()))
    shards = {name: end // _SHARD_ELEMENTS for name, end in zip(shapes, ends, strict=True)}
    files = dict.fromkeys(shapes, SINGLE_FILE)
    if any(shards.values()):  # only one is in memory at a time
        files = {name: f"model-{shard:05}.safetensors" for name, shard in shards.items()}
        (folder / INDEX_FILE).write_text(json.dumps({"weight_map": files}, indent=2))
    for file, names in itertools.groupby(shapes, files.__getitem__):
        tensors = {name: draw(name, shapes[name]) for name in names}
        safetensors.numpy.save_file(tensors, folder / file, {"format": "pt"})


def tensor_shapes(family: Family, *, mtp: bool) -> Shapes:
    config = family.config
    hidden, geometry = config.hidden_size, config.geometry
    common = {
        "input_layernorm.weight": (hidden,),
        "post_attention_layernorm.weight": (hidden,),
    } | _feed_forward_shapes(family)
    attention = attention_shapes(
        hidden, config.heads, config.kv_heads, config.head_size, gated=True
    )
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
    if mtp:
        shapes |= {f"mtp.layers.0.{name}": shape for name, shape in (common | attention).items()}
        norms = ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
        shapes |= {f"mtp.{name}.weight": (hidden,) for name in norms}
        shapes["mtp.fc.weight"] = (hidden, 2 * hidden)
    return shapes


def attention_shapes(hidden: int, heads: int, kv_heads: int, size: int, *, gated: bool) -> Shapes:
    queries, keys = heads * size, kv_heads * size
    return {
        "self_attn.q_proj.weight": (2 * queries if gated else queries, hidden),
        "self_attn.k_proj.weight": (keys, hidden),
        "self_attn.v_proj.weight": (keys, hidden),
        "self_attn.o_proj.weight": (hidden, queries),
        "self_attn.q_norm.weight": (size,),
        "self_attn.k_norm.weight": (size,),
    }


def mlp_shapes(name: str, hidden: int, inner: int) -> Shapes:
    return {
        f"{name}.gate_proj.weight": (inner, hidden),
        f"{name}.up_proj.weight": (inner, hidden),
        f"{name}.down_proj.weight": (hidden, inner),
    }


def _feed_forward_shapes(family: Family) -> Shapes:
    hidden, text = family.config.hidden_size, family.text

    if "moe" not in text.text("model_type"):
        return mlp_shapes("mlp", hidden, text.integer("intermediate_size"))
    count, inner = text.integer("num_experts"), text.integer("moe_intermediate_size")
    return mlp_shapes(
        "mlp.shared_expert", hidden, text.integer("shared_expert_intermediate_size")
    ) | {
        "mlp.gate.weight": (count, hidden),
        "mlp.shared_expert_gate.weight": (1, hidden),
        "mlp.experts.gate_up_proj": (count, 2 * inner, hidden),
        "mlp.experts.down_proj": (count, hidden, inner),
    }


def byte_tokenizer() -> tokenizers.Tokenizer:
    """One token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {character: index for index, character in enumerate(alphabet)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer


def write_byte_tokenizer(folder: Path) -> None:
    """The bytes, and then the end of text."""
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens([_END])
    tokenizer.save(str(folder / TOKENIZER_FILE))
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": _END}
    (folder / TOKENIZER_CONFIG).write_text(json.dumps(settings))
