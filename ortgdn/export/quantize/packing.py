"""A quantised matrix's tensors, made run of rows by run of rows."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.export.matrix import Integers, LazyMatrix
from ortgdn.export.quantize.rounding import Scheme, quantise
from ortgdn.graph.streamed import StreamedTensor


class QuantisedMatrix:
    def __init__(
        self,
        matrix: LazyMatrix,
        scheme: Scheme,
        scale_type: ir.DataType,
        parts: Callable[[Array], list[Array]],
    ) -> None:
        self.matrix, self.scheme, self.scale_type, self._parts = matrix, scheme, scale_type, parts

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
        forms = {"codes": (bytes_, shape), "scales": (self.scale_type, [*rows, blocks])}
        if scheme.zero_points:
            forms["zero_points"] = bytes_, [*rows, math.ceil(blocks * scheme.bits / 8)]
        return streamed_together(lambda: matrix.pieces(self._packed), forms)

    def _packed(self, rows: Array) -> tuple[Array, Array, Array]:
        codes, scales, zero_points = self._parts(rows)
        if self.scheme.bits == 8:
            return codes, scales, zero_points
        return two_a_byte(codes), scales, two_a_byte(zero_points)


def streamed_together(
    pieces: Callable[[], Iterable[Sequence[Array]]],
    forms: Mapping[str, tuple[ir.DataType, Sequence[int]]],
) -> dict[str, StreamedTensor]:
    """Tensors of these types and shapes, of which each piece has a part, in that order.

    A pass over the first leaves the others behind, so writing in that order rounds once.
    """
    kept: dict[int, list[Array]] = {}

    def first() -> Iterator[Array]:
        others: dict[int, list[Array]] = {index: [] for index in range(1, len(forms))}
        for piece in pieces():
            for index, arrays in others.items():
                arrays.append(piece[index])
            yield piece[0]
        kept.update(others)

    def other(index: int) -> list[Array]:
        return kept.pop(index, None) or [piece[index] for piece in pieces()]

    return {
        name: StreamedTensor(functools.partial(other, index) if index else first, *form)
        for index, (name, form) in enumerate(forms.items())
    }


def two_a_byte(values: Array) -> Array:
    """The earlier of each two in a row goes to the low half."""
    if values.shape[1] % 2:
        values = np.pad(values, [(0, 0), (0, 1)], constant_values=8)
    pairs = np.ascontiguousarray(values).view(np.uint16)
    joined = pairs >> 4
    joined |= pairs
    return joined.astype(np.uint8)


def one_a_byte(packed: Array) -> Array:
    """The inverse of `two_a_byte`."""
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(len(packed), -1)
