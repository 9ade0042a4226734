"""A checkpoint's multi-token prediction head: one attention layer that drafts a token a run."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from ortgdn.export.blocks.attention import gated_attention
from ortgdn.export.blocks.indexed_attention import Indexing
from ortgdn.export.blocks.norm import Norm, add_and_norm, normalised, rms_norm
from ortgdn.export.blocks.vocabulary import Vocabulary
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.drafters.packed import PackedGraph
from ortgdn.export.families.qwen import Qwen
from ortgdn.folder import ROTARY_TABLES
from ortgdn.fusions.attention.layer import Heads
from ortgdn.graph.builder import typed

_LAYER = "mtp.layers.0"


def has_head(checkpoint: Checkpoint) -> bool:
    return f"{_LAYER}.self_attn.q_proj.weight" in checkpoint


def build_head(
    graph: PackedGraph, family: Qwen, checkpoint: Checkpoint, vocabulary: Vocabulary
) -> None:
    """A row takes a token and the hidden state before it, and guesses the token after it.

    That state is the target's where `stage` is 0, and this graph's own `hidden` where it is 1. Each
    comes without its final norm.
    """
    config, size = family.config, family.config.hidden_size

    def norm(name: str) -> Norm:
        return family.norm(checkpoint, name, size)

    final, own = norm("norm"), norm("mtp.norm")
    gains = graph.small("mtp.final_norms", np.stack([final.gain, own.gain]))
    gain = graph.reshape(graph.op("Gather", gains, graph.given("stage")), [-1])
    hidden = rms_norm(graph, graph.hidden(config.layers - 1), gain, final.epsilon)
    ids = graph.op("Gather", graph.given("candidates"), graph.unsqueeze(graph.given("places"), 0))
    joined = graph.op(
        "Concat",
        normalised(graph, vocabulary.embed(ids), norm("mtp.pre_fc_norm_embedding")),
        normalised(graph, hidden, norm("mtp.pre_fc_norm_hidden")),
        axis=-1,
    )
    residual = graph.linear(
        joined, "mtp.fc", "output", checkpoint.matrix("mtp.fc.weight", size, 2 * size)
    )

    x = normalised(graph, residual, norm(f"{_LAYER}.input_layernorm"))
    name = f"{_LAYER}.self_attn"
    weights = family.attention_weights(checkpoint, name)
    attended = gated_attention(graph, name, x, weights, partial(_attend, graph))
    rows = graph.advanced("rows")
    residual, attended = (graph.op("Gather", value, rows, axis=1) for value in (residual, attended))
    x = family.attention_output(checkpoint, graph, name, attended)
    x, residual = add_and_norm(graph, residual, x, norm(f"{_LAYER}.post_attention_layernorm"))
    routed = f"{_LAYER}.mlp.gate.weight" in checkpoint
    routings = filter(None, map(family.routing, range(config.layers) if routed else ()))
    x = family.feed_forward(checkpoint, graph, next(routings, None), f"{_LAYER}.mlp", x)
    x, residual = add_and_norm(graph, residual, x, own)
    graph.output("hidden", typed(residual, graph.dtype, [1, None, size]))
    graph.guess(vocabulary.logits(x), graph.advanced("positions"))


def _attend(
    graph: PackedGraph,
    qkv: ir.Value,
    head_norms: Sequence[Norm],
    gate: ir.Value,
    indexing: Indexing | None,
) -> ir.Value:
    config = graph.config
    columns = 0, config.heads, config.heads + config.kv_heads
    return graph.attend(
        [*(Heads(qkv, heads * config.head_size) for heads in columns), Heads(gate)],
        head_norms,
        graph.rotation(ROTARY_TABLES, config.rotary),
        graph.advanced("past_lengths"),
        (config.heads, config.kv_heads),
        indexing,
    )
