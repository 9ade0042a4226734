"""Undoing the layout in which the CUDA provider's `QMoE` takes prepacked codes.

That is CUTLASS's for mixed products on sm_80, on every GPU. Of a matrix with a row for each output:

1. `16 / bits` consecutive rows take turns, with 64 columns each.
2. Each 16 bytes of a row hold the columns `8 * a + 2 * b + c` in the order `b, c, a`, where `b` is
   below 4 and `c` below 2.

The tensor has the shape `[experts, columns, rows * bits / 8]`. Scales are stored as for raw codes.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.fusions.base import DeclinedError
from ortgdn.graph.streamed import StreamedTensor, read

_TILE_COLUMNS = 64
# Where each raw byte of 16 lies. For 4 bits, that is once each byte holds both values of `c`.
_BYTE_ORDER = {
    4: np.arange(16).reshape(4, 2, 2).transpose(2, 1, 0).ravel(),
    8: np.arange(16).reshape(4, 2, 2).transpose(2, 0, 1).ravel(),
}


def raw_shape(shape: Sequence[int], bits: int) -> tuple[int, ...]:
    """`[experts, rows, columns * bits / 8]`, for a prepacked tensor of `shape`."""
    if len(shape) != 3 or bits not in _BYTE_ORDER or shape[1] % _TILE_COLUMNS or shape[2] % 2:
        raise DeclinedError(f"its prepacked weights are {list(shape)} with {bits} bits")
    return shape[0], shape[2] * 8 // bits, shape[1] * bits // 8


def raw_codes(tensor: ir.TensorProtocol, bits: int) -> ir.TensorProtocol:
    """The codes as `MatMulNBits` lays them out. They are made when saved, an expert at a time."""
    shape = raw_shape(tensor.shape.numpy(), bits)
    return StreamedTensor(functools.partial(_experts, tensor, bits), tensor.dtype, shape)


def _experts(tensor: ir.TensorProtocol, bits: int) -> Iterator[Array]:
    tiles, tile_bytes = tensor.shape.numpy()[1] // _TILE_COLUMNS, _TILE_COLUMNS * bits // 8
    for packed in read(tensor):
        codes = packed.reshape(-1, tiles, 16 // bits, tile_bytes).swapaxes(1, 2).copy()
        if bits == 4:  # the last bit of `a` and `c` trade places
            words = codes.view("<u4")
            differing = (words ^ words >> 12) & 0xF0F0
            words ^= differing | differing << 12
        yield codes.reshape(-1, 16).take(_BYTE_ORDER[bits], axis=1)
