"""A small checkpoint whose n-gram block is all that is unusual."""

import json
import math

import ml_dtypes
import numpy as np
import safetensors.numpy

from support.checkpoints import SMALL, edit_json, random_checkpoint
from support.op_case import F32
from support.op_ngrams import EOS, MULTIPLIERS

TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"


def ngram_checkpoint(folder, *, part_rows=40, edit=lambda tensors: None, **changes):
    """Two delta layers, and a table in twelve parts. `edit` may change the tensors."""
    random_checkpoint(folder, num_hidden_layers=2)
    rng, hidden, inner = np.random.default_rng(0), SMALL["hidden_size"], 32
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    unused = ("layernorm", ".mlp.", "model.norm")
    tensors = {name: x for name, x in tensors.items() if not any(map(name.__contains__, unused))}
    gate = {
        "hc_norm": (4 * hidden,),
        "input_mix_weight_down": (inner, 4 * hidden),
        "input_mix_weight_up": (4 * hidden, inner),
    }
    layer = {
        "mlp.gate": (2, hidden),
        "mlp.shared_expert_gate": (1, hidden),
    }
    for expert in ("shared_expert", "experts.0", "experts.1"):
        layer |= {f"mlp.{expert}.{part}_proj": (inner, hidden) for part in ("gate", "up")}
        layer[f"mlp.{expert}.down_proj"] = (hidden, inner)
    for name, shape in (gate | {"block_inject_weight": (4, 4 * hidden)}).items():
        layer |= {f"{block}_hyper_connection.{name}": shape for block in ("attn", "mlp")}
    block = {f"norm_{part}": (4 * hidden,) for part in ("key", "query", "conv")}
    block |= {"key_proj": (4 * hidden, 128), "value_proj": (hidden, 128)}
    block["conv1d"] = (4 * hidden, 1, 4)
    shapes = {f"model.hyper_connection_mixer.{name}": shape for name, shape in gate.items()}
    shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items() for i in (0, 1)}
    shapes |= {f"model.layers.1.ple.{name}": shape for name, shape in block.items()}
    shapes |= {f"{TABLE}.shard_{part}": (part_rows, 32) for part in range(12)}
    shapes["lm_head"] = (SMALL["vocab_size"], hidden)
    for name, shape in shapes.items():
        values = rng.standard_normal(min(math.prod(shape), 2**16), F32) * 0.15
        tensors[f"{name}.weight"] = np.resize(values.astype(ml_dtypes.bfloat16), shape)
    sizes, lookup = np.array([101, 103, 107, 109]), TABLE.rpartition(".")[0]
    tensors[f"{lookup}.layer_multipliers"] = MULTIPLIERS[:3]
    tensors[f"{lookup}.ngram_heads_vocab_sizes"] = sizes
    tensors[f"{lookup}.ngram_heads_offsets"] = sizes.cumsum() - sizes
    edit(tensors)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    settings = {
        "model_type": "qwen4_moe_text",
        "eos_token_id": [EOS, 256],
        "hc_lowrank": inner,
        "num_experts": 2,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": inner,
        "shared_expert_intermediate_size": inner,
        "ple_layer_ids": [2],
        "ple_embed_dim": 128,
        "heads_per_ngram": 2,
    }
    edit_json(folder / "config.json", **settings | changes)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [3, EOS]}))
    return folder
