"""Checkpoints with an MTP head, DFlash drafters, and the drafts that an engine verifies."""

import numpy as np
import safetensors.numpy

from ortgdn.bench.random_drafter import write_random_dflash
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


def random_dflash(folder, checkpoint, second):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"head_dim": 32, "block_size": 6, "conv_kernel_size": 3, "selector_rank": 8}
    kind = ["DFlash2DraftModel" if second else "DFlashDraftModel"]
    layers = {"layer_types": ["sliding_attention"], "sliding_window": 20}
    return write_random_dflash(folder, checkpoint, architectures=kind, **sizes, **layers)


def drafts_of(engine, prompts, **options):
    """Run the prompts together. For each: its request, and its drafts by the new tokens known."""
    drafts = {engine.add(prompt, stop_tokens=(), **options): {} for prompt in prompts}
    launch = engine.runner.launch

    def spy(batch):
        for piece in batch.pieces:
            if piece.draft.tokens:
                drafts[piece.seat.request][len(piece.seat.request.new_tokens)] = piece.draft.tokens
        return launch(batch)

    engine.runner.launch = spy
    finish(engine)
    del engine.runner.launch
    return list(drafts.items())
