"""A quantised matrix's tensors, made run of rows by run of rows."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import onnx_ir as ir

from ortgdn.export.matrix import Array, Integers, LazyMatrix
from ortgdn.export.quantize.rounding import Scheme, quantise
from ortgdn.graph.streamed import StreamedTensor


class QuantisedMatrix:
    """A pass over the codes leaves the rest behind, so writing in that order quantises once."""

    def __init__(
        self,
        matrix: LazyMatrix,
        scheme: Scheme,
        scale_type: ir.DataType,
        parts: Callable[[Array], list[Array]],
    ) -> None:
        self.matrix, self.scheme, self.scale_type, self._parts = matrix, scheme, scale_type, parts
        self._kept: dict[int, list[Array]] = {}

    @classmethod
    def rounded(
        cls, matrix: LazyMatrix, scheme: Scheme, scale_type: ir.DataType
    ) -> "QuantisedMatrix":
        def parts(rows: Array) -> list[Array]:
            return quantise(matrix.read(rows, np.float32), scheme, scale_type.numpy())

        return cls(matrix, scheme, scale_type, parts)

    @classmethod
    def released(cls, integers: Integers, scale_type: ir.DataType) -> "QuantisedMatrix":
        def parts(rows: Array) -> list[Array]:
            types = np.dtype(np.uint8), scale_type.numpy(), np.dtype(np.uint8)
            return [part.read(rows, t) for part, t in zip(integers.parts, types, strict=True)]

        scheme = Scheme(integers.bits, integers.block, not integers.symmetric)
        return cls(integers.codes, scheme, scale_type, parts)

    def tensors(self, experts: int = 0) -> dict[str, StreamedTensor]:
        """Shaped for `MatMulNBits` or, with `experts`, for `QMoE`."""
        matrix, scheme, bytes_ = self.matrix, self.scheme, ir.DataType.UINT8
        blocks, size = matrix.columns // scheme.block, scheme.block * scheme.bits // 8
        rows = [experts, matrix.rows // experts] if experts else [matrix.rows]
        shape = [*rows, blocks * size] if experts else [*rows, blocks, size]
        tensors = {
            "codes": StreamedTensor(self._codes, bytes_, shape),
            "scales": StreamedTensor(lambda: self._rest(1), self.scale_type, [*rows, blocks]),
        }
        if scheme.zero_points:
            shape = [*rows, math.ceil(blocks * scheme.bits / 8)]
            tensors["zero_points"] = StreamedTensor(lambda: self._rest(2), bytes_, shape)
        return tensors

    def _codes(self) -> Iterator[Array]:
        kept: dict[int, list[Array]] = {1: [], 2: []} if self.scheme.zero_points else {1: []}
        for piece in self.matrix.pieces(self._packed):
            for index, arrays in kept.items():
                arrays.append(piece[index])
            yield piece[0]
        self._kept = kept

    def _rest(self, index: int) -> list[Array]:
        return self._kept.pop(index, None) or [p[index] for p in self.matrix.pieces(self._packed)]

    def _packed(self, rows: Array) -> tuple[Array, Array, Array]:
        codes, scales, zero_points = self._parts(rows)
        if self.scheme.bits == 8:
            return codes, scales, zero_points
        return two_a_byte(codes), scales, two_a_byte(zero_points)


def two_a_byte(values: Array) -> Array:
    """The earlier of each two in a row goes to the low half."""
    if values.shape[1] % 2:
        values = np.pad(values, [(0, 0), (0, 1)], constant_values=8)
    pairs = np.ascontiguousarray(values).view(np.uint16)
    joined = pairs >> 4
    joined |= pairs
    return joined.astype(np.uint8)
