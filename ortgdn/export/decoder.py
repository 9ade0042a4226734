"""The whole model as one graph, for any batch, length and past."""

import onnx_ir as ir

from ortgdn.export.blocks.linear_attention import LayerWriter, write_mixer
from ortgdn.export.blocks.mixing import Mixing
from ortgdn.export.blocks.vocabulary import Vocabulary
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.drafters.build import Drafters
from ortgdn.export.families.family import Family
from ortgdn.export.graph import BATCH, SEQUENCE, TOTAL, Graph
from ortgdn.export.options import ExportOptions
from ortgdn.export.quantize.recipe import MOST_BITS_A_WEIGHT, Recipe
from ortgdn.folder import VERIFY_LOGITS
from ortgdn.graph.builder import END, typed


def build_decoder(
    family: Family,
    checkpoint: Checkpoint,
    options: ExportOptions,
    write_layer: LayerWriter = write_mixer,
    drafters: Drafters | None = None,
) -> tuple[ir.Model, float]:
    """The model, and its bits a weight. Large weights stay in the checkpoint until it is saved."""
    embedding, head = family.vocabulary(checkpoint)
    recipe = Recipe(options)

    def build() -> Graph:
        graph = Graph(family.config, options, recipe)
        ids = graph.input("input_ids", ir.DataType.INT64, [BATCH, SEQUENCE])
        mask = graph.input("attention_mask", ir.DataType.INT64, [BATCH, TOTAL])
        vocabulary = Vocabulary(graph, embedding, head)
        mixing = Mixing(graph, ids, mask, write_layer)
        hidden = family.layers(checkpoint, mixing, vocabulary.embed(mixing.tokens.ids))
        _declare_logits(graph, vocabulary.logits(hidden))
        return graph

    graph = build()
    if recipe.searches:  # only now are all the sizes known
        spare = MOST_BITS_A_WEIGHT * graph.weight_count - _weight_bits(graph)
        recipe.spend(spare, graph.stored_type.bitwidth)
        graph = build()
    if drafters:
        drafters.build(graph, family, checkpoint, (embedding, head))
    family.notes += [*checkpoint.finish(family.skipped), *sorted(graph.notes)]
    if (lost := checkpoint.integer_count - graph.kept_integers) > 0:
        family.notes.append(
            f"dequantised {lost:,} of the release's integer weights, which an adapter changes or "
            "no op takes (an embedding, uneven groups, or experts in act-order or of mixed bits)"
        )
    return graph.model, _weight_bits(graph) / graph.weight_count


def count_operations(model: ir.Model) -> int:
    return sum(node.op_type != "Constant" for node in model.graph)


def _weight_bits(graph: Graph) -> int:
    values = graph.model.graph.initializers
    weights = (values[name].const_value for name in values.keys() - graph.uncounted)
    return 8 * sum(tensor.nbytes for tensor in weights if tensor is not None)


def _declare_logits(graph: Graph, logits: ir.Value) -> None:
    options, vocab_size = graph.options, graph.config.vocab_size
    if options.logits == "last" and options.draft_tokens:
        dims = [BATCH, ir.SymbolicDim("verify_length"), vocab_size]
        graph.output(VERIFY_LOGITS, typed(logits, graph.dtype, dims))
        logits = graph.slice(logits, -1, END, axis=1)
    logits.name = "logits"
    typed(logits, graph.dtype, [BATCH, 1 if options.logits == "last" else SEQUENCE, vocab_size])
    graph.model.graph.outputs.insert(0, logits)
