"""Recognising nodes that one of our own writers made, by writing them again."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortgdn.graph.builder import Builder
from ortgdn.graph.editing import discard
from ortgdn.graph.matching import attribute_values, literal

Writer = Callable[[Builder, Mapping[str, ir.Value]], Sequence[ir.Value]]
_DEFAULTS = {("Cast", "saturate"): 1, ("Gather", "axis"): 0, ("Reshape", "allowzero"): 0}
"""Attributes that other tools write out."""


def match(
    value: ir.Value, write: Writer, inputs: Sequence[str]
) -> tuple[dict[str, ir.Value], list[ir.Value]] | None:
    """The inputs and outputs, if `value` is computed exactly as the first output of `write` is.

    That output must depend on all the inputs, and on the other outputs. Any value that `write`
    takes from a graph stands for itself.
    """
    given = {name: ir.Value(name=name) for name in inputs}
    build = Builder("template")
    outputs = write(build, given)
    written = {*given.values(), *(x for node in build.nodes for x in node.outputs)}
    found: dict[ir.Value, ir.Value] = {}

    def same(ours: ir.Value | None, theirs: ir.Value | None) -> bool:
        if ours is None or theirs is None or ours not in written:
            return ours is theirs
        if (tensor := literal(ours)) is not None:
            return _equal(tensor, literal(theirs))
        if ours in found:
            return found[ours] is theirs
        found[ours] = theirs
        node, other = ours.producer(), theirs.producer()
        return node is None or (
            other is not None
            and (node.op_identifier(), ours.index()) == (other.op_identifier(), theirs.index())
            and (len(node.inputs), len(node.outputs)) == (len(other.inputs), len(other.outputs))
            and _same_attributes(node, other)
            and all(map(same, node.inputs, other.inputs))
        )

    is_same = same(outputs[0], value)
    discard(build.nodes)
    if not is_same:
        return None
    return {name: found[x] for name, x in given.items()}, [found[x] for x in outputs]


def is_written_by(write: Callable[[Builder], ir.Value], value: ir.Value) -> bool:
    """`match`, for a writer that has all its inputs from the graph."""
    return match(value, lambda build, _: [write(build)], ()) is not None


def _same_attributes(node: ir.Node, other: ir.Node) -> bool:
    defaults = {name: x for (op_type, name), x in _DEFAULTS.items() if op_type == node.op_type}
    ours, theirs = (defaults | attribute_values(each) for each in (node, other))
    return ours.keys() == theirs.keys() and all(_equal(x, theirs[name]) for name, x in ours.items())


def _equal(ours: object, theirs: object) -> bool:
    if not isinstance(ours, ir.Tensor):
        return np.array_equal(np.asarray(ours), np.asarray(theirs))
    return (
        isinstance(theirs, ir.TensorProtocol)
        and (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        and np.array_equal(ours.numpy(), theirs.numpy())
    )
