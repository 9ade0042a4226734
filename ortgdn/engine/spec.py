"""What the engine knows of a model, all of it read from the graph."""

import math
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

PoolKind = Literal["blocks", "slots"]
BLOCK_SIZE = 64
"""Tokens in a block of the KV cache."""


@dataclass(frozen=True)
class PoolSpec:
    """A tensor with a row for each KV block or each state slot, which a step updates in place."""

    kind: PoolKind
    names: list[str]
    """The input and the outputs that are this one buffer."""
    dtype: ir.DataType
    row_shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * int(self.dtype.itemsize)


@dataclass(frozen=True)
class ModelSpec:
    pools: tuple[PoolSpec, ...]
    vocab_size: int
    positions: int | None
    """The length of the rotary tables, if it has any."""
    block_size: int

    def row_bytes(self, kind: PoolKind) -> int:
        """Of one block or slot, over all layers."""
        return sum(pool.row_bytes for pool in self.pools if pool.kind == kind)
