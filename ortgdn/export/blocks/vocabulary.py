"""The token embedding and the output head, which may be one matrix."""

import onnx_ir as ir

from ortgdn.export.graph import Graph
from ortgdn.export.matrix import LazyMatrix

Tables = tuple[LazyMatrix, LazyMatrix | None]
"""The embedding, and the head unless it is the same matrix."""


class Vocabulary:
    def __init__(self, graph: Graph, embedding: LazyMatrix, head: LazyMatrix | None) -> None:
        """Without a `head`, the embedding is that too."""
        self._graph, self._head = graph, head
        self._table = graph.matrix("embed_tokens", embedding, "embedding" if head else "tied head")

    def embed(self, ids: ir.Value) -> ir.Value:
        graph, table = self._graph, self._table
        if isinstance(table, ir.Value):
            if graph.transposes and not self._head:
                rows = graph.op("Transpose", graph.op("Gather", table, ids, axis=1), perm=[1, 2, 0])
            else:
                rows = graph.op("Gather", table, ids)
            return graph.widened(rows, like=table)
        blocks = graph.contrib(
            "GatherBlockQuantized",
            table.codes,
            ids,
            graph.unsqueeze(table.scales, 2),
            bits=table.scheme.bits,
            block_size=table.scheme.block,
            quantize_axis=2,
        )
        return graph.reshape(blocks, [0, 0, graph.config.hidden_size])

    def logits(self, x: ir.Value) -> ir.Value:
        self._graph.head_input = x
        if self._head:
            return self._graph.linear(x, "lm_head", "head", self._head)
        return self._graph.product(x, self._table)
