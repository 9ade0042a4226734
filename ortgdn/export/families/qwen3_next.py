"""Qwen3-Next: two input projections, each grouped by key head."""

import numpy as np

from ortgdn.export.families.qwen import DEFAULTS, Qwen, Routing, WeightReader
from ortgdn.export.matrix import LazyMatrix


class Next(Qwen):
    model_types = ("qwen3_next",)
    defaults = DEFAULTS | {
        "decoder_sparse_step": 1,
        "hidden_size": 2048,
        "intermediate_size": 5632,
        "moe_intermediate_size": 512,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "num_hidden_layers": 48,
        "num_key_value_heads": 2,
        "shared_expert_intermediate_size": 512,
        "vocab_size": 151936,
    }

    def projections(self, read: WeightReader) -> tuple[list[LazyMatrix], list[LazyMatrix]]:
        geometry = self.config.geometry

        def ungrouped(name: str, *sizes: int) -> LazyMatrix:
            """Every key head's first part, then every key head's second, and so on."""
            rows = np.arange(geometry.key_heads * sum(sizes)).reshape(geometry.key_heads, -1)
            parts = np.split(rows, np.cumsum(sizes[:-1]), axis=1)
            return read(name, rows.size).take(np.concatenate(parts, axis=None))

        ratio = geometry.value_heads // geometry.key_heads
        keys, values = geometry.key_size, ratio * geometry.value_size
        qkvz = ungrouped("in_proj_qkvz", keys, keys, values, values)
        return [qkvz], [ungrouped("in_proj_ba", ratio, ratio)]

    def routing(self, index: int) -> Routing | None:
        text = self.text
        skipped = (index + 1) % text.integer("decoder_sparse_step")
        if skipped or index in text.integers("mlp_only_layers") or not text.values["num_experts"]:
            return None
        return self.read_routing(text.flag("norm_topk_prob", True))
