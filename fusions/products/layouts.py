"""Giving weights a row for each output, without holding them twice."""

import functools
from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.products.matrices import KernelMatrix, Layout
from ortgdn.fusions.products.prepacked import raw_codes
from ortgdn.graph.builder import weight_named
from ortgdn.graph.editing import add_weight, redirect
from ortgdn.graph.matching import is_op, literal
from ortgdn.graph.products import flips
from ortgdn.graph.streamed import StreamedTensor, read

_ROWS_A_BLOCK = 256
"""Few enough that a block's columns stay in the cache."""


def require_transposable(matrices: Iterable[KernelMatrix]) -> None:
    """Decline one that must be transposed, if something will go on reading it as it is stored."""
    for matrix in matrices:
        if matrix.layout is Layout.COLUMNS:
            _require_only_products(matrix.weight)


def _require_only_products(weight: ir.Value) -> None:
    if weight.is_graph_output():
        raise DeclinedError("its weights are an output, and would be stored twice")
    for node, index in weight.uses():
        if is_op(node, "Cast", "Identity"):
            _require_only_products(node.outputs[0])
        elif not flips(node) and not (index and is_op(node, "MatMul", "FusedMatMul", "Gemm")):
            raise DeclinedError(
                f"{node.op_type} reads its weights too, so they would be stored twice"
            )


class RowMajorWeights:
    """Rearranges each weight once."""

    def __init__(self, model: ir.Model) -> None:
        self._graph = model.graph
        self._tables = [
            value
            for value in model.graph.initializers.values()
            if any(is_op(node, "Gather") for node in value.consumers())
        ]
        self._made: dict[ir.Value, ir.Value] = {}
        self.replaced: list[ir.Value] = []
        """The results of `Transpose` nodes that a new weight has taken the place of."""

    def inputs(self, matrices: Iterable[KernelMatrix]) -> list[ir.Value | None]:
        """A node's three inputs for each matrix."""
        return [x for each in matrices for x in (self._of(each), each.scales, each.zero_points)]

    def _of(self, matrix: KernelMatrix) -> ir.Value:
        weight, tensor = matrix.weight, literal(matrix.weight)
        assert tensor is not None
        if matrix.layout is Layout.ROWS:
            return weight
        if weight in self._made:
            return self._made[weight]
        if matrix.layout is Layout.PREPACKED:
            made = self._new(f"{weight.name}.raw", raw_codes(tensor, matrix.form.bits))
        else:
            name = f"{weight.name}.transposed"
            made = self._embedding_of(tensor) or self._new(name, _transposed(tensor))
            for node in filter(flips, weight.consumers()):
                if not node.outputs[0].is_graph_output():
                    redirect(node.outputs[0], made)
                    self.replaced.append(node.outputs[0])
        self._made[weight] = made
        return made

    def _embedding_of(self, head: ir.TensorProtocol) -> ir.Value | None:
        """The table that a tied head was folded from."""
        for value in self._tables:
            table = literal(value)
            if (
                table is not None
                and (table.dtype, table.shape.numpy()[::-1]) == (head.dtype, head.shape.numpy())
                and _is_transpose(table, head)
            ):
                return value
        return None

    def _new(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        tensor.name = name
        add_weight(self._graph, value := weight_named(name, tensor))
        return value


def _transposed(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    if isinstance(tensor, ir.ExternalTensor | ir.LazyTensor):
        shape = tensor.shape.numpy()[::-1]
        return StreamedTensor(functools.partial(_column_blocks, tensor), tensor.dtype, shape)
    return ir.Tensor(np.concatenate(list(_column_blocks(tensor))), tensor.dtype)


def _column_blocks(tensor: ir.TensorProtocol) -> Iterator[Array]:
    """The transpose, a few rows at a time."""
    array = read(tensor)
    words = array.view(f"u{array.itemsize}")  # NumPy copies its own types much faster than bfloat16
    for start in range(0, array.shape[1], _ROWS_A_BLOCK):
        block = words[:, start : start + _ROWS_A_BLOCK].copy()
        yield np.ascontiguousarray(block.T).view(array.dtype)


def _is_transpose(table: ir.TensorProtocol, tensor: ir.TensorProtocol) -> bool:
    rows = read(table)
    return all(
        block.tobytes() == rows[i * _ROWS_A_BLOCK :][:_ROWS_A_BLOCK].tobytes()
        for i, block in enumerate(_column_blocks(tensor))
    )
