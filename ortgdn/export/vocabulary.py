"""The token embedding and the output head, which may be one matrix."""

import onnx_ir as ir

from ortgdn.export.graph import Graph
from ortgdn.export.quantize import BLOCK_SIZE

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class Vocabulary:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        checkpoint, config = graph.checkpoint, graph.config
        shape = config.vocab_size, config.hidden_size
        self.embedding = self.head = checkpoint.matrix(_EMBEDDING, *shape)
        if _HEAD in checkpoint or not config.tied:
            self.head = checkpoint.matrix(_HEAD, *shape)
        # As in transformers, a head that was saved with other values is not tied after all.
        self.tied = self.head is self.embedding or (
            config.tied and self.head.equals(self.embedding)
        )
        name = "embed_tokens" if self.tied else "lm_head"
        self.weights = (
            graph.quantised(name, self.head)
            if graph.bits
            else (graph.parameter(f"{name}.weight", self.head),)
        )

    def embed(self, ids: ir.Value) -> ir.Value:
        graph = self.graph
        if not self.tied:
            table = graph.streamed(_EMBEDDING, self.embedding, graph.stored_type)
            return graph.cast(graph.op("Gather", table, ids), graph.stored_type, graph.dtype)
        if len(self.weights) == 1:
            return graph.op("Gather", self.weights[0], ids)
        codes, scales = self.weights
        blocks = graph.contrib(
            "GatherBlockQuantized",
            codes,
            ids,
            graph.unsqueeze(scales, 2),
            bits=graph.bits,
            block_size=BLOCK_SIZE,
            quantize_axis=2,
        )
        return graph.reshape(blocks, [0, 0, self.embedding.columns])

    def logits(self, x: ir.Value) -> ir.Value:
        if len(self.weights) == 1:
            return self.graph.product(x, self.weights[0])
        return self.graph.quantised_product(x, *self.weights, self.head)
