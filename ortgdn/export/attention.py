"""The gated softmax-attention layers."""

import numpy as np
import onnx_ir as ir

from ortgdn.export.graph import BATCH, FLOAT, TOTAL, Graph
from ortgdn.export.matrix import Matrix, stack
from ortgdn.export.padding import Tokens
from ortgdn.folder import PAST_NAMES, PRESENT_NAMES, ROTARY_TABLES
from ortgdn.fusions.builder import typed
from ortgdn.schemas import CONTRIB_DOMAIN

_CACHES = ("key", "value")


class Attention:
    """Declares every layer's KV cache and the rotary tables that the layers share."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.config = graph, graph.config
        self.on_cuda = graph.options.device == "cuda"
        # The CUDA provider has no float32 GroupQueryAttention.
        self.dtype = ir.DataType.FLOAT16 if self.on_cuda and graph.dtype == FLOAT else graph.dtype
        past_length = ir.SymbolicDim("past_sequence_length")
        dims = [BATCH, self.config.kv_heads, past_length, self.config.head_size]
        self.pasts = {
            index: [graph.input(PAST_NAMES[kind] % index, self.dtype, dims) for kind in _CACHES]
            for index in self.config.attention_layers
        }
        self.any_cache = next((key for key, _ in self.pasts.values()), None)
        self.tables = [
            graph.streamed(name, self.config.rotary.table(function), self.dtype)
            for name, function in zip(ROTARY_TABLES, (np.cos, np.sin), strict=True)
            if self.pasts
        ]

    def layer(self, index: int, x: ir.Value, tokens: Tokens) -> ir.Value:
        graph, config, name = self.graph, self.config, f"layers.{index}.self_attn"
        qkv_weight, gate_weight = self._weights(name)
        qkv = graph.cast(graph.linear(x, f"{name}.qkv_proj", qkv_weight), graph.dtype, self.dtype)
        order = config.rotary.channel_order()
        gains = [
            graph.small(norm, graph.norm_gain(norm, config.head_size)[order], self.dtype)
            for norm in (f"{name}.q_norm", f"{name}.k_norm")
        ]
        # Padding is attended like any token and cached past the row's end, where the next real
        # token overwrites it. Rows that the op skipped would be undefined, perhaps NaN.
        attended, *presents = graph.node(
            "GroupQueryAttention",
            *([qkv, None, None] if self.on_cuda else self._normalised(qkv, *gains)),
            *self.pasts[index],
            tokens.last_position,
            tokens.mask_width,
            *self.tables,
            *[None] * 5,
            *(gains if self.on_cuda else [None, None]),
            tokens.width,
            outputs=3,
            domain=CONTRIB_DOMAIN,
            num_heads=config.heads,
            kv_num_heads=config.kv_heads,
            do_rotary=1,
            qk_norm_epsilon=config.norm_epsilon,
        ).outputs
        for kind, present in zip(_CACHES, presents, strict=True):
            typed(present, self.dtype, [BATCH, config.kv_heads, TOTAL, config.head_size])
            graph.output(PRESENT_NAMES[kind] % index, present)
        gate = graph.op("Sigmoid", graph.linear(x, f"{name}.gate_proj", gate_weight))
        gated = graph.op("Mul", graph.cast(attended, self.dtype, graph.dtype), gate)
        return graph.stored_linear(gated, f"{name}.o_proj", config.hidden_size, gate_weight.rows)

    def _weights(self, name: str) -> tuple[Matrix, Matrix]:
        """Packed q, k and v, and the output gate, whose rows follow each head's in `q_proj`."""
        config, order = self.config, self.config.rotary.channel_order()
        query_rows = np.arange(2 * config.heads * config.head_size).reshape(config.heads, 2, -1)
        key_rows = np.arange(config.kv_heads * config.head_size).reshape(config.kv_heads, -1)
        q, k, v = (
            self.graph.checkpoint.matrix(f"{name}.{part}.weight", rows.size, config.hidden_size)
            for part, rows in (("q_proj", query_rows), ("k_proj", key_rows), ("v_proj", key_rows))
        )
        qkv = stack([q.take(query_rows[:, 0, order]), k.take(key_rows[:, order]), v])
        return qkv, q.take(query_rows[:, 1])

    def _normalised(self, qkv: ir.Value, q_gain: ir.Value, k_gain: ir.Value) -> list[ir.Value]:
        """Query, key and value for the CPU kernel, which cannot apply the head norms itself."""
        graph, size = self.graph, self.config.head_size

        def by_head(x: ir.Value, heads: int, gain: ir.Value) -> ir.Value:
            normalised = graph.rms_norm(graph.reshape(x, [0, 0, heads, size]), gain)
            return graph.reshape(normalised, [0, 0, heads * size])

        heads, kv_heads = self.config.heads, self.config.kv_heads
        q, k, v = graph.split(qkv, [heads * size, kv_heads * size, kv_heads * size])
        return [by_head(q, heads, q_gain), by_head(k, kv_heads, k_gain), v]
