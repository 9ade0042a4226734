"""What the engine knows of a model: its step graph's pools, inputs, outputs and taps."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from ortgdn.schemas.step import PoolKind

BLOCK_SIZE = 64
"""Tokens in a block of the KV cache."""


@dataclass(frozen=True)
class PoolSpec:
    """A tensor with a row for each block or each slot, which a step updates in place."""

    kind: PoolKind
    names: list[str]
    """The input and the outputs that are this one buffer."""
    dtype: ir.DataType
    row_shape: tuple[int, ...]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * int(self.dtype.itemsize)


@dataclass(frozen=True)
class Form:
    """A tensor's type, and its shape with -1 for the size that changes from step to step."""

    dtype: ir.DataType = ir.DataType.INT32
    dims: tuple[int, ...] = (-1,)

    @property
    def width(self) -> int:
        return -math.prod(self.dims)

    def shape_of(self, elements: int) -> tuple[int, ...]:
        return tuple(elements // self.width if dim < 0 else dim for dim in self.dims)


@dataclass(frozen=True)
class StepSpec:
    pools: tuple[PoolSpec, ...]
    words: Mapping[str, Form]
    """The step's other inputs and outputs, unless they are plain lists of int32."""
    taps: Mapping[str, Form]
    """The further outputs that were asked for."""
    vocab_size: int
    embedding_size: int | None
    """None if the graph has no place for rows that replace embeddings."""
    positions: int | None
    """How many rotary positions it has, if that is limited."""
    block_size: int
    verifies: bool
    """Whether it takes drafts."""
    host_weights: tuple[str, ...] = ()
    """The initializers that an op takes in host memory, whatever the device."""

    def form(self, name: str) -> Form:
        return self.words.get(name, Form())

    def row_bytes(self, kind: PoolKind) -> int:
        """Of one block or slot, over all layers."""
        return sum(pool.row_bytes for pool in self.pools if pool.kind == kind)
