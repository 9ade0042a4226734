"""Weights that are rearranged and written a few rows at a time, and never held whole."""

import collections
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import BinaryIO, TypeVar

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.graph.streamed import StreamedTensor
from ortgdn.machine import processors

_Piece = TypeVar("_Piece")
_PIECE_ELEMENTS = 500_000
"""No power of two, which would make a piece's columns collide in the cache when it is turned."""
_KEPT_BYTES = 2**24
_TRANSPOSED_ROWS = 1024
"""Rows that are turned at once. Each column of theirs is one write."""


@dataclass(frozen=True)
class LazyMatrix:
    """A matrix with one row for each output channel, as checkpoints store it."""

    rows: int
    columns: int
    read: Callable[[Array, npt.DTypeLike], Array]
    """Gives the rows at some indices, in some type."""
    integers: "Integers | None" = None
    """The same weights as a quantised release holds them."""
    fp8: "Fp8 | None" = None
    """Likewise."""

    def take(self, indices: Array) -> "LazyMatrix":
        """The rows at `indices`, flattened."""
        order = indices.ravel()
        integers = self.integers and self.integers.with_parts(
            [part.take(order) for part in self.integers.parts]
        )
        fp8 = self.fp8 and Fp8(
            self.fp8.codes.take(order), self.fp8.scales.take(order), self.fp8.tiled
        )
        return LazyMatrix(
            len(order),
            self.columns,
            lambda rows, dtype: self.read(order[rows], dtype),
            integers,
            fp8,
        )

    def pieces(self, make: Callable[[Array], _Piece], rows: int = 0) -> Iterator[_Piece]:
        """What `make` gives for each run of row indices: in order, and computed on all cores."""
        step = rows or max(_PIECE_ELEMENTS // self.columns, 1)
        runs = (np.arange(i, min(i + step, self.rows)) for i in range(0, self.rows, step))
        cores = processors()
        # glibc keeps freed memory up to the size of the largest block yet freed. Without this
        # one, every piece would fault its pages in anew, which takes longer than its arithmetic.
        np.empty(_KEPT_BYTES, np.uint8)
        pending: collections.deque[Future[_Piece]] = collections.deque()
        with ThreadPoolExecutor(cores) as pool:
            for run in runs:
                pending.append(pool.submit(make, run))
                if len(pending) > cores:  # the disk may be slower than the cores
                    yield pending.popleft().result()
            yield from (future.result() for future in pending)

    def blocks(self, dtype: npt.DTypeLike) -> Iterator[Array]:
        return self.pieces(lambda rows: self.read(rows, dtype))

    def tensor(self, dtype: ir.DataType, shape: Sequence[int] = ()) -> StreamedTensor:
        shape = shape or (self.rows, self.columns)
        return StreamedTensor(lambda: self.blocks(dtype.numpy()), dtype, shape)

    def whole(self) -> Array:
        return self.read(np.arange(self.rows), np.float32)

    def equals(self, other: "LazyMatrix") -> bool:
        def same(rows: Array) -> bool:
            return np.array_equal(self.read(rows, np.float32), other.read(rows, np.float32))

        return self is other or all(self.pieces(same))


@dataclass(frozen=True)
class Integers:
    """Weights as `(code - zero point) * scale`, with a scale for each block of a row."""

    bits: int
    codes: LazyMatrix
    """Unsigned, and unpacked."""
    scales: LazyMatrix
    zero_points: LazyMatrix
    scale_type: ir.DataType
    symmetric: bool
    """Whether all zero points are `2 ** (bits - 1)`."""
    order: Array | None = None
    """The input channel of each column of `codes`, where a release has reordered them."""

    @property
    def block(self) -> int:
        return self.codes.columns // self.scales.columns

    @property
    def parts(self) -> tuple[LazyMatrix, LazyMatrix, LazyMatrix]:
        return self.codes, self.scales, self.zero_points

    def with_parts(self, parts: Sequence[LazyMatrix]) -> "Integers":
        return dataclasses.replace(self, codes=parts[0], scales=parts[1], zero_points=parts[2])

    def in_blocks_of(self, block: int) -> "Integers":
        """The same weights in smaller blocks, which repeat their scales."""
        if block == self.block:
            return self
        owners = np.arange(self.codes.columns // block) * block // self.block
        return self.with_parts([self.codes, *(columns_of(p, owners) for p in self.parts[1:])])


@dataclass(frozen=True)
class Fp8:
    """Weights as `code * scale`."""

    codes: LazyMatrix
    """The bytes of e4m3 numbers."""
    scales: LazyMatrix
    """Each row's, whichever rows share them: one, or if `tiled` one for each 128 columns."""
    tiled: bool


def computed(rows: int, columns: int, compute: Callable[[Array], Array]) -> LazyMatrix:
    """The matrix whose rows at some indices `compute` gives."""
    return LazyMatrix(
        rows, columns, lambda indices, dtype: compute(indices).astype(dtype, copy=False)
    )


def filled(rows: int, columns: int, value: int = 0) -> LazyMatrix:
    return LazyMatrix(rows, columns, lambda i, dtype: np.full((len(i), columns), value, dtype))


def columns_of(matrix: LazyMatrix, indices: Array) -> LazyMatrix:
    return LazyMatrix(
        matrix.rows, len(indices), lambda rows, dtype: matrix.read(rows, dtype).take(indices, 1)
    )


def stack(parts: Sequence[LazyMatrix]) -> LazyMatrix:
    """The rows of all `parts`, in order. It keeps their codes if these have one layout."""
    starts = np.cumsum([0, *(part.rows for part in parts)])

    def read(rows: Array, dtype: npt.DTypeLike) -> Array:
        owners = np.searchsorted(starts, rows, side="right") - 1
        if owners.min() == owners.max():
            return parts[int(owners[0])].read(rows - starts[owners[0]], dtype)
        block = np.empty((len(rows), parts[0].columns), dtype)
        for owner in np.unique(owners):
            own = owners == owner
            block[own] = parts[owner].read(rows[own] - starts[owner], dtype)
        return block

    stored = _stacked_integers(parts), _stacked_fp8(parts)
    return LazyMatrix(int(starts[-1]), parts[0].columns, read, *stored)


def _stacked_fp8(matrices: Sequence[LazyMatrix]) -> Fp8 | None:
    parts = [matrix.fp8 for matrix in matrices if matrix.fp8]
    if len(parts) < len(matrices) or len({part.scales.columns for part in parts}) != 1:
        return None
    tiled = all(part.tiled for part in parts)
    return Fp8(stack([p.codes for p in parts]), stack([p.scales for p in parts]), tiled)


def _stacked_integers(matrices: Sequence[LazyMatrix]) -> Integers | None:
    parts = [matrix.integers for matrix in matrices if matrix.integers]
    layouts = {(p.bits, p.scale_type, p.order is None or p.order.tobytes()) for p in parts}
    if len(parts) < len(matrices) or len(layouts) != 1:
        return None
    block = min(part.block for part in parts)
    kinds = zip(*(part.in_blocks_of(block).parts for part in parts), strict=True)
    stacked = parts[0].with_parts([stack(kind) for kind in kinds])
    return dataclasses.replace(stacked, symmetric=all(part.symmetric for part in parts))


class TransposedTensor(ir.LazyTensor):
    """A matrix with one column for each output channel, as `MatMul` takes it."""

    def __init__(self, matrix: LazyMatrix, dtype: ir.DataType) -> None:
        def whole() -> ir.Tensor[Array]:
            return ir.Tensor(np.ascontiguousarray(matrix.whole().T, dtype.numpy()), dtype)

        super().__init__(whole, dtype, ir.Shape([matrix.columns, matrix.rows]))
        self._matrix = matrix

    def tofile(self, file: BinaryIO) -> None:
        def turned(rows: Array) -> tuple[int, Array]:
            return int(rows[0]), np.ascontiguousarray(matrix.read(rows, dtype).T).view(np.uint8)

        matrix, dtype, start = self._matrix, self.dtype.numpy(), file.tell()
        for first, columns in matrix.pieces(turned, _TRANSPOSED_ROWS):
            for index, column in enumerate(columns):
                file.seek(start + (index * matrix.rows + first) * dtype.itemsize)
                file.write(column.data)
