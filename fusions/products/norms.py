"""Moving an RMS norm into the nodes that read it."""

import dataclasses
from dataclasses import dataclass

import onnx_ir as ir

from ortgdn.fusions.products.fused import GAIN, INPUT, signature_of
from ortgdn.graph.builder import Builder
from ortgdn.graph.dims import static_dims
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.editing import insert, redirect
from ortgdn.graph.matching import (
    RMS_NORMS,
    either_order,
    element_type,
    from_the_end,
    input_at,
    is_used,
    literal,
    made_by,
    only_axis,
    operand,
    scalar,
)

_SUM = 3
"""The output of `SkipSimplifiedLayerNormalization` that holds the sum of its inputs."""


@dataclass(frozen=True)
class _Norm:
    input: ir.Value
    gain: ir.Value
    epsilon: float
    skip: ir.Node | None = None
    """The node whose first two inputs add up to what is normalised."""


def absorb_norm(value: ir.Value) -> bool:
    """If `value` is a norm that only fused nodes read, let each of them compute it."""
    readers = value.consumers()
    signatures = [signature_of(node) if index == INPUT else None for node, index in value.uses()]
    if not readers or value.is_graph_output():  # a Skip norm's sum may have lost them to an `Add`
        return False
    if not all(signatures) or any(node.inputs[GAIN] for node in readers):
        return False
    assert signatures[0] is not None
    dtype, columns = signatures[0].dtype, signatures[0].forms[0].columns
    norm = _skip_norm(value) or _norm(uncast(value, dtype), dtype)
    if norm is None or norm.epsilon < 0 or _dims(norm.gain) != [columns]:
        return False
    gain_type = element_type(norm.gain)
    if gain_type is None or gain_type not in (dtype, FLOAT):
        return False
    if norm.skip:
        norm = dataclasses.replace(norm, input=_add_apart(norm.skip, dtype))
    elif (source := in_type(norm.input, dtype)) is not None:
        norm = dataclasses.replace(norm, input=source)
    else:
        return False
    norm.gain.dtype = gain_type
    for node in readers:
        node.replace_input_with(INPUT, norm.input)
        node.replace_input_with(GAIN, norm.gain)
        node.attributes["epsilon"] = ir.AttrFloat32("epsilon", norm.epsilon)
    return True


def _dims(value: ir.Value) -> list[int | str | None] | None:
    if (tensor := literal(value)) is not None:
        return list(tensor.shape.numpy())
    if value.shape is None and (cast := made_by(value, "Cast", "Identity")):
        return _dims(operand(cast))
    return static_dims(value)


def uncast(value: ir.Value, dtype: ir.DataType) -> ir.Value:
    """`value` before its casts to float or `dtype`, which change only its precision."""
    while (cast := made_by(value, "Cast")) and element_type(value) in (dtype, FLOAT):
        value = operand(cast)
    return value


def in_type(value: ir.Value, dtype: ir.DataType) -> ir.Value | None:
    """`value`, or what it was widened from, in the type of the products."""
    if element_type(value) == FLOAT != dtype and (cast := made_by(value, "Cast")):
        value = operand(cast)
    return value if element_type(value) == dtype else None


def _skip_norm(value: ir.Value) -> _Norm | None:
    node = made_by(value, "SkipSimplifiedLayerNormalization")
    if node is None or value.index() != 0 or input_at(node, 3):
        return None
    if any(is_used(other) for other in node.outputs[1:_SUM]):
        return None
    return _Norm(operand(node), operand(node, 2), node.attributes.get_float("epsilon", 1e-12), node)


def _add_apart(skip: ir.Node, dtype: ir.DataType) -> ir.Value:
    """The sum that `skip` normalises, from an `Add` that takes over its readers."""
    build = Builder(skip.outputs[0].name or "")
    total = build.op("Add", operand(skip, 0), operand(skip, 1))
    total.dtype, total.shape = dtype, skip.outputs[0].shape
    insert(build, skip)
    if len(skip.outputs) > _SUM and (name := skip.outputs[_SUM].name):
        redirect(skip.outputs[_SUM], total)
        total.name = name
    return total


def _norm(value: ir.Value, dtype: ir.DataType) -> _Norm | None:
    if node := made_by(value, *RMS_NORMS):
        x, get = operand(node), node.attributes
        if value.index() != 0 or from_the_end(get.get_int("axis", -1), x) != -1:
            return None
        return _Norm(x, operand(node, 1), get.get_float("epsilon", 1e-5))
    for unit, gain in either_order(made_by(value, "Mul")):
        if found := over_its_rms(uncast(unit, dtype)):
            return _Norm(found[0], gain, found[1])
    return None


def over_its_rms(value: ir.Value) -> tuple[ir.Value, float] | None:
    """`x` and the epsilon, if `value` is `x / sqrt(mean(x^2) + epsilon)` along the last axis."""
    for x, root in _quotients(value):
        if (epsilon := _epsilon_under(root, x)) is not None:
            return x, epsilon
    return None


def _quotients(value: ir.Value) -> list[tuple[ir.Value, ir.Value]]:
    """The ways to read `value` as a dividend and a divisor."""
    if node := made_by(value, "Div"):
        return [(operand(node, 0), operand(node, 1))]
    found = []
    for x, factor in either_order(made_by(value, "Mul")):
        if node := made_by(factor, "Reciprocal"):
            found.append((x, operand(node)))
        elif (node := made_by(factor, "Div")) and scalar(operand(node)) == 1:
            found.append((x, operand(node, 1)))
    return found


def _epsilon_under(value: ir.Value, x: ir.Value) -> float | None:
    """The epsilon, if `value` is `sqrt(mean(x^2) + epsilon)` along the last axis."""
    root = made_by(value, "Sqrt")
    for mean, epsilon in either_order(made_by(operand(root), "Add") if root else None):
        node = made_by(mean, "ReduceMean")
        keeps_the_axis = node is not None and node.attributes.get_int("keepdims", 1) != 0
        if node and keeps_the_axis and _is_square(operand(node), x) and only_axis(node, x) == -1:
            return scalar(epsilon)
    return None


def _is_square(value: ir.Value, x: ir.Value) -> bool:
    if node := made_by(value, "Pow"):
        return operand(node) is x and scalar(operand(node, 1)) == 2
    return (node := made_by(value, "Mul")) is not None and list(node.inputs) == [x, x]
