"""Recognising products of activations and a weight, in the forms that exporters give them."""

from dataclasses import dataclass

import onnx_ir as ir

from ortgdn.graph.flow import Flow, Kind, input_at, literal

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
    }
)
_QUANTIZERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})


@dataclass(frozen=True)
class Matrix:
    """A weight as it is stored, and what the graph does to it before the product."""

    tensor: ir.TensorProtocol
    dtype: ir.DataType
    transposed: bool = False
    quantized: bool = False

    @property
    def width(self) -> int:
        return int(self.tensor.shape.numpy()[0 if self.transposed else 1])


def matrix(value: ir.Value | None) -> Matrix | None:
    """Resolve a constant matrix without reading it, as unoptimised graphs leave it to be folded."""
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
    dtype, transposed, quantized = tensor.dtype, False, False
    for node in reversed(steps):
        if node.op_type == "Transpose":
            transposed ^= list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]
        elif node.op_type == "Cast":
            dtype = ir.DataType(node.attributes.get_int("to", 0))
        elif node.op_type == "DequantizeLinear":
            scale = literal(input_at(node, 1))
            dtype, quantized = scale.dtype if scale else ir.DataType.FLOAT, True
    return Matrix(tensor, dtype, transposed, quantized)


def is_projection(node: ir.Node | None, flow: Flow) -> bool:
    """Whether `node` multiplies activations by a weight."""
    if node is None or node.op_type not in _PRODUCTS:
        return False
    kinds = [flow.kind(value) for value in flow.operands(node)[:2]]
    if kinds != [Kind.DATA, Kind.CONSTANT]:
        return False
    # A recurrence that starts from zeros multiplies by a constant too, but by one for each head.
    weight = flow.operands(node)[1]
    return node.op_type != "MatMul" or matrix(weight) is not None or len(weight.shape or ()) == 2


def starts_projection(node: ir.Node, flow: Flow) -> bool:
    return node.op_type in _QUANTIZERS or is_projection(node, flow)


def output_width(node: ir.Node) -> int | None:
    if "N" in node.attributes:
        return node.attributes.get_int("N")
    if (weight := matrix(input_at(node, 1))) is None:
        return None
    flipped = bool(node.attributes.get_int("transB", 0))
    return Matrix(weight.tensor, weight.dtype, weight.transposed != flipped).width


def float_type(node: ir.Node) -> ir.DataType:
    """The type of the activations around a projection, as its weights or scales tell it."""
    for value in node.inputs[1:]:
        weight = matrix(value) or literal(value)
        if weight is not None and weight.dtype.is_floating_point():
            return weight.dtype
    return ir.DataType.FLOAT


def projection_behind(value: ir.Value, flow: Flow, inside: set[ir.Value]) -> ir.Node | None:
    """The projection whose result `value` is, as it stands or finished off element by element.

    A bias, a dequantisation, a padding mask or a low-rank adapter belongs to the projection and
    stays in front of the layer. `dt_bias` and the values `inside` the layer do not.
    """
    node = value.producer()
    if node is None or value in inside:
        return None
    if is_projection(node, flow):
        return node
    assert node.graph is not None
    if node.op_type == "Add" and _feeds_softplus(value):
        return None
    if node.op_type == "Where" and any(t.numpy().any() for t in map(literal, node.inputs) if t):
        return None  # a mask fills with zeros
    follows = {"Cast": "MatMulInteger", "Reshape": "Gemm"}.get(node.op_type)
    if follows is None and node.op_type not in ("Add", "Mul", "Where"):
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
