"""Finding the way from one part of an n-gram block to the next."""

from collections.abc import Iterator
from functools import partial

import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.ngram.stock import last_rows
from ortgdn.graph.dims import static_dims
from ortgdn.graph.matching import is_op, literal, operand
from ortgdn.graph.template import is_written_by


def is_view(node: ir.Node) -> bool:
    """Whether `node` regroups only the axes behind the batch and the tokens."""
    if not is_op(node, "Reshape"):
        return is_op(node, "Identity")
    target = literal(operand(node, 1))
    if target and [*target.numpy()[:2]] == [0, 0] and not node.attributes.get_int("allowzero", 0):
        return True
    before, after = ((static_dims(x) or [None])[:2] for x in (operand(node), node.outputs[0]))
    return before == after and None not in before


def unviewed(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and is_view(node):
        value = operand(node)
    return value


def downstream(value: ir.Value, steps: int) -> list[ir.Value]:
    """`value` and what follows from it in up to so many nodes, nearest first."""
    found = {value: None}
    for _ in range(steps):
        found |= {out: None for x in found for node in x.consumers() for out in node.outputs}
    return [each for each in found if each.graph is value.graph]


def upstream(value: ir.Value, *operands: int) -> ir.Value | None:
    """The value that is reached by taking these inputs of producers in turn."""
    for index in operands:
        node = value.producer()
        if node is None or index >= len(node.inputs) or not (source := node.inputs[index]):
            return None
        value = source
    return value


def histories(past: ir.Value) -> Iterator[tuple[ir.Value, ir.Value, ir.Value | None]]:
    """Where `last_rows` moves `past` on: its new rows, its result, and its lengths."""
    match static_dims(past):
        case [_, int(count), int(width)]:
            pass
        case _:
            return
    for joining in past.consumers():
        for reader in joining.outputs[0].consumers() if is_op(joining, "Concat") else ():
            present, new = reader.outputs[0], operand(joining, len(joining.inputs) - 1)
            lengths = upstream(present, 1, 0, 0, 0) if is_op(reader, "GatherElements") else None
            write = partial(
                last_rows, past=past, new=new, lengths=lengths, count=count, width=width
            )
            if is_written_by(write, present):
                yield new, present, lengths


def weight_shape(value: ir.Value | None, rank: int, what: str) -> tuple[int, ...]:
    if (tensor := literal(value)) is None or len(tensor.shape) != rank:
        raise DeclinedError(f"its {what} is not a weight of rank {rank}")
    return tuple(tensor.shape.numpy())
