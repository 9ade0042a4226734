"""Softmax attention."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx_ir as ir

from ortgdn.export.blocks.indexed_attention import IndexerWeights, Indexing, project, select
from ortgdn.export.blocks.norm import Norm, norm_by_head
from ortgdn.export.blocks.padding import Tokens
from ortgdn.export.graph import BATCH, PAST, TOTAL, Graph
from ortgdn.export.matrix import LazyMatrix
from ortgdn.folder import PAST_NAMES, PRESENT_NAMES, ROTARY_TABLES
from ortgdn.fusions.attention.selection import selection_bias
from ortgdn.fusions.attention.stock import group_query_attention
from ortgdn.graph.builder import typed

_CACHES = ("key", "value")

Attend = Callable[[ir.Value, Sequence[Norm], ir.Value, Indexing | None], ir.Value]
"""Takes packed q, k and v, the query and key heads' norms, the output's gate, and any indexer."""


@dataclass(frozen=True)
class AttentionWeights:
    query: LazyMatrix
    key: LazyMatrix
    value: LazyMatrix
    gate: LazyMatrix
    head_norms: Sequence[Norm]
    indexer: IndexerWeights | None = None


def gated_attention(
    graph: Graph, name: str, x: ir.Value, weights: AttentionWeights, attend: Attend
) -> ir.Value:
    """All before the output projection. Heads get their channels in the order that is rotated."""
    rotary = graph.config.rotary
    q, k = map(rotary.reordered, (weights.query, weights.key))
    qkv = graph.linear(x, f"{name}.qkv_proj", "input", q, k, weights.value)
    gate = graph.linear(x, f"{name}.gate_proj", "input", weights.gate)
    norms = [replace(norm, gain=norm.gain[rotary.channel_order()]) for norm in weights.head_norms]
    indexing = project(graph, f"{name}.indexer", x, weights.indexer) if weights.indexer else None
    return attend(qkv, norms, gate, indexing)


class Attention:
    """Writes stock nodes, for the attention pass to fuse, with their caches and rotary tables."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.config = graph, graph.config
        self.on_cuda = graph.options.device == "cuda"
        self.dtype = graph.cache_type
        dims = [BATCH, self.config.kv_heads, PAST, self.config.head_size]
        self.pasts = {
            index: [graph.input(PAST_NAMES[kind] % index, self.dtype, dims) for kind in _CACHES]
            for index in self.config.attention_layers
        }
        self.any_cache = next((key for key, _ in self.pasts.values()), None)
        self.tables = graph.tables(ROTARY_TABLES, self.config.rotary) if self.pasts else []

    def attend(
        self,
        index: int,
        tokens: Tokens,
        qkv: ir.Value,
        head_norms: Sequence[Norm] = (),
        gate: ir.Value | None = None,
        indexing: Indexing | None = None,
    ) -> ir.Value:
        """`[B, S, heads * head size]`."""
        graph, config = self.graph, self.config
        qkv = graph.cast(qkv, graph.dtype, self.dtype)
        gains = [graph.small(norm.name, norm.gain, self.dtype) for norm in head_norms]
        epsilon = head_norms[0].epsilon if head_norms else None
        # Padding is attended like any token and cached past the row's end, where the next real
        # token overwrites it. Rows that the op skipped would be undefined, perhaps NaN.
        rest: list[ir.Value | None]
        rest = [*self.pasts[index], tokens.last_position, tokens.mask_width, *self.tables]
        if indexing:
            selection = select(graph, index, indexing, tokens, self.tables)
            rest += [None, selection_bias(graph, selection, tokens.mask_width, self.dtype)]
        options: dict[str, Any] = {
            "num_heads": config.heads,
            "kv_num_heads": config.kv_heads,
            "do_rotary": 1,
        }
        if self.on_cuda:
            inputs = [qkv, None, None, *rest]
            options |= {"gains": gains, "qk_norm_epsilon": epsilon}
        else:  # the CPU kernel cannot apply the head norms itself
            inputs = [*self._apart(qkv, gains, epsilon), *rest]
        node = group_query_attention(graph, inputs, widths=tokens.width, **options)
        config.rotary.sections.note_on(node)
        attended, *presents = node.outputs
        for kind, present in zip(_CACHES, presents, strict=True):
            typed(present, self.dtype, [BATCH, config.kv_heads, TOTAL, config.head_size])
            graph.output(PRESENT_NAMES[kind] % index, present)
        attended = graph.cast(attended, self.dtype, graph.dtype)
        return graph.op("Mul", attended, graph.op("Sigmoid", gate)) if gate else attended

    def _apart(self, qkv: ir.Value, gains: list[ir.Value], epsilon: float | None) -> list[ir.Value]:
        """q and k, normalised if they have `gains`, and v."""
        graph, size = self.graph, self.config.head_size
        counts = self.config.heads, self.config.kv_heads, self.config.kv_heads
        parts = list(graph.split(qkv, [count * size for count in counts]))
        for i, gain in enumerate(gains):
            assert epsilon is not None
            parts[i] = norm_by_head(graph, parts[i], counts[i], size, gain, epsilon)
        return parts
