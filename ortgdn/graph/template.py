"""Recognising nodes that one of our own writers made, by writing them again."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from ortgdn.graph.builder import Builder
from ortgdn.graph.matching import literal

Writer = Callable[[Builder, Mapping[str, ir.Value]], Sequence[ir.Value]]


def match(
    value: ir.Value, write: Writer, inputs: Sequence[str]
) -> tuple[dict[str, ir.Value], list[ir.Value]] | None:
    """The inputs and outputs, if `value` is computed exactly as the first output of `write` is.

    That output must depend on all the inputs, and on the other outputs.
    """
    given = {name: ir.Value(name=name) for name in inputs}
    outputs = write(Builder("template"), given)
    found: dict[ir.Value, ir.Value] = {}

    def same(ours: ir.Value | None, theirs: ir.Value | None) -> bool:
        if ours is None or theirs is None:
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
            and node.attributes.keys() == other.attributes.keys()
            and all(
                _equal(x.value, other.attributes[x.name].value) for x in node.attributes.values()
            )
            and all(map(same, node.inputs, other.inputs))
        )

    if not same(outputs[0], value):
        return None
    return {name: found[x] for name, x in given.items()}, [found[x] for x in outputs]


def _equal(ours: object, theirs: object) -> bool:
    if not isinstance(ours, ir.Tensor):
        return np.array_equal(np.asarray(ours), np.asarray(theirs))
    return (
        isinstance(theirs, ir.TensorProtocol)
        and (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        and np.array_equal(ours.numpy(), theirs.numpy())
    )
