"""Following a query, key, value or gate back from attention, through what the op can do itself.

A path ends at the first node that does anything else. That node stays in the graph.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.fusions.attention.layer import Heads, Rotation
from ortgdn.fusions.attention.rotation import Rotations
from ortgdn.fusions.attention.tensors import RESHAPES, ROTARIES, Tensors
from ortgdn.fusions.base import DeclinedError
from ortgdn.graph.matching import RMS_NORMS, input_at, is_op, literal, made_by, operand, transposes

_SWAP_HEADS_AND_TOKENS = [0, 2, 1, 3]


@dataclass(frozen=True)
class Path:
    """Channels of `source`, and what is done to them on their way to attention."""

    source: ir.Value
    dtype: ir.DataType
    width: int
    """The elements that `source` has for each token."""
    columns: Array
    """`[heads, D]`, among those."""
    gain: ir.Value | None = None
    epsilon: float | None = None
    rotation: Rotation | None = None
    gated: bool = False
    """Whether it passes a sigmoid."""

    @property
    def stride(self) -> int | None:
        """From one head to the next, if they are evenly spaced runs of columns."""
        (heads, size), first = self.columns.shape, self.columns[0, 0]
        stride = int(self.columns[1, 0] - first) if heads > 1 else int(size)
        even = first + stride * np.arange(heads)[:, None] + np.arange(size)
        return stride if np.array_equal(self.columns, even) else None

    def heads(self) -> Heads:
        stride = 0 if self.stride == self.columns.shape[1] else self.stride or 0
        return Heads(self.source, int(self.columns[0, 0]), stride, self.width, self.gain)


class Tracer:
    def __init__(self, tensors: Tensors, rotations: Rotations) -> None:
        self.tensors, self.rotations = tensors, rotations

    def sources(self, path: Path, *, turns: bool = False, gates: bool = False) -> Iterator[Path]:
        """The path from each earlier value that the op could read, the nearest first.

        With `turns` it may pass a norm and then a rotation, and with `gates` a sigmoid.
        """
        if self.tensors.shape(path.source) not in (None, (*self.tensors.tokens, path.width)):
            return
        while (node := path.source.producer()) and (step := self._step(path, node, turns, gates)):
            known = self.tensors.get(step.source)
            if known is None or known.dtype not in self.rotations.harmless:
                return
            width = math.prod(known.shape) // math.prod(self.tensors.tokens)
            path = replace(step, dtype=known.dtype, width=width)
            if known.shape == (*self.tensors.tokens, width):
                yield path

    def _step(self, path: Path, node: ir.Node, turns: bool, gates: bool) -> Path | None:
        if turns and not (path.gain or path.rotation) and (rotated := self._rotated(path, node)):
            return rotated
        if path.source not in self.tensors or not node.inputs:
            return None
        before = replace(path, source=operand(node))
        if is_op(node, "Cast", *RESHAPES):
            # A computed shape might hold another tensor's token axes.
            return before if input_at(node, 1) is None or literal(node.inputs[1]) else None
        if is_op(node, "Split", "Slice"):
            return self._uncut(before, node, path.source)
        if turns and is_op(node, *RMS_NORMS) and not path.gain:
            return self._normalised(before, node)
        if gates and is_op(node, "Sigmoid") and not path.gated:
            return replace(before, gated=True)
        return None

    def _uncut(self, path: Path, node: ir.Node, output: ir.Value) -> Path | None:
        shape, (axis, span) = self.tensors[path.source].shape, self.tensors.span(node, output)
        if axis != len(shape) - 1 or math.prod(shape[:-1]) % math.prod(self.tensors.tokens):
            return None
        row, column = np.divmod(path.columns, len(span))
        return replace(path, columns=row * shape[-1] + span.start + column)

    def _normalised(self, path: Path, node: ir.Node) -> Path | None:
        shape, gain, size = self.tensors[path.source].shape, operand(node, 1), self.rotations.size
        by_head = (
            node.attributes.get_int("axis", -1) in (-1, len(shape) - 1)
            and shape[-1:] == self.tensors[gain].shape == (size,)
            and np.array_equal(path.columns, path.columns[:, :1] // size * size + np.arange(size))
        )
        if not by_head or node.attributes.get_int("stash_type", 1) != ir.DataType.FLOAT:
            return None
        return replace(path, gain=gain, epsilon=node.attributes.get_float("epsilon", 1e-5))

    def _rotated(self, path: Path, node: ir.Node) -> Path | None:
        """A rotation is never left outside, where it would hide the real cause from the engine."""
        heads, size = path.columns.shape
        rows = (1, *self.tensors.tokens)[-2:]
        first: ir.Node | None = node
        shape = (*rows, heads * size)
        if transposes(node, _SWAP_HEADS_AND_TOKENS) and (rotary := operand(node).producer()):
            node, shape = rotary, (*rows, heads, size)
            first = made_by(input_at(node, 0), "Transpose")
            first = first if first and transposes(first, _SWAP_HEADS_AND_TOKENS) else None
        if node.op_type not in ROTARIES:
            return None
        whole = np.array_equal(path.columns.ravel(), np.arange(heads * size))
        if first is None or not whole or self.tensors.shape(operand(first)) != shape:
            raise DeclinedError(f"it cannot be shown that {node.name} turns each token's heads")
        return replace(path, source=operand(first), rotation=self.rotations.of_node(node, heads))
