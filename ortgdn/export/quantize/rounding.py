"""From floats to codes, scales and zero points. The arithmetic is in `kernels/quantize/`."""

import ctypes
import functools
import math
from dataclasses import dataclass

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.library import library_path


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
    library, weights = _library(), np.ascontiguousarray(weights, np.float32)
    shape = len(weights), weights.shape[1] // scheme.block
    codes = np.empty(weights.shape, np.uint8)
    scales, zero_points = np.empty(shape, np.float32), np.empty(shape, np.uint8)
    blocks = weights.ctypes, ctypes.c_int64(scales.size), scheme.block, scheme.bits
    grids = scales.ctypes, zero_points.ctypes
    library.OrtgdnChooseGrids(*blocks, scheme.searched, scheme.zero_points, *grids)
    stored = scales.astype(scale_type)
    if scheme.searched:  # plain rounding, like the runtime's, uses the unrounded scale
        scales[...] = stored
    library.OrtgdnRoundToGrids(*blocks, *grids, codes.ctypes)
    return [codes, stored, zero_points]


def quantise_block(
    weights: Array, scheme: Scheme, scale_type: npt.DTypeLike, feedback: Array, costs: Array
) -> list[Array]:
    """As `quantise`, to int4, for one block `[N, block]` whose weights make up for each other.

    Column `j` moves by `feedback[j, i]` times the error of each column `i` before it, and what it
    then loses costs `costs[j]` times its square. Each row gets the grid that costs it least.
    """
    weights, feedback, costs = (np.ascontiguousarray(x, "f") for x in (weights, feedback, costs))
    codes = np.empty(weights.shape, np.uint8)
    scales, zero_points = (np.empty((len(weights), 1), t) for t in (np.float32, np.uint8))
    _library().OrtgdnRoundCompensated(
        *(weights.ctypes, ctypes.c_int64(len(weights)), scheme.block, scheme.zero_points),
        ir.DataType.from_numpy(np.dtype(scale_type)).mantissa_bitwidth,
        *(array.ctypes for array in (feedback, costs, scales, zero_points, codes)),
    )
    return [codes, scales.astype(scale_type), zero_points]


def round_to_fp8(weights: Array) -> tuple[Array, Array]:
    """The bytes of `weights [down, height, across, width]`, and scales `[down, across]`."""
    weights = np.ascontiguousarray(weights, np.float32)
    down, height, across, width = weights.shape
    codes, scales = np.empty(weights.shape, np.uint8), np.empty((down, across), np.float32)
    _library().OrtgdnRoundToFp8(
        weights.ctypes, ctypes.c_int64(down), height, across, width, scales.ctypes, codes.ctypes
    )
    return codes, scales


def dequantise(codes: Array, scales: Array, zero_points: Array) -> Array:
    """The float weights `[N, K]` that the results of `quantise` stand for."""
    weights = codes.reshape(*scales.shape, -1).astype(np.float32)
    weights -= zero_points[..., None]
    weights *= scales[..., None].astype(np.float32)
    return weights.reshape(codes.shape)


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(library_path())
