"""The whole model as one graph, for any batch, length and past."""

from collections.abc import Container

import onnx_ir as ir

from ortgdn.export.blocks.linear_attention import LayerWriter, write_mixer
from ortgdn.export.blocks.mixing import Mixing
from ortgdn.export.blocks.vocabulary import Tables, Vocabulary
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.drafters.build import Drafters
from ortgdn.export.families.family import Family
from ortgdn.export.graph import BATCH, SEQUENCE, TOTAL, Graph
from ortgdn.export.options import ExportOptions
from ortgdn.export.quantize.recipe import MOST_BITS_A_WEIGHT, Calibrated, Recipe
from ortgdn.folder import VERIFY_LOGITS
from ortgdn.graph.builder import END, typed


def build_decoder(
    family: Family,
    checkpoint: Checkpoint,
    options: ExportOptions,
    write_layer: LayerWriter = write_mixer,
    drafters: Drafters | None = None,
    calibrated: Calibrated | None = None,
) -> tuple[ir.Model, float]:
    """The model, and its bits a weight. Large weights stay in the checkpoint until it is saved."""
    tables = family.vocabulary(checkpoint)
    if calibrated:
        graph = write_graph(family, checkpoint, tables, options, Recipe(options, calibrated))
    else:
        graph = write_with_spent_bits(family, checkpoint, tables, options, write_layer)
    if drafters:
        drafters.build(graph, family, checkpoint, tables)
    family.notes += [*checkpoint.finish(family.skipped), *sorted(graph.notes)]
    if (lost := checkpoint.integer_count - graph.kept_integers) > 0:
        family.notes.append(
            f"dequantised {lost:,} of the release's integer weights, which an adapter changes or "
            "no op takes (an embedding, uneven groups, or experts in act-order or of mixed bits)"
        )
    if (lost := checkpoint.fp8_count - graph.kept_fp8) > 0:
        family.notes.append(
            f"dequantised {lost:,} of the release's FP8 weights, which an adapter changes or no op "
            "takes (an embedding, a router, a gate, or a part of a tile)"
            if graph.keeps_fp8
            else "dequantised the FP8 weights"
        )
    return graph.model, _weight_bits(graph) / graph.weight_count


def write_graph(
    family: Family,
    checkpoint: Checkpoint,
    tables: Tables,
    options: ExportOptions,
    recipe: Recipe,
    write_layer: LayerWriter = write_mixer,
) -> Graph:
    graph = Graph(family.config, options, recipe)
    ids = graph.input("input_ids", ir.DataType.INT64, [BATCH, SEQUENCE])
    mask = graph.input("attention_mask", ir.DataType.INT64, [BATCH, TOTAL])
    vocabulary = Vocabulary(graph, *tables)
    mixing = Mixing(graph, ids, mask, write_layer)
    hidden = family.layers(checkpoint, mixing, vocabulary.embed(mixing.tokens.ids))
    _declare_logits(graph, vocabulary.logits(hidden))
    return graph


def write_with_spent_bits(
    family: Family,
    checkpoint: Checkpoint,
    tables: Tables,
    options: ExportOptions,
    write_layer: LayerWriter = write_mixer,
) -> Graph:
    """The graph of a recipe that knows nothing of the model but its sizes."""
    recipe = Recipe(options)
    graph = write_graph(family, checkpoint, tables, options, recipe, write_layer)
    if not recipe.searches:
        return graph
    spare = MOST_BITS_A_WEIGHT * graph.weight_count - _weight_bits(graph)
    recipe.spend(spare, graph.stored_type.bitwidth)
    return write_graph(family, checkpoint, tables, options, recipe, write_layer)


def count_operations(model: ir.Model) -> int:
    return sum(node.op_type != "Constant" for node in model.graph)


def weight_bytes(model: ir.Model, without: Container[str] = ()) -> int:
    values = model.graph.initializers.items()
    return sum(v.const_value.nbytes for name, v in values if v.const_value and name not in without)


def _weight_bits(graph: Graph) -> int:
    return 8 * weight_bytes(graph.model, without=graph.uncounted)


def _declare_logits(graph: Graph, logits: ir.Value) -> None:
    options, vocab_size = graph.options, graph.config.vocab_size
    if options.logits == "last" and options.draft_tokens:
        dims = [BATCH, ir.SymbolicDim("verify_length"), vocab_size]
        graph.output(VERIFY_LOGITS, typed(logits, graph.dtype, dims))
        logits = graph.slice(logits, -1, END, axis=1)
    logits.name = "logits"
    typed(logits, graph.dtype, [BATCH, 1 if options.logits == "last" else SEQUENCE, vocab_size])
    graph.model.graph.outputs.insert(0, logits)
