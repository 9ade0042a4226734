"""A checkpoint's multi-token prediction head: one attention layer that drafts a token a run."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from ortgdn.export.blocks.norm import Norm, add_and_norm, normalised, rms_norm
from ortgdn.export.blocks.vocabulary import Vocabulary
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.drafters.packed import PackedGraph
from ortgdn.export.families.qwen import Qwen
from ortgdn.folder import ROTARY_TABLES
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
    attended = _attention(graph, family, checkpoint, x)
    rows = graph.advanced("rows")
    residual, attended = (graph.op("Gather", value, rows, axis=1) for value in (residual, attended))
    output = checkpoint.matrix(
        f"{_LAYER}.self_attn.o_proj.weight", size, config.heads * config.head_size
    )
    x = graph.linear(attended, f"{_LAYER}.self_attn.o_proj", "output", output)
    x, residual = add_and_norm(graph, residual, x, norm(f"{_LAYER}.post_attention_layernorm"))
    routed = f"{_LAYER}.mlp.gate.weight" in checkpoint
    routings = filter(None, map(family.routing, range(config.layers) if routed else ()))
    x = family.feed_forward(checkpoint, graph, next(routings, None), f"{_LAYER}.mlp", x)
    x, residual = add_and_norm(graph, residual, x, own)
    graph.output("hidden", typed(residual, graph.dtype, [1, None, size]))
    graph.guess(vocabulary.logits(x), graph.advanced("positions"))


def _attention(graph: PackedGraph, family: Qwen, checkpoint: Checkpoint, x: ir.Value) -> ir.Value:
    """Heads have their channels in the order of the target's rotary tables."""
    config, name = family.config, f"{_LAYER}.self_attn"
    size, order = config.head_size, config.rotary.channel_order()
    q, k, v = family.attention_inputs(checkpoint, name)
    queries, keys = np.arange(q.rows).reshape(-1, 2, size), np.arange(k.rows).reshape(-1, size)
    queries[:, 0] = queries[:, 0, order]
    packed = graph.linear(
        x, f"{name}.qkv_proj", "input", q.take(queries), k.take(keys[:, order]), v
    )
    norms = (family.norm(checkpoint, f"{name}.{part}_norm", size) for part in "qk")
    return graph.attend(
        [packed] * 4,
        [replace(norm, gain=norm.gain[order]) for norm in norms],
        graph.tables(ROTARY_TABLES, config.rotary),
        graph.advanced("past_lengths"),
        config.kv_heads,
        num_heads=config.heads,
        query_stride=2 * size,
        gate_column=size,
        key_column=q.rows,
        value_column=q.rows + k.rows,
    )
