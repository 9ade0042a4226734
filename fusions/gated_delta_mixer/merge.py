"""Bringing channels of several projections into one tensor, by merging weights if possible."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.fusions.gated_delta_mixer.region import LayerInput, Region
from ortgdn.graph.builder import Builder, Dim, typed
from ortgdn.graph.matching import attribute_values, input_at, literal
from ortgdn.graph.products import StoredWeight, matrix
from ortgdn.graph.streamed import read

ALIGNMENT = 8
"""Rows of a multiple of this many channels let the kernels load whole vectors."""
_NBITS_GROUP_INDEX = 4


@dataclass(frozen=True)
class _Run:
    """Consecutive channels of one source."""

    source: LayerInput
    start: int
    stop: int


@dataclass(frozen=True)
class _Product:
    """A source that is nothing but a projection, perhaps times a mask."""

    node: ir.Node
    mask: ir.Value | None

    def signature(self) -> object:
        """Equal for products that one node can compute."""
        node = self.node
        attributes = attribute_values(node) | {"N": None}
        weights = [matrix(value) or literal(value) for value in node.inputs[1:]]
        types = [weight and weight.dtype for weight in weights]
        return node.op_type, node.inputs[0], self.mask, attributes, types


class Gatherer:
    """Writes the nodes that collect channels of a region's sources, numbered side by side."""

    def __init__(self, region: Region, build: Builder) -> None:
        self._region, self._build = region, build
        members = set(region.nodes)
        self._products = {s: _product(s.value, members) for s in region.sources}
        declared = region.sources[0].value.shape
        self._tokens: list[Dim] = [*declared[:-1]] if declared else [None] * region.token_axes

    def is_free(self, channels: Array) -> bool:
        """Whether one padded tensor can hold `channels` without a copy at run time."""
        runs = self._runs(channels)
        return (len(runs) == 1 and runs[0].start == 0) or self._can_merge(runs)

    def gather(self, channels: Array, *, padded: bool) -> ir.Value:
        """A tensor of `channels`. If `padded`, further channels may follow them."""
        runs = self._runs(channels)
        first, width = runs[0], len(channels)
        if len(runs) == 1 and first.start == 0 and (padded or width == first.source.width):
            value, width = first.source.value, first.source.width
            if value.shape is not None and value.shape[-1] == width and value.dtype is not None:
                return value
        elif self._can_merge(runs):
            width += -width % ALIGNMENT if padded else 0
            value = self._merged(runs, width)
        else:
            value = self._copied(runs)
        return typed(value, self._region.dtype, [*self._tokens, width])

    def _runs(self, channels: Array) -> list[_Run]:
        sources = self._region.sources
        firsts = np.cumsum([0, *(source.width for source in sources)])
        owners = np.searchsorted(firsts, channels, side="right") - 1
        breaks = np.flatnonzero((np.diff(channels) != 1) | (np.diff(owners) != 0)) + 1
        starts = channels - firsts[owners]
        return [
            _Run(sources[owners[i]], int(starts[i]), int(starts[j - 1]) + 1)
            for i, j in zip([0, *breaks], [*breaks, len(channels)], strict=True)
        ]

    def _can_merge(self, runs: list[_Run]) -> bool:
        products = [self._products[run.source] for run in runs]
        signatures = [product.signature() for product in dict.fromkeys(products) if product]
        return all(products) and all(signature == signatures[0] for signature in signatures)

    def _copied(self, runs: list[_Run]) -> ir.Value:
        """Join the sources at run time, then pick from them unless they are wanted whole."""
        sources = list(dict.fromkeys(run.source for run in runs))
        firsts = np.cumsum([0, *(source.width for source in sources)])
        value, *others = (source.value for source in sources)
        if others:
            value = self._build.op("Concat", value, *others, axis=-1)
        wanted = np.concatenate(
            [firsts[sources.index(run.source)] + np.arange(run.start, run.stop) for run in runs]
        )
        if np.array_equal(wanted, np.arange(firsts[-1])):
            return value
        if len(runs) == 1:
            return self._build.slice(value, runs[0].start, runs[0].stop)
        return self._build.op("Gather", value, self._build.constant(wanted), axis=-1)

    def _merged(self, runs: list[_Run], width: int) -> ir.Value:
        products = [product for run in runs if (product := self._products[run.source])]
        model, mask = products[0].node, products[0].mask
        inputs = [model.inputs[0]]
        for index, given in enumerate(model.inputs[1:], 1):
            if given is None:
                inputs.append(None)
                continue
            weights = [product.node.inputs[index] for product in products]
            if model.op_type == "MatMul":
                tensor = _merge_columns([m for w in weights if (m := matrix(w))], runs, width)
            else:
                tensor = _merge_rows([t for w in weights if (t := literal(w))], runs, width)
            inputs.append(self._build.weight(tensor))
        attributes = attribute_values(model)
        if "N" in attributes:
            attributes["N"] = width
        value = self._build.op(model.op_type, *inputs, domain=model.domain, **attributes)
        return value if mask is None else self._build.op("Mul", value, mask)


def _product(value: ir.Value, members: set[ir.Node]) -> _Product | None:
    """None unless the weights can be rearranged, and nothing outside the layer needs them."""
    node, mask = value.producer(), None
    if node is None or value.is_graph_output() or not members.issuperset(_outermost(value)):
        return None
    if node.op_type == "Mul":
        operands = sorted(filter(None, node.inputs), key=lambda x: _is_rearrangeable(x.producer()))
        mask, product = operands
        if not _is_per_token(mask) or len(product.uses()) > 1 or product.is_graph_output():
            return None
        node = product.producer()
    return _Product(node, mask) if node and _is_rearrangeable(node) else None


def _outermost(value: ir.Value) -> list[ir.Node]:
    return [node for node in value.consumers() if node.graph is value.graph]


def _is_per_token(mask: ir.Value) -> bool:
    """Whether `mask` is known to have one element along the channel axis."""
    if mask.shape is not None:
        return len(mask.shape) == 0 or mask.shape[-1] == 1
    node = mask.producer()
    if node is not None and node.op_type == "Cast" and node.inputs[0] is not None:
        return _is_per_token(node.inputs[0])
    axes = literal(input_at(node, 1)) if node and node.op_type == "Unsqueeze" else None
    return axes is not None and axes.numpy().tolist() in ([-1], [2])


def _is_rearrangeable(node: ir.Node | None) -> bool:
    if node is not None and node.op_type == "MatMul":
        weight = matrix(input_at(node, 1))
        return weight is not None and not weight.quantized
    return (
        node is not None
        and node.op_type == "MatMulNBits"
        and input_at(node, _NBITS_GROUP_INDEX) is None
        and not node.attributes.get_int("weight_prepacked", 0)
        and all(_has_rows(value, node) for value in node.inputs[1:] if value is not None)
    )


def _has_rows(value: ir.Value, node: ir.Node) -> bool:
    tensor = literal(value)
    whole_bytes = tensor is not None and tensor.dtype.bitwidth >= 8
    return tensor is not None and whole_bytes and tensor.size % node.attributes.get_int("N", 1) == 0


def _merge_columns(
    weights: Sequence[StoredWeight], runs: list[_Run], width: int
) -> ir.TensorProtocol:
    def columns(weight: StoredWeight) -> Array:
        array = read(weight.tensor)
        return array if weight.transposed else array.T

    depth = weights[0].tensor.size // weights[0].width
    readers = [functools.partial(columns, weight) for weight in weights]
    shape, dtype = (depth, width), weights[0].dtype
    return _assemble(shape, dtype, np.transpose, readers, runs, [w.tensor for w in weights])


def _merge_rows(
    tensors: Sequence[ir.TensorProtocol], runs: list[_Run], width: int
) -> ir.TensorProtocol:
    """Every tensor of a `MatMulNBits` has one row for each output channel, flattened or not."""

    def rows(tensor: ir.TensorProtocol, count: int) -> Array:
        return read(tensor).reshape(count, -1)

    first, count = tensors[0], runs[0].source.width
    dims = first.shape.numpy()
    shape = (width, *dims[1:]) if dims[0] == count else (first.size // count * width,)
    readers = [
        functools.partial(rows, tensor, run.source.width)
        for tensor, run in zip(tensors, runs, strict=True)
    ]
    return _assemble(shape, first.dtype, lambda x: x.reshape(width, -1), readers, runs, tensors)


def _assemble(
    shape: tuple[int, ...],
    dtype: ir.DataType,
    by_channel: Callable[[Array], Array],
    readers: Sequence[Callable[[], Array]],
    runs: list[_Run],
    origins: Sequence[ir.TensorProtocol],
) -> ir.TensorProtocol:
    """The merged weight. It is not made until it is saved, if its `origins` are on disk."""

    def make() -> ir.TensorProtocol:
        merged = np.zeros(shape, dtype.numpy())
        channels, at = by_channel(merged), 0
        for reader, run in zip(readers, runs, strict=True):
            channels[at : at + run.stop - run.start] = reader()[run.start : run.stop]
            at += run.stop - run.start
        return ir.Tensor(merged, dtype)

    if any(isinstance(origin, ir.ExternalTensor | ir.LazyTensor) for origin in origins):
        return ir.LazyTensor(make, dtype, ir.Shape(shape))
    return make()
