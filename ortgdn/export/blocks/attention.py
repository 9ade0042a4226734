"""Softmax attention."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from ortgdn.export.blocks.norm import Norm, rms_norm
from ortgdn.export.blocks.padding import Tokens
from ortgdn.export.graph import BATCH, TOTAL, Graph
from ortgdn.export.matrix import Matrix
from ortgdn.folder import PAST_NAMES, PRESENT_NAMES, ROTARY_TABLES
from ortgdn.graph.builder import typed
from ortgdn.schemas import CONTRIB_DOMAIN

_CACHES = ("key", "value")


class Attention:
    """Declares every layer's KV cache and the rotary tables that the layers share."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.config = graph, graph.config
        self.on_cuda = graph.options.device == "cuda"
        self.dtype = graph.cache_type
        past_length = ir.SymbolicDim("past_sequence_length")
        dims = [BATCH, self.config.kv_heads, past_length, self.config.head_size]
        self.pasts = {
            index: [graph.input(PAST_NAMES[kind] % index, self.dtype, dims) for kind in _CACHES]
            for index in self.config.attention_layers
        }
        self.any_cache = next((key for key, _ in self.pasts.values()), None)
        self.tables = [
            graph.streamed(name, self.config.rotary.table(function), self.dtype)
            if self.pasts and self.config.rotary.frequencies.size
            else None
            for name, function in zip(ROTARY_TABLES, (np.cos, np.sin), strict=True)
        ]

    def project(self, x: ir.Value, name: str, q: Matrix, k: Matrix, v: Matrix) -> ir.Value:
        """Packed q, k and v, with each head's channels in the order that the op rotates."""
        size, order = self.config.head_size, self.config.rotary.channel_order()
        q, k = (m.take(np.arange(m.rows).reshape(-1, size)[:, order]) for m in (q, k))
        return self.graph.linear(x, name, "input", q, k, v)

    def attend(
        self, index: int, qkv: ir.Value, tokens: Tokens, head_norms: Sequence[Norm] = ()
    ) -> ir.Value:
        """`[B, S, heads * head size]`. `head_norms` are those of each query and each key head."""
        graph, config, order = self.graph, self.config, self.config.rotary.channel_order()
        qkv = graph.cast(qkv, graph.dtype, self.dtype)
        gains = [graph.small(norm.name, norm.gain[order], self.dtype) for norm in head_norms]
        epsilon = head_norms[0].epsilon if head_norms else None
        # The CPU kernel cannot apply the head norms itself.
        apart = self._normalised(qkv, gains, epsilon) if epsilon and not self.on_cuda else []
        # Padding is attended like any token and cached past the row's end, where the next real
        # token overwrites it. Rows that the op skipped would be undefined, perhaps NaN.
        attended, *presents = graph.node(
            "GroupQueryAttention",
            *(apart or (qkv, None, None)),
            *self.pasts[index],
            tokens.last_position,
            tokens.mask_width,
            *self.tables,
            *[None] * 5,
            *(gains if gains and not apart else [None, None]),
            tokens.width,
            outputs=3,
            domain=CONTRIB_DOMAIN,
            num_heads=config.heads,
            kv_num_heads=config.kv_heads,
            do_rotary=int(self.tables[0] is not None),
            qk_norm_epsilon=epsilon,
        ).outputs
        for kind, present in zip(_CACHES, presents, strict=True):
            typed(present, self.dtype, [BATCH, config.kv_heads, TOTAL, config.head_size])
            graph.output(PRESENT_NAMES[kind] % index, present)
        return graph.cast(attended, self.dtype, graph.dtype)

    def _normalised(self, qkv: ir.Value, gains: list[ir.Value], epsilon: float) -> list[ir.Value]:
        graph, size = self.graph, self.config.head_size

        def by_head(x: ir.Value, heads: int, gain: ir.Value) -> ir.Value:
            normalised = rms_norm(graph, graph.reshape(x, [0, 0, heads, size]), gain, epsilon)
            return graph.reshape(normalised, [0, 0, heads * size])

        heads, kv_heads = self.config.heads, self.config.kv_heads
        q, k, v = graph.split(qkv, [heads * size, kv_heads * size, kv_heads * size])
        return [by_head(q, heads, gains[0]), by_head(k, kv_heads, gains[1]), v]
