"""Reading an attention layer out of a stock node and its neighbours."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortgdn.fusions.attention.layer import INDEXER, Attention, Sections
from ortgdn.fusions.attention.paths import Path, Tracer
from ortgdn.fusions.attention.rotation import Rotations
from ortgdn.fusions.attention.selection import selection_of
from ortgdn.fusions.attention.stock import BIAS, FIRST_GAIN, GROUP_QUERY, STATE, WIDTHS, Dialect
from ortgdn.fusions.attention.tensors import Tensors
from ortgdn.fusions.attention.widths import counts_every_column
from ortgdn.fusions.base import DeclinedError, require_plain
from ortgdn.graph.dims import static_dims
from ortgdn.graph.dtypes import FLOAT, FLOAT_TYPES
from ortgdn.graph.matching import declared_type, input_at, is_used, only_reader, op_name, operand
from ortgdn.schemas import CONTRIB_DOMAIN, DOMAIN

PAGED = "PagedAttention"
_LARGEST_HEAD, _MOST_HEADS = 256, 4096
_EPSILONS = ("q_norm_epsilon", "k_norm_epsilon")
_FREE = ("num_heads", "kv_num_heads", "scale", "do_rotary", "qk_norm_epsilon", *_EPSILONS)
_PLAIN: Mapping[str, tuple[object, ...]] = {
    **dict.fromkeys(("causal", "is_causal"), (1,)),
    **dict.fromkeys(("k_quant_type", "v_quant_type"), ("NONE",)),
    "kv_cache_layout": ("SEPARATE",),
    "local_window_size": (-1,),
    "smooth_softmax": (-1, 0),
}


@dataclass(frozen=True)
class _Ports:
    """Where a stock op takes its inputs, after q, k and v."""

    state: tuple[str, ...]
    """By the names of `GatedAttention`. The rotary tables follow."""
    first_gain: int


_PORTS = {
    GROUP_QUERY: _Ports(STATE, FIRST_GAIN),
    PAGED: _Ports(("past_key", "past_value", "cu_seqlens", "past_lengths", "block_table"), 12),
}


@dataclass(frozen=True)
class Site:
    layer: Attention
    """Its gains may not be float yet, and a paged one has the stock op's state."""
    dialect: Dialect
    output: ir.Value
    """After the gate, if the layer has it."""


def is_stock_attention(node: ir.Node) -> bool:
    """The `GroupQueryAttention` of earlier CPU exports counts too."""
    return node.op_type in _PORTS and node.domain in (CONTRIB_DOMAIN, DOMAIN)


def read_attention(node: ir.Node, tensors: Tensors) -> Site:
    """Raises `DeclinedError` unless `GatedAttention` can compute what `node` does."""
    return _Reader(node, tensors).site()


def _selection(node: ir.Node) -> ir.Value | None:
    """A bias is taken only if it stands for what an indexer chose among the same cache rows."""
    bias, total = input_at(node, BIAS), input_at(node, 6)
    if node.op_type != GROUP_QUERY or not (bias and total):
        return None
    selection = selection_of(bias, total, declared_type(bias) or FLOAT)
    indexer = selection.producer() if selection else None
    fits = indexer and op_name(indexer) == INDEXER and input_at(indexer, 6) is input_at(node, 5)
    return selection if fits else None


class _Reader:
    def __init__(self, node: ir.Node, tensors: Tensors) -> None:
        self.node, self.tensors, ports = node, tensors, _PORTS[node.op_type]
        self.heads, self.kv_heads = (node.attributes[x].as_int() for x in _FREE[:2])
        if not 0 < self.kv_heads <= self.heads <= _MOST_HEADS or self.heads % self.kv_heads:
            raise DeclinedError(f"it has {self.heads} query heads for {self.kv_heads} key heads")
        tables = 3 + len(ports.state)
        known = {*range(tables + 2), ports.first_gain, ports.first_gain + 1, WIDTHS}
        self.selection = _selection(node)
        known |= {BIAS} if self.selection else set()
        extra = [x for index, x in enumerate(node.inputs) if x and index not in known]
        extra += [x for x in node.outputs[3:] if is_used(x)]
        if extra:
            raise DeclinedError(f"its {node.op_type} node also has {extra[0].name}")
        if not (input_at(node, 3) and input_at(node, 4)):
            raise DeclinedError("it has no cache")
        self.state = {name: operand(node, 3 + i) for i, name in enumerate(ports.state)}
        self.tables = node.inputs[tables : tables + 2]
        self.gains = [input_at(node, ports.first_gain + i) for i in range(2)]
        self.cache_type, self.size = self._cache_type(), self._head_size()
        self.rotations = Rotations(tensors, self.cache_type, self.size)
        self.tracer = Tracer(tensors, self.rotations)

    def site(self) -> Site:
        node, cache_type = self.node, self.cache_type
        named = dict.fromkeys(("k_cache_dtype", "v_cache_dtype"), ("", cache_type.name.lower()))
        require_plain(node, _FREE, {**_PLAIN, **named, "v_head_size": (0, self.size)})
        if not (scale := node.attributes.get_float("scale", 0.0)) >= 0:
            raise DeclinedError(f"its {node.op_type} node has scale={scale}")
        widths = input_at(node, WIDTHS) if node.op_type == GROUP_QUERY else None
        if widths and not counts_every_column(widths, self.tensors):
            raise DeclinedError(f"its {node.op_type} node skips tokens by {widths.name}")

        operands = [self._paths(index) for index in range(3)]
        (query, key, value, *gate), output = self._gated(operands) or (
            self._farthest(operands, cache_type),
            node.outputs[0],
        )
        if query.rotation != key.rotation:
            raise DeclinedError("it does not rotate its queries and keys alike")
        epsilon, *others = {x.epsilon for x in (query, key) if x.epsilon is not None} or [1e-6]
        if others or not epsilon >= 0:
            raise DeclinedError("its query and key norms differ in epsilon, or it is negative")
        layer = Attention(
            query=query.heads(),
            key=key.heads(),
            value=value.heads(),
            gate=gate[0].heads() if gate else None,
            heads=self.heads,
            kv_heads=self.kv_heads,
            size=self.size,
            epsilon=epsilon,
            scale=scale,
            rotation=query.rotation,
            selection=self.selection,
            state=self.state,
        )
        continues = bool(widths) or node.domain == DOMAIN
        return Site(layer, Dialect(query.dtype, cache_type, any(self.gains), continues), output)

    def _cache_type(self) -> ir.DataType:
        query = self.tensors.get(operand(self.node))
        types = {declared_type(self.state[name]) for name in ("past_key", "past_value")}
        dtype, *others = {*types, query and query.dtype} - {None} or [None]
        if others or not isinstance(dtype, ir.DataType) or dtype not in FLOAT_TYPES:
            raise DeclinedError("its cache is not known to have the float type of its queries")
        return dtype

    def _head_size(self) -> int:
        heads = self.heads + (0 if input_at(self.node, 1) else 2 * self.kv_heads)
        shape = self.tensors.shape(operand(self.node))
        size = shape[-1] // heads if shape else (static_dims(self.state["past_key"]) or [0])[-1]
        if not isinstance(size, int) or size < 1:
            raise DeclinedError("the size of its heads is not known")
        if size > _LARGEST_HEAD:
            raise DeclinedError(f"its heads have {size} channels, more than {_LARGEST_HEAD}")
        return size

    def _start(self, source: ir.Value, dtype: ir.DataType, heads: int) -> Path:
        width = heads * self.size
        return Path(source, dtype, width, np.arange(width).reshape(heads, self.size))

    def _paths(self, index: int) -> list[Path]:
        """To the query, key or value, from the node's own input and from each earlier source."""
        node, counts = self.node, (self.heads, self.kv_heads, self.kv_heads)
        if input_at(node, 1):
            path = self._start(operand(node, index), self.cache_type, counts[index])
        else:
            path = self._start(operand(node), self.cache_type, sum(counts))
            path = replace(path, columns=path.columns[sum(counts[:index]) :][: counts[index]])
        rotates = node.attributes.get_int("do_rotary", 0)
        if rotates not in (0, 1):
            raise DeclinedError(f"its {node.op_type} node has do_rotary={rotates}")
        if index < 2 and rotates:
            cos, sin = filter(None, self.tables)
            turn = self.rotations.of_tables(cos, sin, Sections.noted_on(node))
            path = replace(path, rotation=turn)
        if index < 2 and any(self.gains):
            if not all(self.gains):
                raise DeclinedError(f"its {node.op_type} node has one of the two head norms")
            both = node.attributes.get_float("qk_norm_epsilon", 1e-6)
            epsilon = node.attributes.get_float(_EPSILONS[index], both)
            path = replace(path, gain=self.gains[index], epsilon=epsilon)
        paths = [path, *self.tracer.sources(path, turns=index < 2)]
        return [x for x in paths if x.stride == self.size or (x.stride and index == 0)]

    def _farthest(self, choices: Iterable[list[Path]], dtype: ir.DataType) -> list[Path]:
        """Empty unless each has a source of that type."""
        typed = [[path for path in paths if path.dtype == dtype] for paths in choices]
        return [paths[-1] for paths in typed] if all(typed) else []

    def _gated(self, operands: list[list[Path]]) -> tuple[list[Path], ir.Value] | None:
        """The four parts and the gated output, if nothing else reads the output before that."""
        value = self.node.outputs[0]
        while step := only_reader(value, "Cast", "Identity"):
            if step.attributes.get_int("to", FLOAT) not in self.rotations.harmless:
                return None
            value = step.outputs[0]
        if (product := only_reader(value, "Mul")) is None:
            return None
        factor = operand(product, int(product.inputs[0] is value))
        known = self.tensors.get(factor)
        if not known or known.shape != (*self.tensors.tokens, self.heads * self.size):
            return None
        if (known.dtype, self.cache_type) != (FLOAT, ir.DataType.FLOAT16) and (
            known.dtype != self.cache_type
        ):
            return None
        parts = self._farthest(operands, known.dtype)
        query = self.tensors.get(parts[0].source) if parts else None
        if not (query and query.origin and query.origin is known.origin):
            return None  # the factor may be broadcast over tokens
        paths = self.tracer.sources(self._start(factor, known.dtype, self.heads), gates=True)
        fitting = [x for x in paths if x.gated and x.stride == parts[0].stride]
        gate = self._farthest([fitting], known.dtype)
        return ([*parts, *gate], product.outputs[0]) if gate else None
