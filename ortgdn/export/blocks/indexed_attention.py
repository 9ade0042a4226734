"""The indexer, which chooses the blocks of keys that attention reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from ortgdn.export.blocks.norm import Norm
from ortgdn.export.blocks.padding import Tokens
from ortgdn.export.graph import BATCH, PAST, TOTAL, Graph
from ortgdn.export.matrix import LazyMatrix
from ortgdn.folder import INDEX_NAMES
from ortgdn.fusions.indexer.layer import Indexer
from ortgdn.fusions.indexer.plain import PlainIndexer
from ortgdn.graph.builder import typed
from ortgdn.graph.dtypes import FLOAT


@dataclass(frozen=True)
class IndexerWeights:
    layer: Indexer
    projection: LazyMatrix
    """The rows of the query heads, and then of the key."""
    head_norms: Sequence[Norm]


@dataclass(frozen=True)
class Indexing:
    """An indexer, with the inputs that its padded and its packed form share."""

    layer: Indexer
    inputs: Mapping[str, ir.Value]


def project(graph: Graph, name: str, x: ir.Value, weights: IndexerWeights) -> Indexing:
    """Heads get their channels in the order that is rotated."""
    rotary = replace(graph.config.rotary, head_size=weights.layer.head_size)
    matrix, order = rotary.reordered(weights.projection), rotary.channel_order()
    inputs = {"projection": graph.linear(x, f"{name}.index_qk_proj", "exact", matrix)}
    for port, norm in zip(("query_gain", "key_gain"), weights.head_norms, strict=True):
        inputs[port] = graph.small(norm.name, norm.gain[order], FLOAT)
    return Indexing(weights.layer, inputs)


def select(
    graph: Graph, index: int, indexing: Indexing, tokens: Tokens, tables: Sequence[ir.Value]
) -> ir.Value:
    """Each token's keys. It writes standard nodes, for the indexer pass to fuse."""
    (past, present), size = INDEX_NAMES, indexing.layer.head_size
    dims = [BATCH, 1, PAST, size]
    given = {
        **indexing.inputs,
        **dict(zip(("cos", "sin"), tables, strict=True)),
        "past_key": graph.input(past % index, graph.dtype, dims),
        "seqlens_k": tokens.last_position,
        "total_sequence_length": tokens.mask_width,
    }
    plain = PlainIndexer(indexing.layer, graph.dtype, graph.config.rotary.pairs)
    selection, cache = plain.write(graph, given)
    graph.output(present % index, typed(cache, graph.dtype, [BATCH, 1, TOTAL, size]))
    return selection
