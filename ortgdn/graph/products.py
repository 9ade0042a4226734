"""Recognising products of activations and a weight, in the forms that exporters give them."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from ortgdn.graph import fp8
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.flow import Flow, Kind
from ortgdn.graph.matching import input_at, literal, op_name, transposes

_PRODUCTS = frozenset(
    {
        "MatMul",
        "Gemm",
        "FusedMatMul",
        "MatMulNBits",
        "MatMulBnb4",
        "MatMulInteger",
        "MatMulIntegerToFloat",
        "DynamicQuantizeMatMul",
        "QLinearMatMul",
    }
)
QUANTIZERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})
_REQUANTIZERS = ("QuantizeLinear", "DequantizeLinear")


@dataclass(frozen=True)
class StoredWeight:
    """A constant as it is stored, and what the graph does to it before a product."""

    value: ir.Value
    tensor: ir.TensorProtocol
    types: tuple[ir.DataType, ...]
    """As stored, and after each step that gives it another."""
    transposed: bool = False
    dequantized: bool = False

    @property
    def dtype(self) -> ir.DataType:
        """The type that the product sees."""
        return self.types[-1]

    @property
    def quantized(self) -> bool:
        """Whether it is dequantised, or rounded by a cast before the last."""
        return self.dequantized or not set(self.types) <= {self.types[0], self.dtype, FLOAT}

    @property
    def width(self) -> int:
        return int(self.tensor.shape.numpy()[0 if self.transposed else 1])


def stored_weight(value: ir.Value | None) -> StoredWeight | None:
    """Resolve a constant without reading it, as unoptimised graphs leave it to be folded."""
    if value is None:
        return None
    if (tensor := literal(value)) is not None:
        return StoredWeight(value, tensor, (tensor.dtype,))
    node = value.producer()
    if not node or node.op_type not in ("Identity", "Transpose", "Cast", "DequantizeLinear"):
        return None
    if (weight := stored_weight(input_at(node, 0))) is None:
        return None
    if node.op_type == "Transpose":
        flipped = replace(weight, transposed=weight.transposed != flips(node))
        return flipped if len(weight.tensor.shape) == 2 else None
    if node.op_type == "Cast":
        return replace(weight, types=(*weight.types, ir.DataType(node.attributes.get_int("to", 0))))
    if node.op_type == "DequantizeLinear":
        scale = literal(input_at(node, 1))
        types = (*weight.types, scale.dtype if scale else FLOAT)
        return replace(weight, types=types, dequantized=True)
    return weight


def flips(node: ir.Node) -> bool:
    """Whether `node` transposes the matrix that it is given."""
    return transposes(node, (1, 0))


def matrix(value: ir.Value | None) -> StoredWeight | None:
    """As `stored_weight`, if that has two axes. It may also be widened from FP8."""
    if (wide := fp8.widened(value)) and (codes := literal(wide.codes)) and len(codes.shape) == 2:
        return StoredWeight(wide.codes, codes, (codes.dtype, wide.dtype), dequantized=True)
    weight = stored_weight(value)
    return weight if weight and len(weight.tensor.shape) == 2 else None


def is_projection(node: ir.Node | None, flow: Flow) -> bool:
    """Whether `node` multiplies activations by a weight."""
    if node is not None and _is_fused(node):
        return True
    if node is None or node.op_type not in _PRODUCTS:
        return False
    x, weight = input_at(node, 0), _weight(node)
    if (
        x is None
        or weight is None
        or (flow.kind(x), flow.kind(weight)) != (Kind.DATA, Kind.CONSTANT)
    ):
        return False
    # A recurrence that starts from zeros multiplies by a constant too, but by one for each head.
    return node.op_type != "MatMul" or matrix(weight) is not None or len(weight.shape or ()) == 2


def starts_projection(node: ir.Node, flow: Flow) -> bool:
    """Whether `node` is a projection, or quantises the input of one."""

    def leads_to_one(node: ir.Node) -> bool:
        passes_on = node.op_type in (*QUANTIZERS, "DequantizeLinear", "Reshape")
        users = node.outputs[0].consumers() if passes_on else ()
        return is_projection(node, flow) or any(map(leads_to_one, users))

    return leads_to_one(node) if node.op_type in QUANTIZERS else is_projection(node, flow)


def _weight(node: ir.Node) -> ir.Value | None:
    return input_at(node, 3 if node.op_type == "QLinearMatMul" else 1)


def _is_fused(node: ir.Node) -> bool:
    return op_name(node) == "Projection"


def output_width(result: ir.Value) -> int | None:
    """The channels of a projection's result."""
    node = result.producer()
    assert node is not None
    if _is_fused(node):  # each matrix takes three inputs, and so does what precedes them
        rows = literal(input_at(node, 3 * (result.index() or 0) + 3))
        return int(rows.shape.numpy()[0]) if rows and "activation" not in node.attributes else None
    if "N" in node.attributes:
        return node.attributes.get_int("N")
    if (weight := matrix(_weight(node))) is None:
        return None
    flipped = bool(node.attributes.get_int("transB", 0))
    return replace(weight, transposed=weight.transposed != flipped).width


def float_type(node: ir.Node) -> ir.DataType:
    """The type of the activations around a projection, as its weights or scales tell it."""
    if _is_fused(node) and node.inputs[0] and node.inputs[0].dtype:
        return node.inputs[0].dtype
    for value in node.inputs[3 if _is_fused(node) else 1 :]:
        weight = matrix(value) or literal(value)
        if weight is not None and weight.dtype.is_floating_point():
            return weight.dtype
    return FLOAT


def projection_behind(value: ir.Value, flow: Flow, inside: set[ir.Value]) -> ir.Value | None:
    """The projection's result that `value` is, as it stands or finished off element by element.

    A bias, a quantisation, a padding mask or a low-rank adapter belongs to the projection and
    stays in front of the layer. `dt_bias` and the values `inside` the layer do not.
    """
    node = value.producer()
    if node is None or value in inside:
        return None
    if is_projection(node, flow):
        return value
    assert node.graph is not None
    if node.op_type == "Add" and _feeds_softplus(value):
        return None
    if node.op_type == "Where" and any(t.numpy().any() for t in map(literal, node.inputs) if t):
        return None  # a mask fills with zeros
    follows = {"Cast": "MatMulInteger", "Reshape": "Gemm"}.get(node.op_type)
    if follows is None and node.op_type not in ("Add", "Mul", "Where", *_REQUANTIZERS):
        return None
    for operand in flow.operands(node):
        producer = operand.producer()
        if producer is None or follows not in (None, producer.op_type):
            continue
        if flow.readers(operand, node.graph) == [node] and (
            found := projection_behind(operand, flow, inside)
        ):
            return found
    return None


def _feeds_softplus(value: ir.Value) -> bool:
    return any(
        node.op_type == "Softplus" or (node.op_type == "Cast" and _feeds_softplus(node.outputs[0]))
        for node in value.consumers()
    )
