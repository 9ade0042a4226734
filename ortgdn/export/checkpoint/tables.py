"""A table of embeddings that is too large for one tensor, and so is saved in numbered parts."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.export.checkpoint.floats import fp8_codes, fp8_values
from ortgdn.export.checkpoint.shards import FP8_TYPES, ONNX_TYPES, Tensors
from ortgdn.export.matrix import LazyMatrix, stack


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
        codebook = fp8_values(parts[0]) * tensors.use(scale).matrix().whole()[0, 0]
        return Table(stack([*map(fp8_codes, parts)]), codebook=codebook)
    rows = stack([read(part, *shape) for part, shape in shapes.items()])
    dtype = None if other_kinds else ONNX_TYPES.get(kind)
    return Table(rows, dtype if dtype and dtype.bitwidth == 16 else None)
