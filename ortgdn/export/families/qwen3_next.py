"""Qwen3-Next: two input projections, each grouped by key head."""

import numpy as np

from ortgdn.export.families.family import Family, WeightReader
from ortgdn.export.matrix import Matrix
from ortgdn.fusions.layer import Geometry


def _projections(read: WeightReader, geometry: Geometry) -> tuple[Matrix, Matrix]:
    def ungrouped(name: str, *sizes: int) -> Matrix:
        """Every key head's first part, then every key head's second, and so on."""
        rows = np.arange(geometry.key_heads * sum(sizes)).reshape(geometry.key_heads, -1)
        parts = np.split(rows, np.cumsum(sizes[:-1]), axis=1)
        return read(name, rows.size).take(np.concatenate(parts, axis=None))

    ratio = geometry.value_heads // geometry.key_heads
    keys, values = geometry.key_size, ratio * geometry.value_size
    qkvz = ungrouped("in_proj_qkvz", keys, keys, values, values)
    return qkvz, ungrouped("in_proj_ba", ratio, ratio)


NEXT = Family(("qwen3_next",), _projections, has_experts=True)
