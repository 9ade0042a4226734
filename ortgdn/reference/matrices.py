"""Products with dense, block-quantised and FP8 matrices."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.elementwise import Float64, activate, widen

FP8_TILE = 128


@dataclass(frozen=True)
class MatrixInputs:
    """A matrix's three inputs. The first axis of `weight` counts its rows."""

    weight: Array
    scales: Array | None = None
    zero_points: Array | None = None
    fp8_scales: str = "none"

    def expert(self, index: int) -> "MatrixInputs":
        """One matrix of a stack, whose first axis counts experts."""
        parts = (
            None if part is None else part.reshape(len(self.weight), -1)[index]
            for part in (self.scales, self.zero_points)
        )
        scales, zero_points = parts
        return MatrixInputs(self.weight[index], scales, zero_points, self.fp8_scales)

    def alternate(self, first: int) -> "MatrixInputs":
        """Every other row, from `first` on."""
        rows = len(self.weight)
        scale_rows = {"tensor": 2, "tile": rows // FP8_TILE}.get(self.fp8_scales, rows)
        return MatrixInputs(
            self.weight[first::2],
            None if self.scales is None else self.scales.reshape(scale_rows, -1)[first::2],
            None if self.zero_points is None else self.zero_points.reshape(rows, -1)[first::2],
            self.fp8_scales,
        )

    def values(self, columns: int) -> Float64:
        """The weights, `[rows, columns]`."""
        if self.scales is None:
            return widen(self.weight)
        rows = len(self.weight)
        if self.fp8_scales != "none":
            tiles = {"tensor": (rows, columns), "row": (1, columns), "tile": (FP8_TILE, FP8_TILE)}
            height, width = tiles[self.fp8_scales]
            grid = widen(self.scales).reshape(rows // height, columns // width)
            return widen(self.weight) * grid.repeat(height, 0).repeat(width, 1)
        bits = 8 * self.weight.size // (rows * columns)
        scales = widen(self.scales).reshape(rows, -1, 1)
        blocks = scales.shape[1]
        zeros = np.full((rows, blocks), 2.0 ** (bits - 1))
        if self.zero_points is not None:
            zeros = _unpack(self.zero_points.reshape(rows, -1), bits)[:, :blocks]
        codes = _unpack(self.weight.reshape(rows, -1), bits).reshape(rows, blocks, -1)
        weights: Float64 = (codes - zeros[..., None]) * scales
        return weights.reshape(rows, columns)

    def times(self, x: Float64) -> Float64:
        """`[..., columns]` to `[..., rows]`."""
        return x @ self.values(x.shape[-1]).T


def _unpack(packed: Array, bits: int) -> Float64:
    if bits == 4:
        packed = np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
    return widen(packed)


def matrices_of(inputs: Sequence[Array | None], fp8_scales: str = "none") -> list[MatrixInputs]:
    """The matrices that are given, from three inputs each."""
    padded = [*inputs, None, None]
    return [
        MatrixInputs(weight, padded[i + 1], padded[i + 2], fp8_scales)
        for i in range(0, len(inputs), 3)
        if (weight := inputs[i]) is not None
    ]


def swiglu(x: Float64, matrices: Sequence[MatrixInputs]) -> Float64:
    """Of two matrices, or of the halves of one."""
    products = np.concatenate([matrix.times(x) for matrix in matrices], axis=-1)
    gate, up = np.split(products, 2, axis=-1)
    y: Float64 = activate(gate, "silu") * up
    return y
