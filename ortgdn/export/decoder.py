"""The whole model as one graph, for any batch, length and past."""

import onnx_ir as ir

from ortgdn.export.attention import Attention
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.config import ModelConfig
from ortgdn.export.feed_forward import feed_forward
from ortgdn.export.graph import BATCH, SEQUENCE, TOTAL, Graph
from ortgdn.export.linear_attention import LayerWriter, linear_attention, write_fused
from ortgdn.export.options import ExportOptions
from ortgdn.export.padding import INT32, Tokens, read_mask
from ortgdn.export.vocabulary import Vocabulary
from ortgdn.folder import VERIFY_LOGITS
from ortgdn.fusions.builder import END, typed
from ortgdn.schemas import CONTRIB_DOMAIN


def build_decoder(
    checkpoint: Checkpoint,
    config: ModelConfig,
    options: ExportOptions,
    write_layer: LayerWriter = write_fused,
) -> ir.Model:
    """The large weights stay in the checkpoint until the model is saved."""
    graph = Graph(checkpoint, config, options)
    ids = graph.input("input_ids", ir.DataType.INT64, [BATCH, SEQUENCE])
    mask = graph.input("attention_mask", ir.DataType.INT64, [BATCH, TOTAL])
    vocabulary, attention = Vocabulary(graph), Attention(graph)
    tokens = read_mask(graph, ids, mask, attention.any_cache)

    residual = vocabulary.embed(tokens.ids)
    x = graph.rms_norm(residual, _gain(graph, "layers.0.input_layernorm"))
    for index in range(config.layers):
        if index in config.attention_layers:
            x = attention.layer(index, x, tokens)
        else:
            x = linear_attention(graph, index, x, tokens.lengths, write_layer)
        next_norm = f"layers.{index + 1}.input_layernorm"
        if index == config.layers - 1:
            # Nothing from here on mixes tokens, so those without logits can go.
            wanted = _wanted_tokens(graph, tokens)
            residual, x = (graph.op("GatherElements", v, wanted, axis=1) for v in (residual, x))
            next_norm = "norm"
        x, residual = _add_and_norm(graph, residual, x, f"layers.{index}.post_attention_layernorm")
        x, residual = _add_and_norm(graph, residual, feed_forward(graph, index, x), next_norm)
    _declare_logits(graph, vocabulary.logits(x))
    checkpoint.refuse_unread()
    return graph.model


def count_operations(model: ir.Model) -> int:
    return sum(node.op_type != "Constant" for node in model.graph)


def _gain(graph: Graph, name: str) -> ir.Value:
    return graph.small(name, graph.norm_gain(name, graph.config.hidden_size))


def _add_and_norm(
    graph: Graph, residual: ir.Value, x: ir.Value, name: str
) -> tuple[ir.Value, ir.Value]:
    """The normalised sum, and the sum."""
    normalised, mean, deviation, total = graph.node(
        "SkipSimplifiedLayerNormalization",
        residual,
        x,
        _gain(graph, name),
        outputs=4,
        domain=CONTRIB_DOMAIN,
        epsilon=graph.config.norm_epsilon,
    ).outputs
    mean.name = deviation.name = ""
    return normalised, total


def _wanted_tokens(graph: Graph, tokens: Tokens) -> ir.Value:
    """The columns of `tokens.ids` that get logits, repeated along the hidden axis."""
    drafts = graph.options.draft_tokens
    columns = tokens.places
    if graph.options.logits == "last":
        offsets = graph.constant(range(-drafts - 1, 0), INT32)
        columns = graph.op("Add", graph.unsqueeze(tokens.lengths, 1), offsets)
        if drafts:  # no more columns than the step has tokens
            start = graph.op("Neg", graph.dim(tokens.places, 1))
            columns = graph.op("Slice", columns, start, graph.constant([END]), graph.constant([1]))
    hidden = graph.constant([1, 1, graph.config.hidden_size])
    return graph.op("Expand", graph.unsqueeze(columns, 2), hidden)


def _declare_logits(graph: Graph, logits: ir.Value) -> None:
    options, vocab_size = graph.options, graph.config.vocab_size
    if options.logits == "last" and options.draft_tokens:
        dims = [BATCH, ir.SymbolicDim("verify_length"), vocab_size]
        graph.output(VERIFY_LOGITS, typed(logits, graph.dtype, dims))
        logits = graph.slice(logits, -1, END, axis=1)
    logits.name = "logits"
    typed(logits, graph.dtype, [BATCH, 1 if options.logits == "last" else SEQUENCE, vocab_size])
    graph.model.graph.outputs.insert(0, logits)
