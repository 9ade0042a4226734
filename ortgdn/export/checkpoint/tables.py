"""A table of embeddings that is too large for one tensor, and so is saved in numbered parts."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortgdn.export.checkpoint.shards import FP8_TYPES, Stored, Tensors
from ortgdn.export.matrix import Array, LazyMatrix, computed, stack

_HALF_TYPES = {"BF16": ir.DataType.BFLOAT16, "F16": ir.DataType.FLOAT16}


@dataclass(frozen=True)
class Table:
    rows: LazyMatrix
    """The values or, with a `codebook`, their codes."""
    half_type: ir.DataType | None = None
    """The 16-bit type that the checkpoint has them in, if any."""
    codebook: Array | None = None
    """The value of each of the 256 codes."""


def read_table(tensors: Tensors, name: str, columns: int, read: Callable[..., LazyMatrix]) -> Table:
    """`name.weight`, or every `name.shard_K.weight`. `read` gives a matrix by name and shape."""
    numbered = (f"{name}.shard_{number}.weight" for number in itertools.count())
    names = list(itertools.takewhile(tensors.__contains__, numbered)) or [f"{name}.weight"]
    shapes = {part: (math.prod(tensors[part].shape[:1]), columns) for part in names}
    kind, *other_kinds = {tensors[part].dtype for part in names}
    scale = f"{name}.weight_scale"
    has_one_scale = scale in tensors and math.prod(tensors[scale].shape) == 1
    if kind in FP8_TYPES and has_one_scale and not other_kinds:
        parts = [tensors.use(part, shape, FP8_TYPES) for part, shape in shapes.items()]
        values = np.arange(256, dtype=np.uint8).view(parts[0].table().dtype).astype(np.float32)
        codebook = values * tensors.use(scale).matrix().whole()[0, 0]
        return Table(stack([*map(_codes, parts)]), codebook=codebook)
    rows = stack([read(part, *shape) for part, shape in shapes.items()])
    return Table(rows, None if other_kinds else _HALF_TYPES.get(kind))


def _codes(part: Stored) -> LazyMatrix:
    return computed(part.shape[0], part.shape[1], lambda rows: part.table()[rows].view(np.uint8))
