"""From floats to codes, scales and zero points.

Arrays hold one block in each column, so that every step runs along whole rows.
"""

import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt

from ortgdn.export.matrix import Array

_SYMMETRIC_STRETCHES = (-0.8, -0.4, 0.0, 0.4, 0.8)
_OFFSET_STRETCHES = (-0.3, 0.3, 0.9)
"""By how many steps the search lets a block's extremes overshoot the range of the codes."""
_TINY = np.float32(1e-30)


@dataclass(frozen=True)
class Scheme:
    bits: int
    block: int
    zero_points: bool = False
    searched: bool = False

    def size_in_bits(self, rows: int, columns: int, scale_bits: int) -> int:
        blocks = columns // self.block
        zero_point_bits = math.ceil(blocks * self.bits / 8) * 8 * self.zero_points
        return rows * (columns * self.bits + blocks * scale_bits + zero_point_bits)


def quantise(weights: Array, scheme: Scheme, scale_type: npt.DTypeLike) -> list[Array]:
    """The unpacked codes `[N, K]`, scales and zero points `[N, K / block]` of `weights [N, K]`."""
    x = np.array(weights.reshape(-1, scheme.block).T, np.float32, order="C")
    middle = np.float32(2 ** (scheme.bits - 1))
    with np.errstate(all="ignore"):  # weights that are not finite give scales that are not
        low, high = x.min(0), x.max(0)
        extreme, centred = np.where(high > -low, high, low), np.full_like(low, middle)
        if not scheme.searched:  # exactly as ONNX Runtime's own quantiser
            scales, zero_points = extreme / -middle, centred
            x *= _inverse(scales)
            x += middle
            codes = np.clip(x, 0, 2 * middle - 1, out=x)
            codes += 0.5
        else:
            if scheme.zero_points:
                starts = _offset_starts(np.minimum(low, 0), np.maximum(high, 0), 2 * middle - 1)
            else:
                starts = [(extreme / -(middle + more), centred) for more in _SYMMETRIC_STRETCHES]
            scales, zero_points = _search(x, starts, 2 * middle - 1)
            scales = scales.astype(scale_type).astype(np.float32)
            codes = _steps(x, scales, zero_points, 2 * middle - 1, x)
            codes += zero_points
        parts = codes.astype(np.uint8).T, scales.astype(scale_type), zero_points.astype(np.uint8)
    return [part.reshape(len(weights), -1) for part in parts]


def _offset_starts(low: Array, high: Array, top: np.float32) -> list[tuple[Array, Array]]:
    """Grids that are centred on the block, as nearly as a whole zero point allows."""
    starts = []
    for more in _OFFSET_STRETCHES:
        scales = (high - low) / (top + more)
        below = np.floor(top / 2 - (high + low) / 2 * _inverse(scales))
        starts += [(scales, np.clip(below + side, 0, top)) for side in (0, 1)]
    return starts


def _search(x: Array, starts: list[tuple[Array, Array]], top: np.float32) -> tuple[Array, Array]:
    """Round on each starting grid, fit a scale to the result, and keep the least squared error."""
    buffer = np.empty_like(x)
    best_scales, best_zero_points = np.zeros((2, x.shape[1]), np.float32)
    most_explained = np.full(x.shape[1], -1, np.float32)
    for scales, zero_points in starts:
        steps = _steps(x, scales, zero_points, top, buffer)
        overlap = np.einsum("ij,ij->j", steps, x)
        fitted = overlap / np.maximum(np.einsum("ij,ij->j", steps, steps), 1)
        better = ~(fitted * overlap <= most_explained)
        most_explained = np.maximum(most_explained, fitted * overlap)
        best_scales = np.where(better, fitted, best_scales)
        best_zero_points = np.where(better, zero_points, best_zero_points)
    return best_scales, best_zero_points


def _steps(x: Array, scales: Array, zero_points: Array, top: np.float32, out: Array) -> Array:
    """The nearest codes, less their zero points."""
    np.rint(np.multiply(x, _inverse(scales), out=out), out=out)
    np.minimum(np.maximum(out, -zero_points, out=out), top - zero_points, out=out)
    return out


def _inverse(scales: Array) -> Array:
    return np.where(abs(scales) > _TINY, 1 / scales, np.float32(0))
