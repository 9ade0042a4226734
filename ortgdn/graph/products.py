"""Recognising products of activations and a weight, in the forms that exporters give them."""

from dataclasses import dataclass

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.graph import fp8
from ortgdn.graph.flow import Flow, Kind
from ortgdn.graph.matching import input_at, literal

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
    """A weight as it is stored, and what the graph does to it before the product."""

    tensor: ir.TensorProtocol
    dtype: ir.DataType
    transposed: bool = False
    quantized: bool = False
    """Whether it is dequantised, or rounded by a cast before the last."""

    @property
    def width(self) -> int:
        return int(self.tensor.shape.numpy()[0 if self.transposed else 1])


def matrix(value: ir.Value | None) -> StoredWeight | None:
    """Resolve a constant matrix without reading it, as unoptimised graphs leave it to be folded."""
    if (wide := fp8.widened(value)) and (codes := literal(wide.codes)) and len(codes.shape) == 2:
        return StoredWeight(codes, wide.dtype, quantized=True)
    steps = []
    while (tensor := literal(value)) is None:
        node = value.producer() if value else None
        if node is None or node.op_type not in (
            "Identity",
            "Transpose",
            "Cast",
            "DequantizeLinear",
        ):
            return None
        steps.append(node)
        value = input_at(node, 0)
    if len(tensor.shape) != 2:
        return None
    dtype, transposed = tensor.dtype, False
    casts = [node.attributes.get_int("to", 0) for node in steps if node.op_type == "Cast"]
    quantized = any(to not in (casts[0], dtype, ir.DataType.FLOAT) for to in casts)
    for node in reversed(steps):
        if node.op_type == "Transpose":
            transposed ^= list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]
        elif node.op_type == "Cast":
            dtype = ir.DataType(node.attributes.get_int("to", 0))
        elif node.op_type == "DequantizeLinear":
            scale = literal(input_at(node, 1))
            dtype, quantized = scale.dtype if scale else ir.DataType.FLOAT, True
    return StoredWeight(tensor, dtype, transposed, quantized)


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
    op = schemas.op_of(node.domain, node.op_type)
    return op is not None and op.name == "Projection"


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
    return StoredWeight(weight.tensor, weight.dtype, weight.transposed != flipped).width


def float_type(node: ir.Node) -> ir.DataType:
    """The type of the activations around a projection, as its weights or scales tell it."""
    if _is_fused(node) and node.inputs[0] and node.inputs[0].dtype:
        return node.inputs[0].dtype
    for value in node.inputs[3 if _is_fused(node) else 1 :]:
        weight = matrix(value) or literal(value)
        if weight is not None and weight.dtype.is_floating_point():
            return weight.dtype
    return ir.DataType.FLOAT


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
