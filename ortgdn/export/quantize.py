"""Symmetric block quantisation with ONNX Runtime's own quantiser."""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir
from onnxruntime.capi import _pybind_state

from ortgdn.errors import OrtgdnError
from ortgdn.export.matrix import Array, Matrix

BLOCK_SIZE = 32
_ELEMENTS_A_CALL = 2**22
"""Many, because the quantiser starts a thread pool on each call."""


class QuantisedMatrix:
    """The codes and scales of a matrix, block of rows by block of rows.

    A pass over the codes leaves the scales behind, so writing them in that order quantises once.
    """

    def __init__(self, matrix: Matrix, bits: int, scale_type: ir.DataType) -> None:
        if matrix.columns % BLOCK_SIZE:
            raise OrtgdnError(
                f"cannot quantise a layer with {matrix.columns} inputs, which is not a multiple "
                f"of {BLOCK_SIZE}: export without quantisation"
            )
        self.blocks_per_row = matrix.columns // BLOCK_SIZE
        self.bytes_per_block = BLOCK_SIZE * bits // 8
        self._matrix, self._bits, self._scale_type = matrix, bits, scale_type
        self._scales: list[Array] = []

    def codes(self) -> Iterator[Array]:
        self._scales = []
        for codes, scales in self._pieces():
            self._scales.append(scales)
            yield codes

    def scales(self) -> list[Array]:
        kept, self._scales = self._scales, []
        return kept or [scales for _, scales in self._pieces()]

    def _pieces(self) -> Iterator[tuple[Array, Array]]:
        return map(self._quantise, self._matrix.blocks(np.float32, _ELEMENTS_A_CALL))

    def _quantise(self, block: Array) -> tuple[Array, Array]:
        # The quantiser takes inputs by outputs. As one tall column, each row keeps its own blocks
        # and nothing has to be transposed.
        count = block.size // BLOCK_SIZE
        codes = np.zeros((count, self.bytes_per_block), np.uint8)
        scales = np.zeros(count, np.float32)
        unused_zero_points = np.zeros(count, np.uint8)
        column = np.ascontiguousarray(block).reshape(-1, 1)
        quantise = getattr(_pybind_state, f"quantize_matmul_{self._bits}bits")
        quantise(codes, column, scales, unused_zero_points, BLOCK_SIZE, 1, block.size, True)
        return codes, scales.astype(self._scale_type.numpy())
