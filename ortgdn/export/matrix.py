"""Weights that are rearranged and written a few rows at a time, and never held whole."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

Array = npt.NDArray[Any]
_BLOCK_ELEMENTS = 2**19


@dataclass(frozen=True)
class Matrix:
    """A matrix with one row for each output channel, as checkpoints store it."""

    rows: int
    columns: int
    read: Callable[[Array, npt.DTypeLike], Array]
    """Gives the rows at some indices, in some type."""

    def take(self, indices: Array) -> "Matrix":
        """The rows at `indices`, flattened."""
        order = indices.ravel()
        return Matrix(len(order), self.columns, lambda rows, dtype: self.read(order[rows], dtype))

    def blocks(self, dtype: npt.DTypeLike, elements: int = _BLOCK_ELEMENTS) -> Iterator[Array]:
        step = max(elements // self.columns, 1)
        for start in range(0, self.rows, step):
            yield self.read(np.arange(start, min(start + step, self.rows)), dtype)

    def equals(self, other: "Matrix") -> bool:
        return all(map(np.array_equal, self.blocks(np.float32), other.blocks(np.float32)))


def zeros(rows: int, columns: int) -> Matrix:
    return Matrix(rows, columns, lambda indices, dtype: np.zeros((len(indices), columns), dtype))


def stack(parts: Sequence[Matrix]) -> Matrix:
    """The rows of all `parts`, in order."""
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

    return Matrix(int(starts[-1]), parts[0].columns, read)


class StreamedTensor(ir.LazyTensor):
    """A tensor that `blocks` produces piece by piece, in row-major order."""

    def __init__(
        self, blocks: Callable[[], Iterable[Array]], dtype: ir.DataType, shape: Sequence[int]
    ) -> None:
        def whole() -> ir.Tensor[Array]:
            return ir.Tensor(np.concatenate(list(blocks())).reshape(shape), dtype)

        super().__init__(whole, dtype, ir.Shape(shape))
        self._blocks = blocks

    def tofile(self, file: BinaryIO) -> None:
        for block in self._blocks():
            file.write(np.ascontiguousarray(block).view(np.uint8).data)
