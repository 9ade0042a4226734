"""Cases of the n-gram ops, and a small checkpoint whose n-gram block is all that is unusual."""

import json
import math

import ml_dtypes
import numpy as np
import safetensors.numpy

from support.checkpoints import SMALL, edit_json, random_checkpoint
from support.op_case import BF16, F32, Case
from support.op_inputs import ints, offsets

EOS = 2
MULTIPLIERS = np.array([23703573157769, 20109073645365, 8052911324071, 31415926535897])
TABLE = "model.layers.1.ple.ple_embedding.ngram_embedding"


def _batch(rows, slots):
    """`rows` is `(B, S)` or a list of lengths. Gives token axes, the states' rows and inputs."""
    ragged = isinstance(rows, list)
    inputs = {"cu_seqlens": offsets(rows)} if ragged else {}
    inputs |= {} if slots is None else {"state_slots": ints(slots)}
    requests = len(rows) if ragged else rows[0]
    return (sum(rows),) if ragged else rows, requests + 2 * (slots is not None), inputs


def embedding_case(rows, form=BF16, *, order=3, size=40, slots=None, seed=0, **attributes):
    """`form` is the table's type, or the values that a code stands for and the scales' type."""
    rng, (tokens, states, inputs) = np.random.default_rng(seed), _batch(rows, slots)
    sizes = rng.integers(50, 99, 2 * (order - 1))

    def ids(*shape):
        return np.where(rng.random(shape) < 0.25, EOS, rng.integers(248320, size=shape))

    if isinstance(form, tuple):
        inputs["table"] = rng.integers(256, size=(sizes.sum(), size // form[0]), dtype=np.uint8)
        inputs["codebook"] = rng.standard_normal((256, form[0]), F32)
        if form[1]:
            inputs["scales"] = rng.standard_normal((sizes.sum(), 5)).astype(form[1])
    else:
        inputs["table"] = rng.standard_normal((sizes.sum(), size)).astype(form)
    inputs |= {
        "input_ids": ids(*tokens),
        "multipliers": MULTIPLIERS[:order],
        "vocab_sizes": sizes,
        "head_offsets": sizes.cumsum() - sizes,
        "past_ids": (ids(states, order - 1, 1) - EOS).astype(F32),
    }
    return Case("NGramEmbedding", inputs, {"eos_token_id": EOS, **attributes})


def ngram_mixer_case(dtype, rows, streams=4, hidden=40, taps=4, *, slots=None, **attributes):
    rng, (tokens, states, inputs) = np.random.default_rng(0), _batch(rows, slots)
    attributes, width = {"dilation": 3} | attributes, streams * hidden
    shapes = {
        **dict.fromkeys(("input", "key"), (*tokens, width)),
        "value": (*tokens, hidden),
        **dict.fromkeys(("key_gain", "query_gain", "conv_gain"), (streams, hidden)),
        "conv_weight": (width, 1, taps),
        "past_conv": (states, (taps - 1) * attributes["dilation"], width),
    }
    inputs |= {
        name: rng.standard_normal(shape, F32).astype(dtype) for name, shape in shapes.items()
    }
    return Case("NGramMixer", inputs, attributes)


def history_commit_case(dtype, accepted, shape=(9, 130), *, slots=None):
    rng, (_, states, inputs) = np.random.default_rng(0), _batch((len(accepted), 0), slots)
    for layer in range(2):
        inputs[f"state_{layer}"] = rng.standard_normal((states, *shape)).astype(dtype)
        inputs[f"update_{layer}"] = rng.standard_normal((len(accepted), 8, shape[1])).astype(dtype)
    return Case("HistoryCommit", {"accepted": ints(accepted), **inputs})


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
