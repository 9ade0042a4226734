"""Moving a residual add into the node whose result it adds."""

import onnx_ir as ir

from ortgdn.fusions.products.fused import INPUT, PROJECTION, RESIDUAL, signature_of
from ortgdn.fusions.products.shapes import Shapes
from ortgdn.graph.editing import redirect
from ortgdn.graph.matching import either_order, only_reader, op_name


def absorb_residual(node: ir.Node, shapes: Shapes) -> ir.Value | None:
    """Let `node` do the `Add` that alone reads its result. Returns the sum that it replaces."""
    output = node.outputs[0]
    if len(node.outputs) > 1 or "activation" in node.attributes or node.inputs[RESIDUAL]:
        return None
    for ours, residual in either_order(add := only_reader(output, "Add")):
        if add and ours is output and _has_the_shape_of(residual, node, shapes):
            total, name = add.outputs[0], add.outputs[0].name
            add.resize_inputs(0)
            node.replace_input_with(RESIDUAL, residual)
            redirect(total, output)
            shapes.replace(total, output)
            output.name = name
            return total
    return None


def _has_the_shape_of(residual: ir.Value, node: ir.Node, shapes: Shapes) -> bool:
    """`Add` broadcasts, and the kernels refuse to, so the shapes must be known to be equal."""
    signature = signature_of(node)
    assert signature is not None
    first = signature.forms[0]
    width = first.rows if op_name(node) == PROJECTION else first.columns
    readers = (signature_of(reader) for reader, index in residual.uses() if index == INPUT)
    widths = {*shapes[residual][-1:], *(each.forms[0].columns for each in readers if each)}
    return width in widths and shapes.have_the_same_tokens(residual, node.outputs[0])
