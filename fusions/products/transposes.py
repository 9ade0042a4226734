"""Giving a `MatMul`'s weight a row for each output, without holding it twice."""

import functools
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.products.matching import is_op
from ortgdn.graph.builder import typed
from ortgdn.graph.editing import redirect
from ortgdn.graph.flow import literal
from ortgdn.graph.streamed import Array, StreamedTensor, read

_ROWS_A_BLOCK = 256
"""Few enough that a block's columns stay in the cache."""


def require_transposable(weight: ir.Value) -> None:
    """Decline a weight that something will go on reading as it is stored."""
    if weight.is_graph_output():
        raise DeclinedError("its weights are an output, and would be stored twice")
    for node, index in weight.uses():
        if is_op(node, "Cast", "Identity"):
            require_transposable(node.outputs[0])
        elif not _flips(node) and not (index and is_op(node, "MatMul", "FusedMatMul", "Gemm")):
            raise DeclinedError(
                f"{node.op_type} reads its weights too, so they would be stored twice"
            )


def _flips(node: ir.Node) -> bool:
    return is_op(node, "Transpose") and node.attributes.get_ints("perm", [1])[0] == 1


class Transposes:
    """Makes each weight's transpose once."""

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

    def of(self, weight: ir.Value) -> ir.Value:
        if weight not in self._made:
            tensor = literal(weight)
            assert tensor is not None
            self._made[weight] = self._embedding_of(tensor) or self._new(weight, tensor)
            for node in filter(_flips, weight.consumers()):
                if not node.outputs[0].is_graph_output():
                    redirect(node.outputs[0], self._made[weight])
                    self.replaced.append(node.outputs[0])
        return self._made[weight]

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

    def _new(self, weight: ir.Value, tensor: ir.TensorProtocol) -> ir.Value:
        shape = tensor.shape.numpy()[::-1]
        result: ir.TensorProtocol
        if isinstance(tensor, ir.ExternalTensor | ir.LazyTensor):
            result = StreamedTensor(functools.partial(_column_blocks, tensor), tensor.dtype, shape)
        else:
            result = ir.Tensor(np.concatenate(list(_column_blocks(tensor))), tensor.dtype)
        name = f"{weight.name}.transposed"
        while name in self._graph.initializers:
            name += "_"
        result.name = name
        value = typed(ir.Value(name=name, const_value=result), tensor.dtype, shape)
        self._graph.register_initializer(value)
        return value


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
