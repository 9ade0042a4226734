"""Softmax attention."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgdn.export.blocks.norm import Norm, rms_norm
from ortgdn.export.blocks.padding import Tokens
from ortgdn.export.graph import BATCH, SEQUENCE, TOTAL, Graph
from ortgdn.export.matrix import Matrix
from ortgdn.folder import PAST_NAMES, PRESENT_NAMES, ROTARY_TABLES
from ortgdn.fusions.attention import LARGEST_HEAD, write_attention, write_stock_attention
from ortgdn.graph.builder import typed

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
        rotary = self.config.rotary
        rotates = self.pasts and rotary.frequencies.size
        self.tables = graph.tables(ROTARY_TABLES, rotary) if rotates else []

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
        # Padding is attended like any token and cached past the row's end, where the next real
        # token overwrites it. Rows that the op skipped would be undefined, perhaps NaN.
        rest = [*self.pasts[index], tokens.last_position, tokens.mask_width, *self.tables]
        attributes: dict[str, Any] = {
            "num_heads": config.heads,
            "kv_num_heads": config.kv_heads,
            "do_rotary": int(bool(self.tables)),
        }
        if self.on_cuda:
            node = write_stock_attention(
                graph,
                [qkv, None, None, *rest],
                tokens.width,
                gains,
                **attributes,
                qk_norm_epsilon=epsilon,
            )
        else:  # the CPU kernels cannot apply the head norms themselves
            inputs = [*self._apart(qkv, gains, epsilon), *rest]
            if graph.options.ops == "mixer" and config.head_size <= LARGEST_HEAD:
                node = write_attention(graph, graph.model, inputs, **attributes)
                typed(
                    node.outputs[0], self.dtype, [BATCH, SEQUENCE, config.heads * config.head_size]
                )
            else:
                node = write_stock_attention(graph, inputs, tokens.width, **attributes)
        attended, *presents = node.outputs
        for kind, present in zip(_CACHES, presents, strict=True):
            typed(present, self.dtype, [BATCH, config.kv_heads, TOTAL, config.head_size])
            graph.output(PRESENT_NAMES[kind] % index, present)
        return graph.cast(attended, self.dtype, graph.dtype)

    def _apart(self, qkv: ir.Value, gains: list[ir.Value], epsilon: float | None) -> list[ir.Value]:
        """q and k, normalised if they have `gains`, and v."""
        graph, size = self.graph, self.config.head_size
        counts = self.config.heads, self.config.kv_heads, self.config.kv_heads
        parts = list(graph.split(qkv, [count * size for count in counts]))
        for i, gain in enumerate(gains):
            assert epsilon is not None
            by_head = rms_norm(
                graph, graph.reshape(parts[i], [0, 0, counts[i], size]), gain, epsilon
            )
            parts[i] = graph.reshape(by_head, [0, 0, counts[i] * size])
        return parts
