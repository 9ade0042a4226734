"""Proving that two values have one shape, whether or not the graph declares it."""

import math
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest

import onnx_ir as ir

from ortgdn.fusions.products.matrices import is_product
from ortgdn.graph.dims import static_dims
from ortgdn.graph.matching import LOOKUPS, RMS_NORMS, input_at, is_op, literal, op_name, operand
from ortgdn.graph.products import output_width


@dataclass(frozen=True)
class _Unknown:
    """The size of an axis of `value`, or with no `axis` the sizes of all before the last."""

    value: ir.Value
    axis: int | None = None


Dim = int | str | _Unknown
Dims = tuple[Dim, ...]
_Found = list[Dim | None] | None

_BROADCASTING = ("Add", "Div", "Max", "Min", "Mul", "Pow", "Sub", "Where")
_LIKE_THE_INPUT = (
    *("Cast", "Clip", "Gelu", "Identity", "Neg", "QuickGelu", "Relu", "Sigmoid", "Swish", "Tanh"),
    *RMS_NORMS,
    *("SkipSimplifiedLayerNormalization", "GatedAdd", "MoE", "QMoE", "ScatterElements"),
)


class Shapes:
    """Follows the shapes of the sorted `nodes`' outputs from those of the graph's inputs.

    Where an op is not known here, the graph's own declaration counts. Failing that, a size equals
    only those that follow from it.
    """

    def __init__(self, nodes: Iterable[ir.Node]) -> None:
        self._dims: dict[ir.Value, Dims] = {}
        for node in nodes:
            for value in node.outputs:
                self._dims[value] = _completed(value, self._infer(node, value))

    def __getitem__(self, value: ir.Value) -> Dims:
        return self._dims[value] if value in self._dims else _completed(value, None)

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        self._dims[new] = self[old]

    def declare(self, value: ir.Value) -> None:
        """Write the rank and the fixed width of `value` into the graph, if they are known."""
        dims = self[value]
        if value.shape is None and dims and _has_rank(dims):
            width = dims[-1] if isinstance(dims[-1], int) else None
            value.shape = ir.Shape([*[None] * (len(dims) - 1), width])

    def have_the_same_tokens(self, a: ir.Value, b: ir.Value) -> bool:
        """Whether the two certainly agree in all axes before the last."""
        return any(x and y and x[:-1] == y[:-1] for x, y in self._views(a, b))

    def split_of(self, flat: ir.Value, apart: ir.Value) -> tuple[int, int] | None:
        """The last two sizes of a reshaped `flat`, if it certainly keeps the axes before them."""
        for x, y in self._views(flat, apart):
            match y[-2:]:
                case (int(groups), int(size)) if x and x[:-1] == y[:-2]:
                    return groups, size
        return None

    def _views(self, a: ir.Value, b: ir.Value) -> list[tuple[Dims, Dims]]:
        """As they follow from the nodes, and as they are declared."""
        return [(self[a], self[b]), (_completed(a, None), _completed(b, None))]

    def _infer(self, node: ir.Node, value: ir.Value) -> _Found:
        if input_at(node, 0) is None:
            return None
        first, ours = self[operand(node)], op_name(node)
        if ours == "Projection" or is_product(node):
            is_flipped = any(node.attributes.get_int(n, 0) for n in ("transA", "transBatchA"))
            return None if is_flipped else [*first[:-1], output_width(value)]
        if is_op(node, "Split"):
            return _resized(first, [node.attributes.get_int("axis", 0)])
        if value.index() and not (is_op(node, *_LIKE_THE_INPUT) and value.index() == 3):
            return None  # states and statistics; only a Skip norm has a fourth output
        if ours in ("Experts", "GatedRMSNorm") or is_op(node, *_LIKE_THE_INPUT):
            return list(first)
        if ours in ("GatedDeltaMixer", "GatedAttention", "GroupQueryAttention") or is_op(
            node, "GroupQueryAttention", "SwiGLU"
        ):
            return [*first[:-1], None]
        if is_op(node, *_BROADCASTING):
            return _broadcast([self[each] for each in node.inputs if each])
        if is_op(node, "GatherElements"):
            return list(self[operand(node, 1)])
        if is_op(node, *LOOKUPS):
            indices = self[operand(node, 1)]
            axis = node.attributes.get_int("axis" if node.op_type == "Gather" else "gather_axis", 0)
            if axis == 0 and len(first) > 1 and _has_rank(first):  # codes are packed along the last
                return [*indices, *first[1:-1], first[-1] if node.op_type == "Gather" else None]
        if is_op(node, "Slice") and (axes := literal(input_at(node, 3))):
            return _resized(first, axes.numpy().tolist())
        if is_op(node, "Reshape") and (target := literal(input_at(node, 1))):
            copies_zeros = not node.attributes.get_int("allowzero", 0)
            return _reshaped(first, target.numpy().tolist()) if copies_zeros else None
        return None


def _has_rank(dims: Iterable[Dim | None]) -> bool:
    return not any(isinstance(dim, _Unknown) and dim.axis is None for dim in dims)


def _completed(value: ir.Value, found: _Found) -> Dims:
    """`found`, with its gaps filled by what the graph declares, or else by sizes of their own."""
    if (tensor := literal(value)) is not None:
        return tuple(tensor.shape.numpy())
    declared = static_dims(value)
    if declared is not None:
        declared = [dim if re.match(r"\w", str(dim)) else None for dim in declared]  # not -1 or ?
    if found is None:
        found = [_Unknown(value), None] if declared is None else list(declared)
    elif declared is not None and len(found) == len(declared) and _has_rank(found):
        found = [b if a is None else a for a, b in zip(found, declared, strict=True)]
    return tuple(_Unknown(value, axis) if dim is None else dim for axis, dim in enumerate(found))


def _broadcast(shapes: list[Dims]) -> _Found:
    if not all(map(_has_rank, shapes)) and len({d[:-1] for d in shapes if len(d) > 1}) > 1:
        return None

    def common(sizes: set[Dim]) -> Dim | None:
        fixed = {size for size in sizes if isinstance(size, int)} - {1}
        return next(iter(fixed or sizes - {1}), 1) if fixed or len(sizes - {1}) <= 1 else None

    return [common(set(each)) for each in zip_longest(*map(reversed, shapes), fillvalue=1)][::-1]


def _resized(dims: Dims, axes: list[int]) -> _Found:
    if not _has_rank(dims) and axes != [-1]:
        return None
    return [None if i in axes or i - len(dims) in axes else dim for i, dim in enumerate(dims)]


def _reshaped(dims: Dims, target: list[int]) -> _Found:
    if not _has_rank(dims) or 0 in target[len(dims) :]:
        return None
    found = [dims[i] if size == 0 else size for i, size in enumerate(target)]
    left, taken = Counter(dims), Counter(size for size in found if size != -1)
    rest = [dim for dim in (left - taken).elements() if not isinstance(dim, int)]
    factor, divisor = (
        math.prod(dim for dim in each.elements() if isinstance(dim, int)) for each in (left, taken)
    )
    free: Dim | None = None
    if not rest and divisor:
        free = factor // divisor
    elif len(rest) == 1 and factor == divisor:
        free = rest[0]
    return [free if size == -1 else size for size in found]
