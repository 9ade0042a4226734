"""FP8 and FP4 weights: their values and, where an op can take them, their codes."""

import math
from dataclasses import replace

import ml_dtypes
import numpy as np

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint.quantization import Quantization
from ortgdn.export.checkpoint.shards import FP8_TYPES, PLAIN_TYPES, Stored, Tensors
from ortgdn.export.matrix import Fp8, LazyMatrix, computed, filled
from ortgdn.graph.fp8 import TILE

_SCALE_TYPES = (*PLAIN_TYPES, *FP8_TYPES, "F8_E8M0", "U8")
_FP4 = np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
_FP4_PAIRS = np.stack([np.tile(_FP4, 16), _FP4.repeat(16)], axis=1)
"""The two values in each byte; the low half comes first."""


def read_fp8(
    tensors: Tensors, name: str, shape: tuple[int, ...], quantization: Quantization
) -> LazyMatrix:
    """With a scale for the tensor, for each row, for groups within a row, or for tiles."""
    stored = tensors.use(name, shape, FP8_TYPES)
    names = [name + end for end in ("_scale_inv", "_scale", "_weight_scale", "_weight_scale_inv")]
    scale_name = next(filter(tensors.__contains__, names), None)
    height, width = math.prod(shape[:-1]), shape[-1]
    if scale_name is None and quantization.method is None:  # merely cast
        scales, tile = filled(height, 1, 1), (1, width)
    else:
        given = tensors.use(scale_name or names[0], types=_SCALE_TYPES)
        scales, tile = _row_scales(given, shape, quantization.fp8_blocks, np.float32(1))
    codes, values = fp8_codes(stored), fp8_values(stored)
    decoded = computed(height, width, lambda rows: values[codes.read(rows, np.uint8)])
    matrix = _scaled(decoded, scales, tile[1])
    tiled = tile == (TILE, TILE) and width % TILE == 0
    if stored.dtype == "F8_E4M3" and (tiled or scales.columns == 1):
        return replace(matrix, fp8=Fp8(codes, scales, tiled))
    return matrix


def fp8_codes(stored: Stored) -> LazyMatrix:
    rows, columns = math.prod(stored.shape[:-1]), stored.shape[-1]
    return computed(rows, columns, lambda indices: stored.table().view(np.uint8)[indices])


def fp8_values(stored: Stored) -> Array:
    """What each of the 256 codes stands for, before any scale."""
    return np.arange(256, dtype=np.uint8).view(stored.table().dtype).astype(np.float32)


def read_fp4(tensors: Tensors, name: str, shape: tuple[int, ...]) -> LazyMatrix:
    """NVFP4 as ModelOpt or compressed-tensors saves it, and MXFP4."""
    packed = name if name in tensors else f"{name}_packed"
    stored = tensors.use(packed, (*shape[:-1], shape[-1] // 2), ["U8"])
    codes = computed(
        math.prod(shape[:-1]),
        shape[-1],
        lambda rows: _FP4_PAIRS.take(stored.table()[rows], 0).reshape(len(rows), -1),
    )
    overall = np.float32(1)
    for end, power in (("_scale_2", 1), ("_global_scale", -1)):
        if name + end in tensors:
            scale = tensors.use(name + end)
            if math.prod(scale.shape) != 1:
                raise _unknown_layout(scale, shape)
            overall = scale.matrix().whole()[0, 0] ** power
    scales, tile = _row_scales(tensors.use(f"{name}_scale", types=_SCALE_TYPES), shape, (), overall)
    return _scaled(codes, scales, tile[1])


def _scaled(codes: LazyMatrix, scales: LazyMatrix, across: int) -> LazyMatrix:
    def dequantised(rows: Array) -> Array:
        factors = scales.read(rows, np.float32).repeat(across, 1)[:, : codes.columns]
        weights: Array = codes.read(rows, np.float32) * factors
        return weights

    return computed(codes.rows, codes.columns, dequantised)


def _row_scales(
    scales: Stored, shape: tuple[int, ...], tiles: tuple[tuple[int, int], ...], overall: np.float32
) -> tuple[LazyMatrix, tuple[int, int]]:
    """The scales of each row of a weight, and the size of the tiles that share them."""
    *experts, height, width = (1, *shape) if len(shape) == 1 else shape
    sizes = scales.shape
    if not experts and len(sizes) == 4:  # ModelOpt keeps the axes within a tile
        sizes = sizes[::2]
    count = math.prod(experts) if sizes[: len(experts)] == tuple(experts) else 1
    grid = (*sizes[len(experts) :], 1, 1)[:2]
    if count * math.prod(grid) != math.prod(scales.shape) or 0 in grid:
        raise _unknown_layout(scales, shape)
    for down, across in (*tiles, (height // grid[0], width // grid[1])):
        if down * across and grid == (math.ceil(height / down), math.ceil(width / across)):
            break
    else:
        raise _unknown_layout(scales, shape)

    def read(rows: Array) -> Array:
        tile_rows = rows // height % count * grid[0] + rows % height // down
        factors = scales.table().reshape(-1, grid[1])[tile_rows]
        if scales.dtype == "U8":  # the exponent of a power of two
            factors = factors.view(ml_dtypes.float8_e8m0fnu)
        wide: Array = factors.astype(np.float32) * overall
        return wide

    return computed(math.prod(shape[:-1]), grid[1], read), (down, across)


def _unknown_layout(scales: Stored, shape: tuple[int, ...]) -> OrtgdnError:
    return OrtgdnError(
        f"{scales.name} is {list(scales.shape)}, which is no FP8 or FP4 scale layout of a "
        f"{list(shape)} weight: check the block size in quantization_config"
    )
