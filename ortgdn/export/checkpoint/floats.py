"""FP8 and FP4 weights, which are dequantised."""

import math

import ml_dtypes
import numpy as np

from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint.quantization import Quantization
from ortgdn.export.checkpoint.shards import FLOAT_TYPES, FP8_TYPES, Stored, Tensors
from ortgdn.export.matrix import Array, LazyMatrix, computed

_SCALE_TYPES = (*FLOAT_TYPES, *FP8_TYPES, "F8_E8M0", "U8")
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
    if scale_name is None and quantization.method is None:
        return stored.matrix()  # merely cast
    values = np.arange(256, dtype=np.uint8).view(stored.table().dtype).astype(np.float32)
    codes = computed(
        math.prod(shape[:-1]), shape[-1], lambda rows: values[stored.table()[rows].view(np.uint8)]
    )
    scales = tensors.use(scale_name or names[0], types=_SCALE_TYPES)
    return _scaled(codes, shape, scales, quantization.fp8_blocks, np.float32(1))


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
    return _scaled(codes, shape, tensors.use(f"{name}_scale", types=_SCALE_TYPES), (), overall)


def _scaled(
    codes: LazyMatrix,
    shape: tuple[int, ...],
    scales: Stored,
    tiles: tuple[tuple[int, int], ...],
    overall: np.float32,
) -> LazyMatrix:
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

    def dequantised(rows: Array) -> Array:
        tile_rows = rows // height % count * grid[0] + rows % height // down
        factors = scales.table().reshape(-1, grid[1])[tile_rows]
        if scales.dtype == "U8":  # the exponent of a power of two
            factors = factors.view(ml_dtypes.float8_e8m0fnu)
        factors = (factors.astype(np.float32) * overall).repeat(across, 1)[:, :width]
        weights: Array = codes.read(rows, np.float32) * factors
        return weights

    return computed(codes.rows, width, dequantised)


def _unknown_layout(scales: Stored, shape: tuple[int, ...]) -> OrtgdnError:
    return OrtgdnError(
        f"{scales.name} is {list(scales.shape)}, which is no FP8 or FP4 scale layout of a "
        f"{list(shape)} weight: check the block size in quantization_config"
    )
