"""Small questions about a value: what makes it, what reads it, and what it holds."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgdn import schemas
from ortgdn.graph.dtypes import FLOAT, INT64
from ortgdn.schemas import CONTRIB_DOMAIN

RMS_NORMS = ("SimplifiedLayerNormalization", "RMSNormalization")
LOOKUPS = ("Gather", "GatherBlockQuantized")
_PLAIN_CONSTANTS = {
    "value_int": INT64,
    "value_ints": INT64,
    "value_float": FLOAT,
    "value_floats": FLOAT,
}
_CONTRIB_OPS = frozenset(
    {
        "BranchwiseRMSNorm",
        "FusedMatMul",
        "GatedAdd",
        "GatherBlockQuantized",
        "GroupQueryAttention",
        "HyperConnectionLowRankMix",
        "HyperConnectionPostMix",
        "HyperConnectionPreMix",
        "MatMulNBits",
        "MoE",
        "QMoE",
        "QuickGelu",
        "ScaledSiLU",
        "SkipSimplifiedLayerNormalization",
        "SwiGLU",
    }
)
_TYPED_AS_INPUT = {
    **dict.fromkeys(["Add", "Gather", "GatherElements", "Identity", "Mul", "Reshape", "Slice"], 0),
    "SkipSimplifiedLayerNormalization": 0,
    "GatedAdd": 0,
    "GatherBlockQuantized": 2,
    "Unsqueeze": 0,
}


def literal(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of a `Constant` node, or of an initializer that a caller cannot override."""
    if value is None or value.is_graph_input():
        return None
    node = value.producer()
    if node is None or node.op_type != "Constant":
        return value.const_value
    for name, attribute in node.attributes.items():
        if name == "value":
            tensor: ir.TensorProtocol = attribute.value  # `as_tensor` checks a protocol, slowly
            return tensor
        if name in _PLAIN_CONSTANTS:
            return ir.Tensor(np.array(attribute.value, _PLAIN_CONSTANTS[name].numpy()))
    return None


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def declared_type(value: ir.Value) -> ir.DataType | None:
    node = value.producer()
    if value.dtype is None and node is not None and node.op_type == "Cast":
        return ir.DataType(node.attributes.get_int("to", 0))
    return value.dtype


def op_name(node: ir.Node) -> str | None:
    """The library's op that `node` runs, without the number that its name may have."""
    op = schemas.op_of(node.domain, node.op_type)
    return op.name if op else None


def is_op(node: ir.Node, *op_types: str) -> bool:
    """Whether `node` is one of these stock ops, and no namesake from another domain."""
    domain = CONTRIB_DOMAIN if node.op_type in _CONTRIB_OPS else ""
    return node.op_type in op_types and node.domain == domain and not node.overload


def made_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    node = value.producer() if value else None
    return node if node and is_op(node, *op_types) else None


def operand(node: ir.Node, index: int = 0) -> ir.Value:
    """An input that the op's schema requires."""
    if (value := input_at(node, index)) is None:
        raise LookupError(f"{node.op_type} has no input {index}")
    return value


def attribute_values(node: ir.Node) -> dict[str, Any]:
    return {name: attribute.value for name, attribute in node.attributes.items()}


def behind(value: ir.Value, *op_types: str) -> ir.Value:
    """What a run of these ops made `value` of."""
    while node := made_by(value, *op_types):
        value = operand(node)
    return value


def transposes(node: ir.Node, order: Sequence[int]) -> bool:
    """Whether `node` puts the axes of a tensor of that rank in this order."""
    if not is_op(node, "Transpose"):
        return False
    return [*node.attributes.get_ints("perm", range(len(order))[::-1])] == [*order]


def either_order(node: ir.Node | None) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The two operands of a commutative node, both ways round; nothing for None."""
    if node is not None:
        yield operand(node, 0), operand(node, 1)
        yield operand(node, 1), operand(node, 0)


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def is_private(value: ir.Value, readers: int = 1) -> bool:
    """Whether `value` is read just so many times, and nowhere outside its graph."""
    uses = value.uses()
    inside = all(use.node.graph is value.graph for use in uses)
    return len(uses) == readers and inside and not value.is_graph_output()


def only_reader(value: ir.Value, *op_types: str) -> ir.Node | None:
    node = value.consumers()[0] if is_private(value) else None
    return node if node and is_op(node, *op_types) else None


def scalar(value: ir.Value | None) -> float | None:
    """The value of a constant that broadcasts to any tensor without changing its shape."""
    tensor = literal(value)
    is_scalar = tensor is not None and tensor.size == 1 and len(tensor.shape) <= 1
    return float(tensor.numpy().item()) if tensor is not None and is_scalar else None


def from_the_end(axis: int, x: ir.Value) -> int:
    """An axis of `x` as a negative number, if the rank is declared."""
    return axis - len(x.shape) if axis >= 0 and x.shape is not None else axis


def only_axis(node: ir.Node, x: ir.Value) -> int | None:
    """The one axis of `x` that a reduction or `Unsqueeze` names, `from_the_end`."""
    given = literal(input_at(node, 1))
    axes = given.numpy().ravel().tolist() if given else node.attributes.get_ints("axes", [])
    return from_the_end(axes[0], x) if len(axes) == 1 else None


def element_type(value: ir.Value) -> ir.DataType | None:
    """The type that the graph declares, or that follows from the nodes before `value`."""
    while (declared := declared_type(value)) is None:
        if (tensor := literal(value)) is not None:
            return tensor.dtype
        if (node := made_by(value, *_TYPED_AS_INPUT)) is None:
            return None
        value = operand(node, _TYPED_AS_INPUT[node.op_type])
    return declared
