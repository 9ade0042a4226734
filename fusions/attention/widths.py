"""Showing that the 17th input of `GroupQueryAttention` makes it skip no token."""

import onnx_ir as ir

from ortgdn.fusions.attention.tensors import Tensors
from ortgdn.graph.matching import either_order, input_at, made_by, operand, scalar


def counts_every_column(widths: ir.Value, tensors: Tensors) -> bool:
    """Whether `widths` is `S` for each of `B` rows: spread from a shape, or summed from ones."""
    if node := made_by(widths, "Expand"):
        return list(map(tensors.numbers, node.inputs)) == [[x] for x in reversed(tensors.tokens)]
    if not (node := made_by(widths, "ReduceSum")) or tensors.numbers(input_at(node, 1)) != [1]:
        return False
    return any(
        scalar(one) == 1 and _is_of_the_mask(columns, tensors)
        for columns, one in either_order(made_by(operand(node), "Max"))
    )


def _is_of_the_mask(columns: ir.Value, tensors: Tensors, may_choose: bool = True) -> bool:
    """Whether `columns` are `S` of those of `attention_mask`, which holds zeros and ones."""
    if may_choose and (node := made_by(columns, "Where")):
        return all(_is_of_the_mask(operand(node, index), tensors, False) for index in (1, 2))
    if not (node := made_by(columns, "Slice")) or len(node.inputs) != 4:
        return False
    mask, start, end, axes = node.inputs
    mask = operand(cast) if (cast := made_by(mask, "Cast")) else operand(node)
    is_mask = mask.is_graph_input() and mask.name == "attention_mask"
    return (is_mask and tensors.numbers(axes) == [1]) and any(
        first is start and tensors.numbers(count) == [tensors.tokens[1]]
        for first, count in either_order(made_by(end, "Add"))
    )
