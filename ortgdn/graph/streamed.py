"""Weights that are read and written a piece at a time, and never all held in memory."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array


def read(tensor: ir.TensorProtocol) -> Array:
    """The elements. A file stays mapped only while the array lives."""
    return (copy.copy(tensor) if isinstance(tensor, ir.ExternalTensor) else tensor).numpy()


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
