"""A decoder's arithmetic on masks, positions and shapes, worked out for some calls of one request.

A step has no padding, so none of that arithmetic goes into it. These calls show that it amounts to
nothing else than the lengths and positions that the engine gives.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.packing.layout import Layout
from ortgdn.graph.dims import reshape_target, static_dims
from ortgdn.graph.flow import SHAPE_OPS
from ortgdn.graph.matching import attribute_values, literal

_LONGEST_CALL = 2**20


@dataclass(frozen=True)
class Call:
    past: int
    count: int

    @property
    def positions(self) -> Array:
        """`[3, count]`. The first axis has the cache rows, and the others differ from it."""
        return np.stack([np.arange(self.past, self.past + self.count) // n for n in (1, 2, 3)])

    def plain(self, role: str) -> list[Array]:
        """What an input of this name may be, flattened, in a call without padding."""
        total = self.past + self.count
        lists = {
            "lengths": [self.count],
            "cu_seqlens": [0, self.count],
            "past_lengths": [self.past],
            "seqlens_k": [total - 1],
            "total_sequence_length": [total],
            "block_table": [2, 0, 1],
            "table_starts": [0],
            "state_slots": [0],
        }
        if role == "position_ids":
            return [self.positions.ravel(), self.positions[0]]
        return [np.array(lists[role])] if role in lists else []


def calls(context: int) -> list[Call]:
    """Prompts, later chunks and single tokens, up to the longest of each."""
    context = min(context, _LONGEST_CALL)
    sizes = ((0, 1), (0, 2), (0, 19), (1, 1), (6, 5), (0, context), (context - 1, 1))
    return [Call(past, count) for past, count in sizes if past + count <= context]


class Bookkeeping:
    def __init__(self, context: int, layouts: Mapping[ir.Value, Layout]) -> None:
        """`layouts` has the activations that are known so far, whose shapes may be read."""
        self.calls, self._layouts = calls(context), layouts
        self._known: dict[ir.Value, list[Array]] = {}

    def values(self, value: ir.Value) -> list[Array]:
        """In each call."""
        if value not in self._known:
            self._known[value] = self._compute(value)
        return self._known[value]

    def fixed(self, value: ir.Value) -> Array:
        first, *others = self.values(value)
        if not all(np.array_equal(first, other) for other in others):
            raise DeclinedError(f"takes {value.name}, which changes with the number of tokens")
        return first

    def _compute(self, value: ir.Value) -> list[Array]:
        node = value.producer()
        if tensor := literal(value):
            return [np.asarray(tensor.numpy())] * len(self.calls)
        if value in self._layouts and self._layouts[value].tokens:
            raise DeclinedError(f"takes an index or a length from the tokens, in {value.name}")
        if node is None:
            return [_feed(value, call) for call in self.calls]
        attributes = attribute_values(node)
        if node.op_type in SHAPE_OPS and (source := node.inputs[0]):
            part = slice(attributes.get("start"), attributes.get("end"))
            shapes = (np.array(shape, np.int64) for shape in self._shapes(source))
            return [s[part] if node.op_type == "Shape" else np.array(s.prod()) for s in shapes]
        if node.domain or node.op_type not in _OPS:
            raise DeclinedError(f"depends on the {node.op_type} node {node.name}")
        none = [None] * len(self.calls)
        operands = zip(*(self.values(x) if x else none for x in node.inputs), strict=True)
        try:
            return [np.asarray(_OPS[node.op_type](*each, **attributes)) for each in operands]
        except (ValueError, IndexError, TypeError) as error:
            problem = f"depends on the {node.op_type} node {node.name}, which fails: {error}"
            raise DeclinedError(problem) from error

    def _shapes(self, value: ir.Value) -> list[Sequence[int]]:
        if layout := self._layouts.get(value):
            return [layout.shape(call.count) for call in self.calls]
        if value.is_graph_input() and len(dims := static_dims(value) or []) == 4:  # a state
            sizes = [dim if isinstance(dim, int) else 1 for dim in dims]
            grows = not isinstance(dims[2], int)
            return [[*sizes[:2], c.past if grows else sizes[2], sizes[3]] for c in self.calls]
        return [each.shape for each in self.values(value)]


def _feed(value: ir.Value, call: Call) -> Array:
    name, dims = str(value.name), static_dims(value) or []
    roles = {"cumulative_sequence_lengths": "cu_seqlens", "past_sequence_lengths": "past_lengths"}
    if name == "attention_mask":
        feed = np.ones((1, call.past + call.count))
    elif name == "position_ids":
        axes = call.positions if dims[:1] == [3] or len(dims) == 3 else call.positions[:1]
        feed = axes.reshape(*[len(axes), 1][: len(dims) - 1], -1)
    elif plain := call.plain(roles.get(name, name)):
        feed = plain[0].reshape(*[1] * (len(dims) - 1), -1)
    else:
        raise DeclinedError(f"needs the input {name}")
    return feed.astype((value.dtype or ir.DataType.INT64).numpy())


def slices(
    rank: int, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None
) -> tuple[slice, ...]:
    parts = [slice(None)] * rank
    for i, axis in enumerate(range(len(starts)) if axes is None else axes.tolist()):
        parts[axis] = slice(int(starts[i]), int(ends[i]), 1 if steps is None else int(steps[i]))
    return tuple(parts)


def _axes(axes: Any) -> tuple[int, ...] | None:
    return None if axes is None or not len(axes) else tuple(np.ravel(axes).tolist())


def _reduction(function: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, axes: Any = None, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Any:
        if noop_with_empty_axes and not _axes(axes):
            return x
        return function(x, _axes(axes), keepdims=bool(keepdims)).astype(x.dtype)

    return reduce


def _cumulative_sum(x: Array, axis: Array, exclusive: int = 0, reverse: int = 0) -> Array:
    sums = np.cumsum(x, axis.item(), x.dtype)
    if reverse:
        sums = x.sum(axis.item(), x.dtype, keepdims=True) - sums + x
    return sums - x if exclusive else sums


def _scattered(x: Array, places: Array, values: Array, axis: int = 0) -> Array:
    result = x.copy()
    np.put_along_axis(result, places, values, axis)
    return result


_OPS: Mapping[str, Callable[..., Any]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Cast": lambda x, to, **_: x.astype(ir.DataType(to).numpy()),
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "CumSum": _cumulative_sum,
    "Div": lambda a, b: (a / b).astype(a.dtype),
    "Equal": np.equal,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, tuple(shape))),
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "Greater": np.greater,
    "Identity": lambda x: x,
    "Less": np.less,
    "Max": lambda *xs: functools.reduce(np.maximum, xs),
    "Min": lambda *xs: functools.reduce(np.minimum, xs),
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Range": lambda *bounds: np.arange(*(x.item() for x in bounds), dtype=bounds[0].dtype),
    "ReduceMax": _reduction(np.max),
    "ReduceSum": _reduction(np.sum),
    "Reshape": lambda x, shape, **options: x.reshape(reshape_target(x.shape, shape, **options)),
    "ScatterElements": _scattered,
    "Slice": lambda x, *bounds: x[slices(x.ndim, *bounds)],
    "Squeeze": lambda x, axes=None: np.squeeze(x, _axes(axes)),
    "Sub": np.subtract,
    "Transpose": lambda x, perm=None: np.transpose(x, perm),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, _axes(axes) or ()),
    "Where": np.where,
}
