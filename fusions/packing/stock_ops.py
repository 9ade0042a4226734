"""The stock ops that a step may hold. A rule gives a node's outputs, if it treats tokens alone."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.packing.bookkeeping import Bookkeeping, slices
from ortgdn.fusions.packing.layout import MIXES, Layout, Tokens, broadcast, reshaped
from ortgdn.graph.dims import reshape_target
from ortgdn.graph.matching import input_at


@dataclass
class Site:
    """A node, with what is known of its inputs."""

    node: ir.Node
    layout_of: Callable[[ir.Value], Layout]
    books: Bookkeeping
    same_as: ir.Value | None = None
    """Set by the rule if, in a step, the output is just this input in the output's layout."""

    def __getitem__(self, index: int) -> Layout:
        return self.layout_of(self._input(index))

    def operands(self, first: int = 0) -> list[Layout]:
        return [self.layout_of(value) for value in self.node.inputs[first:] if value]

    def attribute(self, name: str, default: Any = None) -> Any:
        return self.node.attributes[name].value if name in self.node.attributes else default

    def values(self, index: int) -> list[Array]:
        return self.books.values(self._input(index))

    def fixed(self, index: int) -> Any:
        """An input that stays in the step as it is, such as axes. None if it is absent."""
        if not (value := input_at(self.node, index)):
            return None
        self.weights([self.layout_of(value)])
        return self.books.fixed(value)

    @staticmethod
    def weights(layouts: Iterable[Layout]) -> None:
        if any(layout.tokens for layout in layouts):
            raise DeclinedError(MIXES)

    @property
    def counts(self) -> list[int]:
        return [call.count for call in self.books.calls]

    def _input(self, index: int) -> ir.Value:
        if not (value := input_at(self.node, index)):
            raise DeclinedError(f"lacks input {index}")
        return value


Outputs = Sequence[Layout | None]
Rule = Callable[[Site], Outputs]


def _elementwise(site: Site) -> Outputs:
    operands = site.operands()
    dtype = operands[site.node.op_type == "Where"].dtype
    return [Layout(dtype, broadcast(*(each.dims for each in operands)))]


def _comparison(site: Site) -> Outputs:
    return [Layout(ir.DataType.BOOL, broadcast(site[0].dims, site[1].dims))]


def _gated_add(site: Site) -> Outputs:
    site.weights(site.operands(3))
    gate = site[2].resized(-1, 1)
    return [site[0]._replace(dims=broadcast(site[0].dims, site[1].dims, gate.dims))]


def _cast(site: Site) -> Outputs:
    return [site[0]._replace(dtype=ir.DataType(site.attribute("to")))]


def _quantisation(site: Site) -> Outputs:
    site.weights(operands := site.operands(1))
    if np.prod(site[1].pattern) > 1:
        site[0].size(site.attribute("axis", 1))
    dtype = operands[0 if site.node.op_type == "DequantizeLinear" else -1].dtype
    return [site[0]._replace(dtype=dtype)]


def _norm(site: Site) -> Outputs:
    x = site[0]
    for axis in range(len(x.dims))[site.attribute("axis", -1) :]:
        x.size(axis)
    return [x._replace(dims=broadcast(*(each.dims for each in site.operands())))]


def _skip_norm(site: Site) -> Outputs:
    site.weights(site.operands(2))
    total = site[0]._replace(dims=broadcast(site[0].dims, site[1].dims))
    total.size(-1)
    return [total, None, None, total]


def _branchwise_norm(site: Site) -> Outputs:
    site.weights(site.operands(1))
    site[0].size(-1)
    return [site[0]]


def _streams(site: Site) -> int:
    """How many streams a hyper-connection node has, if all its operands are rows of tokens."""
    count: int = site.attribute("num_branches", 0)
    if not count or len({each.resized(-1).dims for each in site.operands()}) > 1:
        raise DeclinedError(MIXES)
    return count


def _streams_read(site: Site) -> Outputs:
    return [site[0].resized(-1, site[0].size(-1) // _streams(site))]


def _streams_write(site: Site) -> Outputs:
    _streams(site)
    return [site[0]]


def _softmax(site: Site) -> Outputs:
    site[0].size(site.attribute("axis", -1))
    return [site[0]]


def _reduction(site: Site) -> Outputs:
    x, axes = site[0], site.attribute("axes", site.fixed(1))
    if axes is None or not len(axes):
        raise DeclinedError(MIXES)
    for axis in sorted((axis % len(x.dims) for axis in axes), reverse=True):
        x = x.resized(axis, *[1] * site.attribute("keepdims", 1))
    return [x]


def _product(site: Site) -> Outputs:
    site.weights(site.operands(1))
    turned = any(site.attribute(name) for name in ("transA", "transBatchA", "transBatchB"))
    if site.node.op_type == "MatMulNBits":
        return [site[0].resized(-1, site.attribute("N"))]
    if turned or len(site[1].dims) != 2:
        raise DeclinedError(MIXES)
    product = site[0].resized(-1, site[1].dims[0 if site.attribute("transB") else 1])
    return [product._replace(dims=broadcast(product.dims, *(b.dims for b in site.operands(2))))]


def _mixture(site: Site) -> Outputs:
    for each in site.operands():
        if each.tokens and not (each.is_row and each.tokens == site[0].tokens):
            raise DeclinedError(MIXES)
    if not (site[0].tokens and site[1].tokens):
        raise DeclinedError(MIXES)
    return [site[0]]


def _concat(site: Site) -> Outputs:
    axis, parts = site.attribute("axis"), site.operands()
    if len({part.resized(axis) for part in parts}) > 1:
        raise DeclinedError(MIXES)
    return [parts[0].resized(axis, sum(part.size(axis) for part in parts))]


def _split(site: Site) -> Outputs:
    axis, count = site.attribute("axis", 0), len(site.node.outputs)
    if (sizes := site.fixed(1)) is None:
        whole = site[0].size(axis)
        sizes = np.diff(np.minimum(np.arange(count + 1) * -(-whole // count), whole))
    return [site[0].resized(axis, int(size)) for size in sizes]


def _transpose(site: Site) -> Outputs:
    dims = site[0].dims
    order = site.attribute("perm", range(len(dims))[::-1])
    return [site[0]._replace(dims=tuple(dims[axis] for axis in order))]


def _expand(site: Site) -> Outputs:
    return [site[0]._replace(dims=broadcast(site[0].dims, tuple(site.fixed(1).tolist())))]


def _reshape(site: Site) -> Outputs:
    x, kind = site[0], site.node.op_type
    shapes: list[Sequence[int]] = [x.shape(count) for count in site.counts]
    if kind == "Reshape":
        zero = site.attribute("allowzero", 0)
        shapes = [reshape_target(*pair, zero) for pair in zip(shapes, site.values(1), strict=True)]
    else:
        change: Any = np.squeeze if kind == "Squeeze" else np.expand_dims
        axes = None if (given := site.fixed(1)) is None else tuple(given.ravel().tolist())
        shapes = [change(np.broadcast_to(0, shape), axes).shape for shape in shapes]
    site.same_as = site.node.inputs[0]
    return [reshaped(x, site.counts, shapes)]


def _slice(site: Site) -> Outputs:
    x, given = site[0], [site.values(i) for i, value in enumerate(site.node.inputs) if i and value]
    if len(given) != len(site.node.inputs) - 1:
        raise DeclinedError("leaves out its axes")
    parts = [slices(len(x.dims), *bounds) for bounds in zip(*given, strict=True)]
    cut = {axis for each in parts for axis, part in enumerate(each) if part != slice(None)}
    if cut == {x.axis} and x.axis is not None:
        axis, calls = x.axis, zip(site.counts, parts, strict=True)
        return [_picked(site, [np.arange(x.shape(n)[axis])[each[axis]] for n, each in calls])]
    for index in range(1, len(site.node.inputs)):
        site.fixed(index)
    for axis in cut:
        x = x.resized(axis, len(range(x.size(axis))[parts[0][axis]]))
    return [x]


def _gather(site: Site) -> Outputs:
    data, axis = site[0], site.attribute("axis", 0) % len(site[0].dims)
    if axis != data.axis:
        if data.tokens:
            site.weights([site[1]])
        return [data.resized(axis, *site[1].dims)]
    indices, dims = site.values(1), data.pattern
    shapes = [(*dims[:axis], *each.shape, *dims[axis + 1 :]) for each in indices]
    return [reshaped(_picked(site, [each.ravel() for each in indices]), site.counts, shapes)]


def _quantised_table(site: Site) -> Outputs:
    table, bits = site[0], site.attribute("bits", 4)
    site.weights([table, *site.operands(2)])
    if table.dtype == ir.DataType.UINT8:  # the codes are packed along the last axis
        table = table.resized(-1, table.size(-1) * 8 // bits)
    rows = table.resized(site.attribute("gather_axis", 0), *site[1].dims)
    return [rows._replace(dtype=site[2].dtype)]


def _gather_elements(site: Site) -> Outputs:
    return [_picked(site, _along_tokens(site))]


def _scatter_elements(site: Site) -> Outputs:
    """Exports move padding to the ends of rows, which without padding changes nothing."""
    same = site[0] == site[2] and site.attribute("reduction", "none") == "none"
    if not same or _picked(site, _along_tokens(site)) != site[0]:
        raise DeclinedError(MIXES)
    site.same_as = site.node.inputs[2]
    return [site[0]]


def _along_tokens(site: Site) -> list[Array]:
    """The tokens that a node's indices name in each call, if they name the same in every column."""
    x, found = site[0], []
    if (axis := x.axis) != site.attribute("axis", 0) % len(x.dims) or axis is None:
        raise DeclinedError(MIXES)
    for indices in site.values(1):
        sizes = (*indices.shape[:axis], -1, *indices.shape[axis + 1 :])
        # An expanded axis has no stride, and need not be looked at.
        part = (slice(None if s or i == axis else 1) for i, s in enumerate(indices.strides))
        rows = np.moveaxis(indices[tuple(part)], axis, 0).reshape(indices.shape[axis], -1)
        if sizes != x.pattern or (rows != rows[:, :1]).any():
            raise DeclinedError(MIXES)
        found.append(rows[:, 0])
    return found


def _picked(site: Site, chosen: Sequence[Array]) -> Layout:
    """The first input, of which the node keeps the `chosen` tokens. They must be the last ones."""
    x, most = site[0], max(map(len, chosen))
    if not (tokens := x.tokens) or tokens.each != 1 or not most:
        raise DeclinedError(MIXES)
    kept = tokens if most == tokens.count(max(site.counts)) else Tokens(last=most)
    for count, indices in zip(site.counts, chosen, strict=True):
        held = tokens.count(count)
        last = np.arange(held - kept.count(count), held)
        if not np.array_equal(np.where(indices < 0, indices + held, indices), last):
            raise DeclinedError(MIXES)
    site.same_as = site.node.inputs[0]
    return x.cut(kept.last)


_NAMES: Mapping[Rule, str] = {
    _elementwise: """Abs Add And BiasGelu Ceil Clip Cos Div Elu Erf Exp FastGelu Floor Gelu
        HardSigmoid HardSwish Identity LeakyRelu Log Max Min Mul Neg Not Or Pow QuickGelu Reciprocal
        Relu Round ScaledSiLU Sigmoid Sign Sin Softplus Sqrt Sub Sum SwiGLU Swish Tanh Where""",
    _comparison: "Equal Greater GreaterOrEqual Less LessOrEqual",
    _gated_add: "GatedAdd",
    _cast: "Cast",
    _quantisation: "DequantizeLinear QuantizeLinear",
    _norm: "LayerNormalization RMSNormalization SimplifiedLayerNormalization",
    _skip_norm: "SkipLayerNormalization SkipSimplifiedLayerNormalization",
    _branchwise_norm: "BranchwiseRMSNorm",
    _streams_read: "HyperConnectionPreMix",
    _streams_write: "HyperConnectionPostMix",
    _softmax: "LogSoftmax Softmax",
    _reduction: "ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare",
    _product: "FusedMatMul Gemm MatMul MatMulNBits",
    _mixture: "MoE QMoE",
    _concat: "Concat",
    _split: "Split",
    _transpose: "Transpose",
    _expand: "Expand",
    _reshape: "Reshape Squeeze Unsqueeze",
    _slice: "Slice",
    _gather: "Gather",
    _quantised_table: "GatherBlockQuantized",
    _gather_elements: "GatherElements",
    _scatter_elements: "ScatterElements",
}
RULES: Mapping[str, Rule] = dict(
    itertools.chain(*(dict.fromkeys(names.split(), rule).items() for rule, names in _NAMES.items()))
)
