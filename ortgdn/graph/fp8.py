"""FP8 weights in stock ops: writing the nodes that widen them, and recognising those nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import onnx_ir as ir

from ortgdn.graph.builder import Builder
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.matching import input_at, literal, made_by

FP8 = ir.DataType.FLOAT8E4M3FN
TILE = 128
Sharing = Literal["tile", "row", "tensor"]
"""What shares a scale: the attribute `fp8_scales`."""


@dataclass(frozen=True)
class Tiling:
    """Where the scales of `[rows, columns]` or `[experts, rows, columns]` apply."""

    sharing: Sharing
    shape: tuple[int, ...]
    interleaved: int = 1
    """How many matrices take turns in the rows: 2 for the experts' gates and ups."""

    @property
    def tile(self) -> tuple[int, int]:
        rows, columns = self.shape[-2] // self.interleaved, self.shape[-1]
        return {"tile": (TILE, TILE), "row": (1, columns), "tensor": (rows, columns)}[self.sharing]

    @property
    def fits(self) -> bool:
        height, width = self.tile
        whole = height * width > 0 and self.shape[-1] % width == 0
        return whole and self.shape[-2] % (height * self.interleaved) == 0

    @property
    def scales_shape(self) -> tuple[int, ...]:
        height, width = self.tile
        return *self.shape[:-2], self.shape[-2] // height, self.shape[-1] // width

    @property
    def grid(self) -> tuple[int, int, int, int]:
        """A shape of the codes whose second and fourth axes run within a tile."""
        height, width = self.tile
        down = math.prod(self.shape[:-1]) // (height * self.interleaved)
        return down, height, self.interleaved * self.shape[-1] // width, width


def widen(
    build: Builder, codes: ir.Value, scales: ir.Value, tiling: Tiling, dtype: ir.DataType
) -> ir.Value:
    """The weights in `dtype`. ONNX Runtime would fold a `Cast`, and keep its far larger result."""
    down, _, across, _ = tiling.grid
    one = build.constant(1, FLOAT)
    values = build.op("DequantizeLinear", build.reshape(codes, tiling.grid), one)
    scaled = build.op("Mul", values, build.reshape(scales, [down, 1, across, 1]))
    return build.cast(build.reshape(scaled, tiling.shape), FLOAT, dtype)


@dataclass(frozen=True)
class Widened:
    """The arguments of `widen`."""

    codes: ir.Value
    scales: ir.Value
    tiling: Tiling
    dtype: ir.DataType


def widened(value: ir.Value | None, interleaved: int = 1) -> Widened | None:
    """What `widen` made `value` of, if it did and those are constants."""
    dtype = FLOAT
    if cast := made_by(value, "Cast"):
        value, dtype = input_at(cast, 0), ir.DataType(cast.attributes.get_int("to", 0))
    scaled, shape = _reshaped(value)
    product = made_by(scaled, "Mul")
    values = made_by(input_at(product, 0), "DequantizeLinear") if product else None
    if product is None or values is None or input_at(values, 2) or values.attributes:
        return None
    codes, grid = _reshaped(input_at(values, 0))
    scales, spread = _reshaped(input_at(product, 1))
    stored, factors, one = literal(codes), literal(scales), literal(input_at(values, 1))
    if codes is None or scales is None or stored is None or factors is None or one is None:
        return None
    types = stored.dtype, factors.dtype, one.dtype
    if types != (FP8, FLOAT, FLOAT) or one.numpy().tolist() != 1 or len(shape) < 2:
        return None
    for sharing in get_args(Sharing):
        tiling = Tiling(sharing, shape, interleaved)
        if (
            tiling.fits
            and (stored.shape.numpy(), factors.shape.numpy()) == (shape, tiling.scales_shape)
            and (grid, spread) == (tiling.grid, (tiling.grid[0], 1, tiling.grid[2], 1))
        ):
            return Widened(codes, scales, tiling, dtype)
    return None


def _reshaped(value: ir.Value | None) -> tuple[ir.Value | None, tuple[int, ...]]:
    """The input of the `Reshape` that made `value`, and its constant shape."""
    node = made_by(value, "Reshape")
    if node is None or (shape := literal(input_at(node, 1))) is None:
        return None, ()
    sizes: Sequence[int] = shape.numpy().ravel().tolist()
    return input_at(node, 0), tuple(sizes)
