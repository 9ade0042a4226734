"""Moving a residual add into the node whose result it adds."""

from collections.abc import Mapping

import onnx_ir as ir

from ortgdn.fusions.products.fused import INPUT, PROJECTION, RESIDUAL, op_name, signature_of
from ortgdn.fusions.products.matching import either_order, only_reader, operand
from ortgdn.graph.editing import redirect
from ortgdn.graph.flow import static_dims


def absorb_residual(node: ir.Node, order: Mapping[ir.Node, int]) -> ir.Value | None:
    """Let `node` do the `Add` that alone reads its result. Returns the sum that it replaces.

    `order` numbers the nodes of the sorted graph.
    """
    output = node.outputs[0]
    if len(node.outputs) > 1 or "activation" in node.attributes or node.inputs[RESIDUAL]:
        return None
    for ours, residual in either_order(add := only_reader(output, "Add")):
        if add and ours is output and _has_the_shape_of(residual, node, order):
            total, name = add.outputs[0], add.outputs[0].name
            add.resize_inputs(0)
            node.replace_input_with(RESIDUAL, residual)
            redirect(total, output)
            output.name = name
            return total
    return None


def _has_the_shape_of(residual: ir.Value, node: ir.Node, order: Mapping[ir.Node, int]) -> bool:
    """`Add` broadcasts, and the kernels refuse to.

    Where the graph does not declare that the shapes are equal, they must not be declared to
    differ, and the sum must be a residual connection: the node's input derives from `residual`.
    """
    ours, theirs = static_dims(node.outputs[0]), static_dims(residual)
    signature = signature_of(node)
    assert signature is not None
    first = signature.forms[0]
    width = first.rows if op_name(node) == PROJECTION else first.columns
    if width == 1 or (theirs is not None and theirs[-1:] in ([], [1])):
        return False
    if ours is not None and theirs is not None:
        if ours == theirs and None not in ours:
            return True
        if len(ours) != len(theirs) or any(
            (a == 1) != (b == 1) for a, b in zip(ours, theirs, strict=True)
        ):
            return False
    return _derives_from(operand(node, INPUT), residual, order)


def _derives_from(value: ir.Value, source: ir.Value, order: Mapping[ir.Node, int]) -> bool:
    maker = source.producer()
    earliest = order[maker] if maker else -1
    pending, seen = [value], set()
    while pending:
        if (value := pending.pop()) is source:
            return True
        if (node := value.producer()) and node not in seen and order[node] > earliest:
            seen.add(node)
            pending += filter(None, node.inputs)
    return False
