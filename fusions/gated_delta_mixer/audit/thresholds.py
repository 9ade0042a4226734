"""How a layer may depend on its batch size and length.

Sums and products of sizes behave alike at all sizes. A comparison does not, nor does a clamp, such
as the one in every `Slice`, nor a division that rounds. Each of those has a margin, which is zero
at its threshold. The sampled sizes must reach that, or lead away from it as they grow.
"""

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.audit.formula import MOVEMENTS
from ortgdn.fusions.gated_delta_mixer.audit.trace import Trace, Watch, describe
from ortgdn.fusions.gated_delta_mixer.identify.sizes import LONGEST_PAST, Size
from ortgdn.graph.flow import SHAPE_OPS
from ortgdn.graph.matching import input_at, literal

_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_REGULAR = {
    *MOVEMENTS,
    *SHAPE_OPS,
    *("Add", "Sub", "Mul", "Neg", "Sum", "ReduceSum", "ReduceProd", "CumSum"),
    *("And", "Or", "Xor", "Not", "ConstantOfShape", "SequenceLength"),
}
_LOOKUPS = ("Gather", "GatherElements", "GatherND", "SequenceAt")
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
_UNBOUNDED = 2**31 - 1
_OPEN_END, _FAR = 10**6, 4096
"""A bound of a million or more, and this many times its axis's size, stands for the end."""
_ONE = np.ones(1)
_PERIODS = (1, 2, 4, 8, 16, 32, 64, 128)
"""Those at whose ends the sampled lengths lie."""
_MOST_OF_A_PERIOD = 7 / 8
"""A trace of one chunk may not run on the very shortest lengths."""


@dataclass(frozen=True)
class _Margin:
    node: ir.Node
    watches: tuple[Watch, ...]
    measure: Callable[..., Array] = np.asarray
    """Makes the margin from one run's elements of each watch."""

    def samples(self) -> list[Array]:
        """The margin in each run. Most runs repeat another's operands."""
        runs = list(zip(*(watch.samples for watch in self.watches), strict=True))
        keys = [tuple(map(id, run)) for run in runs]
        measured = {
            key: self.measure(*run) if all(map(len, run)) else np.empty(0)
            for key, run in dict(zip(keys, runs, strict=True)).items()
        }
        return [measured[key] for key in keys]


class Thresholds:
    """The places where a region could begin to behave otherwise at some size."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._margins: list[_Margin] = []
        self._divisions: list[tuple[ir.Node, Watch, Watch]] = []
        self._fixed: list[tuple[ir.Node, Watch]] = []
        """Operands of which nothing is known unless they are the same at all sizes."""
        for node in trace.nodes:
            if node.op_type.startswith("Random") or node.op_type in ("Bernoulli", "Multinomial"):
                raise DeclinedError(f"{describe(node)} is random")
            if not trace.is_constant(*node.outputs):
                self._watch_bounds(node)
                if not trace.is_activation(node):
                    self._watch_arithmetic(node, [x for x in node.inputs if x is not None])

    def _watch_bounds(self, node: ir.Node) -> None:
        """The clamps inside ops that move elements."""
        trace, op = self._trace, node.op_type
        given = [input_at(node, index) for index in range(5)]
        if op == "Slice":
            bounds = tuple(trace.elements(value) for value in given[1:] if value is not None)
            margins = _slice_margins if given[3] else _leading_slice_margins
            self._margins.append(_Margin(node, (trace.shape(node), *bounds), margins))
        elif op == "Trilu" and given[1]:
            watches = trace.shape(node), trace.elements(given[1])
            self._margins.append(_Margin(node, watches, lambda dims, k: dims[-2:] - abs(k).max()))
        elif op == "SplitToSequence" and given[1]:
            axis = node.attributes.get_int("axis", 0)
            watches = trace.shape(node), trace.elements(given[1])
            self._margins.append(_Margin(node, watches, lambda dims, n: dims[[axis]] - n.sum()))
        elif op == "Loop" and given[0]:
            # A fixed count cuts the loop short at sizes at which its condition would go on.
            turn = node.attributes["body"].as_graph().inputs[0]
            watches = trace.elements(given[0]), trace.elements(turn)
            self._margins.append(_Margin(node, watches, _spare_turns))

    def _watch_arithmetic(self, node: ir.Node, inputs: list[ir.Value]) -> None:
        trace, op = self._trace, node.op_type
        to = node.attributes.get_int("to") if op == "Cast" else None
        if op in (*_COMPARISONS, "Min", "Max", "Clip", "Range"):
            for left, right in itertools.combinations(inputs[:2] if op == "Range" else inputs, 2):
                self._margins.append(self._difference(node, left, right))
            if op == "Range":
                self._divisions.append((node, trace.elements(inputs[1]), trace.elements(inputs[2])))
        elif op in ("Abs", "Sign", "Relu") or to == ir.DataType.BOOL:
            self._margins.append(_Margin(node, (trace.elements(inputs[0]),)))
        elif op in ("Div", "Mod"):
            self._divisions.append((node, trace.elements(inputs[0]), trace.elements(inputs[1])))
        elif op in ("Floor", "Ceil", "Round") or to in _INTEGERS:
            self._divisions.append((node, trace.elements(inputs[0]), Watch(_ONE)))
        elif op in _LOOKUPS:
            if trace.is_constant(inputs[0]):
                self._fixed.append((node, trace.elements(inputs[1])))
        elif op not in _REGULAR and to not in trace.floats:
            read = inputs[:1] if op == "CastLike" else inputs
            self._fixed += [(node, trace.elements(value)) for value in read]

    def _difference(self, node: ir.Node, *sides: ir.Value) -> _Margin:
        """Only sides that must be broadcast need nodes to subtract them."""
        if any(tensor is not None and tensor.size == 1 for tensor in map(literal, sides)):
            return _Margin(node, tuple(map(self._trace.elements, sides)), np.subtract)
        return _Margin(node, (self._trace.difference(node, *sides),))

    def check(self, sizes: Sequence[Size], attempted: Sequence[Size]) -> list[Size]:
        """`sizes` are those of the trace's runs. Returns the further sizes that need a trial."""
        for node, watch in self._fixed:
            if watch.varies():
                raise _beyond(node)
        for node, dividend, divisor in self._divisions:
            if not _has_wrapped(dividend, divisor):
                raise _beyond(node)

        longest = max(sizes, key=lambda size: size.length)
        further, crossings, branches = [], set(), {}
        for margin in self._margins:
            if all(watch.is_steady() for watch in margin.watches):
                continue
            is_branch = margin.node.op_type in (*_COMPARISONS, "Cast")
            for series in _series(margin.samples(), sizes):
                signs = tuple(frozenset(np.sign(x)) for x in series.values())
                if {-1, 1} <= set().union(*signs):
                    if margin.node.op_type == "Equal" and not any(0 in x for x in signs):
                        raise _beyond(margin.node)
                elif not _is_settled(series, attempted):
                    raise _beyond(margin.node)
                if is_branch and min(np.abs(x).min() for x in series.values()) <= 1:
                    further.append(replace(longest, length=0))
                if len(set(signs)) > 1:
                    crossings.add(signs)
                    if is_branch and all(x.size == 1 for x in series.values()):
                        branches[signs] = margin.node
        if len(branches) > 1:  # the trials took each way of each, but not in every combination
            raise _beyond(branches.popitem()[1])
        if len(crossings) > 1:
            further.append(replace(longest, batch=max(size.batch for size in sizes)))
        return list(dict.fromkeys(further))


def _beyond(node: ir.Node) -> DeclinedError:
    return DeclinedError(f"{describe(node)} may act otherwise at sizes beyond those checked")


def _slice_margins(
    dims: Array, starts: Array, ends: Array, axes: Array, steps: Array = _ONE
) -> Array:
    """How far each bound and step is from its axis's ends, and the bounds from one another."""
    margins = []
    bounds = starts.tolist(), ends.tolist(), *(itertools.cycle(x.tolist()) for x in (axes, steps))
    for start, end, axis, step in zip(*bounds, strict=False):
        size = float(dims[int(axis)])  # in a loop, that of the first or last turn
        first, last = _position(start, size), _position(end, size)
        margins += [first, last, size - first, size - last, last - first, size - abs(step)]
    return np.array(margins)


def _position(bound: float, size: float) -> float:
    if abs(bound) >= min(max(_FAR * size, _OPEN_END), _UNBOUNDED):
        return size * (bound > 0)
    return bound + size * (bound < 0)


def _leading_slice_margins(dims: Array, starts: Array, ends: Array, *steps: Array) -> Array:
    return _slice_margins(dims, starts, ends, np.arange(len(starts)) % len(dims), *steps)


def _spare_turns(count: Array, turns: Array) -> Array:
    return np.where(count >= _UNBOUNDED, 1, count - turns.max() - 1)


def _series(samples: list[Array], sizes: Sequence[Size]) -> Iterator[dict[Size, Array]]:
    """A margin at each size, element by element if their number is fixed; none that stays put."""
    if len({sample.tobytes() for sample in samples}) == 1:
        return
    seen = {size: sample for size, sample in zip(sizes, samples, strict=True) if sample.size}
    if len({sample.size for sample in seen.values()}) > 1:
        yield seen
    elif seen:
        table = np.stack(list(seen.values()))
        for column in set(map(tuple, table[:, (table != table[0]).any(axis=0)].T)):
            yield dict(zip(seen, np.array(column)[:, None], strict=True))


def _is_settled(series: dict[Size, Array], attempted: Sequence[Size]) -> bool:
    """Whether a margin that kept its sign does so at all sizes that the source supports."""
    distances = {size: np.abs(margin).min() for size, margin in series.items()}
    smallest = min(series, key=Size.order)
    if distances[smallest] == min(distances.values()) and _never_shrinks(distances):
        return True
    # It came to zero, and larger sizes kept it there, turned it back or broke the source.
    zeros = [
        size for size, distance in distances.items() if not distance and size.past < LONGEST_PAST
    ]
    lengths = {size.length for size in zeros}
    longer = len(lengths) > 1 or any(size.length - 1 in lengths for size in attempted)
    widest = max(size.batch for size in attempted)
    return longer and any(size.batch < widest or widest == smallest.batch for size in zeros)


def _never_shrinks(distances: dict[Size, float]) -> bool:
    return all(
        near <= far
        for (small, near), (large, far) in itertools.permutations(distances.items(), 2)
        if all(map(operator.le, small.order(), large.order()))
    )


def _has_wrapped(dividend: Watch, divisor: Watch) -> bool:
    """Whether a division is the same or exact in every run, or has been through a whole period."""
    if not dividend.varies() and not divisor.varies():
        return True
    pairs = zip(dividend.samples, itertools.cycle(divisor.samples))
    with np.errstate(all="ignore"):
        if not any(np.any(x[:, None] % np.unique(y)) for x, y in pairs):
            return True
    period = np.abs(np.concatenate(divisor.samples)).max()
    covered = np.ptp(np.concatenate(dividend.samples)) >= period * _MOST_OF_A_PERIOD
    return bool(covered and period in _PERIODS) and not divisor.varies()
