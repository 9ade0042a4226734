"""Writing short runs of nodes that are valid in every opset from 13 on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir

from ortgdn import schemas
from ortgdn.graph.dtypes import FLOAT, INT64

OLDEST_OPSET = 13
END = np.iinfo(np.int64).max

Dim = int | ir.SymbolicDim | None


def dtype_of(value: ir.Value) -> ir.DataType:
    assert value.dtype is not None, f"{value.name} has no type"
    return value.dtype


def dims_of(value: ir.Value) -> list[Dim]:
    assert value.shape is not None, f"{value.name} has no shape"
    return list(value.shape)


def typed(value: ir.Value, dtype: ir.DataType, dims: Sequence[Dim]) -> ir.Value:
    value.dtype = dtype
    value.shape = ir.Shape(dims)
    return value


def weight_named(name: str, tensor: ir.TensorProtocol) -> ir.Value:
    """An initializer that no graph holds yet."""
    return typed(ir.Value(name=name, const_value=tensor), tensor.dtype, tensor.shape.numpy())


def _attribute(name: str, value: Any) -> Any:
    """Spares `ir.node` its guess at the type of these, which costs more than all the rest."""
    if isinstance(value, ir.Tensor):
        return ir.Attr(name, ir.AttributeType.TENSOR, value)
    if isinstance(value, list) and value and all(type(item) is int for item in value):
        return ir.AttrInt64s(name, value)
    return value


class Builder:
    """Collects nodes in order, and their weights, naming all under `prefix`."""

    def __init__(self, prefix: str) -> None:
        self.prefix = prefix
        self.nodes: list[ir.Node] = []
        self.weights: list[ir.Value] = []

    def node(
        self,
        op_type: str,
        *inputs: ir.Value | None,
        outputs: int = 1,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Node:
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        name = f"{self.prefix}/{op_type}_{len(self.nodes)}"
        attributes = {key: _attribute(key, value) for key, value in attributes.items()}
        node = ir.node(op_type, given, attributes, domain=domain, num_outputs=outputs, name=name)
        for index, output in enumerate(node.outputs):
            output.name = f"{name}:{index}"
        self.nodes.append(node)
        return node

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(op_type, *inputs, **attributes).outputs[0]

    def library_node(
        self, name: str, inputs: Mapping[str, ir.Value | None], outputs: int, **attributes: Any
    ) -> ir.Node:
        """One of the library's ops, whose `inputs` go by their names in its schema."""
        op = schemas.ops()[name]
        operands = (inputs.get(port.name) for port in op.inputs)
        return self.node(name, *operands, outputs=outputs, domain=op.domain, **attributes)

    def constant(self, data: npt.ArrayLike, dtype: ir.DataType = INT64) -> ir.Value:
        array = np.asarray(data).astype(dtype.numpy())
        return typed(self.op("Constant", value=ir.Tensor(array, dtype)), dtype, array.shape)

    def weight(self, tensor: ir.TensorProtocol) -> ir.Value:
        """An initializer, which the caller registers along with the nodes."""
        self.weights.append(weight_named(f"{self.prefix}/weight_{len(self.weights)}", tensor))
        return self.weights[-1]

    def cast(self, x: ir.Value, source: ir.DataType, target: ir.DataType) -> ir.Value:
        return x if source == target else self.op("Cast", x, to=int(target))

    def slice(self, x: ir.Value, start: int, stop: int, axis: int = -1) -> ir.Value:
        return self.op("Slice", x, *(self.constant([i]) for i in (start, stop, axis)))

    def split(self, x: ir.Value, sizes: Sequence[int], axis: int = -1) -> Sequence[ir.Value]:
        return self.node("Split", x, self.constant(sizes), outputs=len(sizes), axis=axis).outputs

    def reshape(self, x: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self.op("Reshape", x, self.constant(shape))

    def unsqueeze(self, x: ir.Value, *axes: int) -> ir.Value:
        return self.op("Unsqueeze", x, self.constant(axes))

    def dim(self, x: ir.Value, axis: int) -> ir.Value:
        """The size of one axis, as a tensor of shape `[1]`."""
        return self.op("Gather", self.op("Shape", x), self.constant([axis]))

    def positions(self, x: ir.Value, axis: int) -> ir.Value:
        """0, 1, ... along one axis of `x`."""
        size = self.op("Gather", self.op("Shape", x), self.constant(axis))
        return self.op("Range", self.constant(0), size, self.constant(1))

    def full(
        self, rows: ir.Value, trailing: Sequence[int], fill: float, dtype: ir.DataType
    ) -> ir.Value:
        """A tensor of `rows` by `trailing`, where `rows` comes from `dim`."""
        shape = self.op("Concat", rows, self.constant(trailing), axis=0) if trailing else rows
        filled = self.op("ConstantOfShape", shape, value=ir.Tensor(np.full(1, fill, np.float32)))
        return self.cast(filled, FLOAT, dtype)

    def where(
        self, keep: ir.Value, x: ir.Value, dtype: ir.DataType, fill: ir.Value | float
    ) -> ir.Value:
        """`x` where `keep`, else `fill`. The CPU provider has no bfloat16 `Where`."""
        wide = FLOAT if dtype == ir.DataType.BFLOAT16 else dtype
        if isinstance(fill, ir.Value):
            other = self.cast(fill, dtype, wide)
        else:
            other = self.constant(fill, wide)
        return self.cast(self.op("Where", keep, self.cast(x, dtype, wide), other), wide, dtype)
