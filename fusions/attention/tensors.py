"""The types and shapes of the values around attention, worked out rather than taken on trust.

Each token axis stands as a large prime, so that a shape shows where those axes went.
"""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.graph import products
from ortgdn.graph.dims import reshape_target, static_dims
from ortgdn.graph.flow import Flow
from ortgdn.graph.matching import RMS_NORMS, input_at, literal, made_by, operand

Shape = tuple[int, ...]
PADDED, PACKED = (1_000_003, 1_000_033), (1_000_003,)
"""The token axes of the two kinds of decoder."""
ROTARIES = ("RotaryEmbedding", "MRotaryEmbedding")
RESHAPES = ("Identity", "Reshape", "Squeeze", "Unsqueeze")
"""These keep the order of the elements."""
_ELEMENTWISE = ("Add", "Sub", "Mul", "Div", "Max", "Min", "Sigmoid", "Tanh", "Neg", "Where")
_MOST_NUMBERS = 8


@dataclass(frozen=True)
class Tensor:
    dtype: ir.DataType
    shape: Shape
    origin: ir.Value | None = None
    """The input of the product that it comes from. Tensors of one origin have the same tokens."""
    numbers: Array | None = None
    """The elements of a few integers that follow from shapes and constants."""


class Tensors(dict[ir.Value, Tensor]):
    """It starts from constants, from ids and from the results of products, and holds no guess."""

    def __init__(self, graph: ir.Graph, tokens: Shape) -> None:
        self.tokens, flow = tokens, Flow(graph)
        for value in (*graph.inputs, *graph.initializers.values()):
            self._add(value, self._stored)
        for node in graph:
            infer = self._product if products.is_projection(node, flow) else self._computed
            for value in node.outputs:
                self._add(value, self._stored if node.op_type == "Constant" else infer)

    def numbers(self, value: ir.Value | None) -> list[int] | None:
        known = self.get(value) if value else None
        return None if known is None or known.numbers is None else known.numbers.ravel().tolist()

    def shape(self, value: ir.Value) -> Shape | None:
        return self[value].shape if value in self else None

    def span(self, node: ir.Node, output: ir.Value) -> tuple[int, range]:
        """The axis that a `Split` or `Slice` cuts, and what `output` has of it."""
        shape = self[operand(node)].shape
        if node.op_type == "Split":
            axis, count = range(len(shape))[node.attributes.get_int("axis", 0)], len(node.outputs)
            even = [-(-shape[axis] // count)] * count
            ends = np.cumsum([0, *(self._ints(node, 1) if input_at(node, 1) else even)]).tolist()
            index = output.index() or 0
            return axis, range(shape[axis])[ends[index] : ends[index + 1]]
        [start], [stop] = self._ints(node, 1), self._ints(node, 2)
        [axis], [step] = (self._ints(node, i) if input_at(node, i) else [i - 3] for i in (3, 4))
        if step != 1:
            raise ValueError
        return range(len(shape))[axis], range(shape[axis])[start:stop]

    def _add(self, value: ir.Value, infer: Callable[[ir.Value], Tensor | None]) -> None:
        with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError):
            if tensor := infer(value):
                self[value] = tensor

    def _ints(self, node: ir.Node, index: int) -> list[int]:
        if (numbers := self.numbers(operand(node, index))) is None:
            raise LookupError
        return numbers

    def _stored(self, value: ir.Value) -> Tensor | None:
        if (tensor := literal(value)) is not None:
            few = tensor.dtype.is_integer() and tensor.size <= _MOST_NUMBERS
            numbers = tensor.numpy() if few else None
            return Tensor(tensor.dtype, tuple(tensor.shape.numpy()), None, numbers)
        dims = static_dims(value)
        if value.name in ("input_ids", "position_ids") and value.dtype and dims:
            for axes in ((), (3,)):
                if dims[: len(axes)] == [*axes] and len(dims) == len(axes) + len(self.tokens):
                    return Tensor(value.dtype, (*axes, *self.tokens))
        return None

    def _product(self, value: ir.Value) -> Tensor | None:
        node, width = value.producer(), products.output_width(value)
        if not node or not width or (value.shape and len(value.shape) != len(self.tokens) + 1):
            return None
        origin = operand(node)
        if (reordered := made_by(origin, "Gather")) and reordered.attributes.get_int("axis") == -1:
            origin = operand(reordered)
        return Tensor(value.dtype or products.float_type(node), (*self.tokens, width), origin)

    def _computed(self, value: ir.Value) -> Tensor | None:
        node = value.producer()
        assert node is not None
        if node.overload or (node.domain and node.op_type not in ROTARIES):
            return None
        if node.op_type in (*_ELEMENTWISE, "Concat"):
            return self._combined(node)
        x = self[operand(node)]
        if node.op_type in ROTARIES or node.op_type == "Identity":
            return x
        if node.op_type in RMS_NORMS:  # the gain decides the type
            return None if value.index() else replace(x, dtype=self[operand(node, 1)].dtype)
        if node.op_type == "Cast":
            dtype = ir.DataType(node.attributes.get_int("to", 0))
            exact = dtype in (ir.DataType.INT32, ir.DataType.INT64)
            return replace(x, dtype=dtype, numbers=x.numbers if exact else None)
        if node.op_type == "Shape":
            start, end = (node.attributes.get_int(name) for name in ("start", "end"))
            return _of_numbers(np.array(x.shape[start:end], np.int64))
        if node.op_type in RESHAPES:
            shape = self._reshaped(node, x.shape)
            numbers = None if x.numbers is None else x.numbers.reshape(shape)
            return replace(x, shape=shape, numbers=numbers)
        return self._moved(node, value, x)

    def _combined(self, node: ir.Node) -> Tensor:
        parts = [self[operand(node, index)] for index in range(len(node.inputs))]
        shapes, numbers = [x.shape for x in parts], [x.numbers for x in parts]
        counted = [x for x in numbers if x is not None]
        if len(counted) == len(parts) and node.op_type in ("Concat", "Mul"):
            joins = node.op_type == "Concat"
            return _of_numbers(np.concatenate(counted) if joins else np.multiply(*counted))
        if node.op_type == "Concat":
            axis = range(len(shapes[0]))[node.attributes.get_int("axis", 0)]
            shape = _with(shapes[0], axis, sum(each[axis] for each in shapes))
        else:
            shape = np.broadcast_shapes(*shapes)
        origins = {x.origin for x in parts} - {None}
        return Tensor(parts[-1].dtype, shape, origins.pop() if len(origins) == 1 else None)

    def _moved(self, node: ir.Node, value: ir.Value, x: Tensor) -> Tensor | None:
        if node.op_type == "Transpose":
            order = node.attributes["perm"].as_ints()
            return Tensor(x.dtype, tuple(x.shape[axis] for axis in order), x.origin)
        if node.op_type in ("Split", "Slice"):
            axis, span = self.span(node, value)
            numbers = None if x.numbers is None else x.numbers.take(span, axis)
            return Tensor(x.dtype, _with(x.shape, axis, len(span)), x.origin, numbers)
        if node.op_type == "Gather" and not node.attributes.get_int("axis", 0):
            rows = self[operand(node, 1)]
            if x.numbers is not None and rows.numbers is not None:
                return _of_numbers(x.numbers.take(rows.numbers, 0))
            return Tensor(x.dtype, (*rows.shape, *x.shape[1:]))
        return None

    def _reshaped(self, node: ir.Node, old: Shape) -> Shape:
        given = self._ints(node, 1)
        if node.op_type == "Reshape":
            return tuple(reshape_target(old, given, node.attributes.get_int("allowzero", 0)))
        if node.op_type == "Squeeze":
            new = np.delete(old, given).tolist()
        else:
            new = list(old)
            for axis in sorted(axis % (len(old) + len(given)) for axis in given):
                new.insert(axis, 1)
        if math.prod(new) != math.prod(old):
            raise ValueError
        return tuple(new)


def _with(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def _of_numbers(numbers: Array) -> Tensor:
    numbers = np.asarray(numbers)
    few = numbers.size <= _MOST_NUMBERS
    return Tensor(ir.DataType.INT64, numbers.shape, None, numbers if few else None)
