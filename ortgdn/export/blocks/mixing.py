"""What a family's layers share: the caches, the padding, and the choice of tokens for logits."""

from collections.abc import Sequence

import onnx_ir as ir

from ortgdn.export.blocks.attention import Attention
from ortgdn.export.blocks.indexed_attention import Indexing
from ortgdn.export.blocks.linear_attention import DeltaWeights, LayerWriter, linear_attention
from ortgdn.export.blocks.norm import Norm
from ortgdn.export.blocks.padding import read_mask
from ortgdn.export.graph import Graph
from ortgdn.graph.builder import END
from ortgdn.graph.dtypes import INT32


class Mixing:
    """The blocks in which tokens meet. All others work on each token alone."""

    def __init__(self, graph: Graph, ids: ir.Value, mask: ir.Value, write: LayerWriter) -> None:
        self.graph, self.attention, self._write = graph, Attention(graph), write
        self.tokens = read_mask(graph, ids, mask, self.attention.any_cache)

    def attend(
        self,
        index: int,
        qkv: ir.Value,
        head_norms: Sequence[Norm] = (),
        gate: ir.Value | None = None,
        indexing: Indexing | None = None,
    ) -> ir.Value:
        return self.attention.attend(index, self.tokens, qkv, head_norms, gate, indexing)

    def delta(self, index: int, name: str, x: ir.Value, weights: DeltaWeights) -> ir.Value:
        lengths = self.tokens.lengths
        return linear_attention(self.graph, index, name, x, weights, lengths, self._write)

    def finish(self, x: ir.Value) -> ir.Value:
        """Of the residual `x`, the tokens that get logits. None may be mixed after this."""
        graph, tokens, drafts = self.graph, self.tokens, self.graph.options.draft_tokens
        columns = tokens.places
        if graph.options.logits == "last":
            offsets = graph.constant(range(-drafts - 1, 0), INT32)
            columns = graph.op("Add", graph.unsqueeze(tokens.lengths, 1), offsets)
            if drafts:  # no more columns than the step has tokens
                start = graph.op("Neg", graph.dim(tokens.places, 1))
                ends, axes = graph.constant([END]), graph.constant([1])
                columns = graph.op("Slice", columns, start, ends, axes)
        width = graph.constant([1, 1, graph.config.residual_size])
        wanted = graph.op("Expand", graph.unsqueeze(columns, 2), width)
        return graph.op("GatherElements", x, wanted, axis=1)
