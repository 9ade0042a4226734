"""DFlash drafters with random weights."""

import json
from pathlib import Path
from typing import Any

from ortgdn.export.checkpoint.shards import CONFIG_FILE
from ortgdn.export.drafters.dflash_config import DFlashConfig, read_config
from ortgdn.export.families import read_family
from ortgdn.export.synthetic import Shapes, attention_shapes, mlp_shapes, write_random_tensors

_PUBLISHED = {
    "architectures": ["DFlash2DraftModel"],
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention"] * 5,
    "sliding_window": 2048,
    "is_causal": False,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "rope_theta": 1e7,
    "block_size": 8,
    "conv_kernel_size": 2,
    "conv_group_size": 16,
    "selector_rank": 256,
    "selector_top_k": 16,
}
"""Qwen3.8-27B's DFlash2, less what follows from its target."""


def write_random_dflash(folder: Path, checkpoint: Path, **changes: Any) -> Path:
    """Write a drafter of the published size for `checkpoint`, with `changes` to its config."""
    family = read_family(checkpoint)
    target = family.config
    own = {
        "intermediate_size": family.text.integer("intermediate_size", 3 * target.hidden_size),
        "target_layer_ids": sorted({target.layers * (2 * i + 1) // 10 for i in range(5)}),
        "mask_token_id": target.vocab_size - 1,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG_FILE).write_text(json.dumps(_PUBLISHED | own | changes, indent=2))
    config = read_config(folder, target, [])
    write_random_tensors(folder, _shapes(config, target.hidden_size, target.vocab_size), seed=1)
    return folder


def _shapes(config: DFlashConfig, hidden: int, vocab_size: int) -> Shapes:
    settings = config.settings
    layer = mlp_shapes("mlp", hidden, settings.integer("intermediate_size"))
    layer |= {f"{name}_layernorm.weight": (hidden,) for name in ("input", "post_attention")}
    layer |= attention_shapes(hidden, config.heads, config.kv_heads, config.head_size, gated=False)
    shapes: Shapes = {"fc.weight": (hidden, len(config.taps) * hidden)}
    shapes |= dict.fromkeys(("hidden_norm.weight", "norm.weight"), (hidden,))
    if config.second:
        taps, rank = settings.integer("conv_kernel_size"), settings.integer("selector_rank")
        groups = hidden // settings.integer("conv_group_size")
        shapes["candidate_selector.hidden_projection.weight"] = (rank, hidden)
        for part in ("predecessor", "successor"):
            shapes[f"candidate_selector.{part}_codebook"] = (vocab_size, rank)
        for part in ("attention", "mlp"):
            layer[f"{part}_conv.base_kernel"] = (2, taps, hidden)
            layer[f"{part}_conv.kernel_projection.weight"] = (2 * taps * groups, hidden)
    for index in range(len(config.layers)):
        shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
    return shapes
