"""Checkpoints with an MTP head, DFlash drafters, and the drafts that an engine verifies."""

import json

import numpy as np
import safetensors.numpy

from support.engines import finish


def add_tensors(folder, tensors):
    file = folder / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(file) | tensors, file)
    return folder


def add_random_mtp(folder):
    """The head's layer has the tensors of the checkpoint's last, which must be attention."""
    tensors, rng = (
        safetensors.numpy.load_file(folder / "model.safetensors"),
        np.random.default_rng(1),
    )
    last = next(name for name in tensors if "q_norm" in name).partition("self_attn")[0]
    shapes = {n.replace(last, "mtp.layers.0."): x.shape for n, x in tensors.items() if last in n}
    size = shapes["mtp.layers.0.input_layernorm.weight"][0]
    for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        shapes[f"mtp.{name}.weight"] = (size,)
    shapes["mtp.fc.weight"] = (size, 2 * size)
    return add_tensors(folder, {n: rng.normal(0, 0.1, s).astype("f") for n, s in shapes.items()})


def random_dflash(folder, second, **changes):
    """A drafter for `random_checkpoint`."""
    own = {"block_size": 6, "mask_token_id": 263, "target_layer_ids": [2, 0]}
    own |= {"conv_kernel_size": 3, "conv_group_size": 16, "selector_rank": 8, "selector_top_k": 4}
    config = {
        "architectures": ["DFlash2DraftModel" if second else "DFlashDraftModel"],
        "dflash_config": own,
        "hidden_size": 64,
        "vocab_size": 264,
        "num_target_layers": 4,
        "num_hidden_layers": 1,
        "intermediate_size": 32,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "layer_types": ["sliding_attention"],
        "sliding_window": 20,
    }
    shapes = {"fc": (64, 128), "hidden_norm": 64, "norm": 64}
    layer = {"input_layernorm": 64, "post_attention_layernorm": 64, "mlp.down_proj": (64, 32)}
    layer |= {f"mlp.{part}_proj": (32, 64) for part in ("gate", "up")}
    layer |= {f"self_attn.{part}_proj": (64 if part in "qo" else 32, 64) for part in "qkvo"}
    layer |= {f"self_attn.{part}_norm": 32 for part in "qk"}
    shapes = {
        f"{n}.weight": s
        for n, s in (shapes | {f"layers.0.{n}": s for n, s in layer.items()}).items()
    }
    if second:
        shapes["candidate_selector.hidden_projection.weight"] = (8, 64)
        for conv, book in (("attention", "predecessor"), ("mlp", "successor")):
            shapes[f"layers.0.{conv}_conv.base_kernel"] = (2, 3, 64)
            shapes[f"layers.0.{conv}_conv.kernel_projection.weight"] = (24, 64)
            shapes[f"candidate_selector.{book}_codebook"] = (264, 8)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | changes))
    rng = np.random.default_rng(2)
    tensors = {name: rng.normal(0, 0.3, shape).astype("f") for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


def drafts_of(engine, prompts, **options):
    """Run the prompts together. For each: its request, and its drafts by the new tokens known."""
    drafts = {engine.add(prompt, stop_tokens=(), **options): {} for prompt in prompts}
    run = engine.runner.run

    def spy(copies, pieces, guesses):
        for piece in pieces:
            if piece.draft.tokens:
                drafts[piece.seat.request][len(piece.seat.request.new_tokens)] = piece.draft.tokens
        return run(copies, pieces, guesses)

    engine.runner.run = spy
    finish(engine)
    del engine.runner.run
    return list(drafts.items())
