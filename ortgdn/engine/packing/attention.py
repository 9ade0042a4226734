"""Reading a gated attention layer out of stock nodes."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgdn.errors import OrtgdnError
from ortgdn.graph.flow import input_at, literal, static_dims
from ortgdn.reference.elementwise import Array

_SAME_ORDER = frozenset({"Cast", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
_NORMS = frozenset({"SimplifiedLayerNormalization", "RMSNormalization"})
_ROTARIES = frozenset({"RotaryEmbedding", "MRotaryEmbedding"})
_SWAP_HEADS_AND_TOKENS = (0, 2, 1, 3)
_FREE_ATTRIBUTES = frozenset({"num_heads", "kv_num_heads", "scale", "do_rotary", "qk_norm_epsilon"})
_PLAIN_ATTRIBUTES = {"local_window_size": (-1,), "causal": (1,), "smooth_softmax": (-1, 0)}
"""What these must be. All others must be 0."""


@dataclass(frozen=True)
class _Ports:
    """Where a stock op takes its optional inputs."""

    tables: slice
    gains: slice
    bookkeeping: frozenset[int]


_PORTS = {
    "GroupQueryAttention": _Ports(slice(7, 9), slice(14, 16), frozenset({5, 6, 16})),
    "PagedAttention": _Ports(slice(8, 10), slice(0, 0), frozenset({5, 6, 7, 16})),
}


@dataclass(frozen=True)
class Heads:
    """Channels of `source`, and what is done to them on their way to attention."""

    source: ir.Value
    columns: Array
    """`[heads, D]`."""
    gain: ir.Value | None = None
    epsilon: float | None = None
    tables: tuple[ir.Value, ...] = ()

    @property
    def column(self) -> int:
        return int(self.columns[0, 0])

    @property
    def stride(self) -> int:
        heads, size = self.columns.shape
        return int(self.columns[1, 0]) - self.column if heads > 1 else int(size)

    def is_spaced_by(self, stride: int) -> bool:
        heads, size = self.columns.shape
        starts = self.column + stride * np.arange(heads)
        return np.array_equal(self.columns, starts[:, None] + np.arange(size))


@dataclass(frozen=True)
class AttentionLayer:
    query: Heads
    key: Heads
    value: Heads
    gate: Heads
    output: ir.Value
    """After the gate."""
    cache_type: ir.DataType
    scale: float

    def attributes(self) -> dict[str, Any]:
        """Those of `GatedAttention`."""
        parts = {name: getattr(self, name) for name in ("query", "key", "value", "gate")}
        return {
            **{f"{name}_column": heads.column for name, heads in parts.items()},
            "query_stride": self.query.stride,
            "num_heads": len(self.query.columns),
            "scale": self.scale,
            "epsilon": self.query.epsilon,
        }


def is_attention(node: ir.Node) -> bool:
    return node.op_type in _PORTS


def read_attention(node: ir.Node, size: int) -> AttentionLayer:
    """The layer around a stock attention node with heads of `size`."""
    ports, attributes = _PORTS[node.op_type], node.attributes
    for name in attributes.keys() - _FREE_ATTRIBUTES:
        if attributes[name].value not in _PLAIN_ATTRIBUTES.get(name, (0,)):
            raise _refusal(node, f"has {name}={attributes[name].value}")
    indices = range(len(node.inputs))
    known = {*indices[:5], *indices[ports.tables], *indices[ports.gains], *ports.bookkeeping}
    if extra := [value for i, value in enumerate(node.inputs) if value and i not in known]:
        raise _refusal(node, f"also takes {extra[0].name}")

    heads, kv_heads = attributes.get_int("num_heads", 0), attributes.get_int("kv_num_heads", 0)
    parts, start = [], 0
    for index, count in enumerate((heads, kv_heads, kv_heads)):
        source = input_at(node, index)
        columns = np.arange(count * size).reshape(count, size)
        part = Heads(source or _operand(node, 0), columns + (0 if source else start))
        start += columns.size
        if index < 2 and attributes.get_int("do_rotary"):
            part = replace(part, tables=tuple(map(_table, node.inputs[ports.tables])))
        if index < 2 and any(gains := node.inputs[ports.gains]):
            epsilon = attributes.get_float("qk_norm_epsilon", 1e-6)
            part = replace(part, gain=gains[index], epsilon=epsilon)
        parts.append(_trace(part))
    query, key, value = parts
    output, gate_source = _gate_of(node)
    gate = _trace(Heads(gate_source, np.arange(heads * size).reshape(heads, size)))

    if not (query.gain and key.gain and query.epsilon == key.epsilon):
        raise _refusal(node, "does not normalise its queries and keys alike")
    if len(query.tables) != 2 or query.tables != key.tables:
        raise _refusal(node, "does not rotate its queries and keys alike")
    if value.gain or value.tables or gate.gain or gate.tables:
        raise _refusal(node, "normalises or rotates its values or gates")
    strides = (query, query.stride), (gate, query.stride), (key, size), (value, size)
    if not all(part.is_spaced_by(stride) for part, stride in strides):
        raise _refusal(node, "takes heads that are not evenly spaced")
    past = _operand(node, 3)
    if past.dtype is None or (static_dims(past) or [None])[-1] not in (size, *_symbols(past)):
        raise _refusal(node, f"has a cache that disagrees with the head size of {size}")
    scale = attributes.get_float("scale", 0.0)
    return AttentionLayer(query, key, value, gate, output, past.dtype, scale)


def _trace(heads: Heads) -> Heads:
    """Follow channels back to the last node that does more than move, normalise or rotate them."""
    while node := heads.source.producer():
        columns, (count, size) = heads.columns, heads.columns.shape
        whole = np.array_equal(columns.ravel(), np.arange(count * size))
        if node.op_type == "Split" and (sizes := _split_sizes(node)) is not None:
            index = heads.source.index() or 0
            row, column = np.divmod(columns, sizes[index])
            heads = replace(heads, columns=row * sizes.sum() + sizes[:index].sum() + column)
        elif node.op_type in _NORMS and whole and not heads.gain and _spans_head(node, size):
            epsilon = node.attributes.get_float("epsilon", 1e-5)
            heads = replace(heads, gain=node.inputs[1], epsilon=epsilon)
        elif whole and not (heads.gain or heads.tables) and (rotary := _rotary(node, count)):
            node, tables = rotary
            heads = replace(heads, tables=tables)
        elif node.op_type not in _SAME_ORDER:
            break
        heads = replace(heads, source=_operand(node, 0))
    return heads


def _split_sizes(node: ir.Node) -> Array | None:
    sizes = literal(input_at(node, 1))
    return sizes.numpy() if sizes and node.attributes.get_int("axis", 0) == -1 else None


def _spans_head(norm: ir.Node, size: int) -> bool:
    return norm.attributes.get_int("axis", -1) == -1 and static_dims(_operand(norm, 1)) == [size]


def _rotary(node: ir.Node, heads: int) -> tuple[ir.Node, tuple[ir.Value, ...]] | None:
    """If a rotation ends in `node`, the node that it starts with, and its tables.

    Text has one position on all three of M-RoPE's axes, which makes that plain RoPE.
    """
    first: ir.Node | None = node
    if _swaps_axes(node):
        node = _operand(node, 0).producer() or node
        first = _operand(node, 0).producer()
        if not _swaps_axes(first):
            return None
    if node.op_type not in _ROTARIES or node.domain != "com.microsoft" or first is None:
        return None
    tables = tuple(map(_table, node.inputs[2:4]))
    attributes, positions = node.attributes, _skip(_operand(node, 1))
    # Where a graph looks the rows up itself, the op takes them in order.
    looked_up = _skip(_operand(node, 2)) is not tables[0]
    counts = (producer := positions.producer()) is not None and producer.op_type == "Range"
    plain = (
        (counts if looked_up else positions.name == "position_ids")
        and attributes.get_int("num_heads", 0) == heads
        and not attributes.get_int("interleaved", 0)
        and attributes.get_float("scale", 1.0) == 1
        and attributes.get_int("rotary_embedding_dim", 0) in (0, 2 * _dims(tables[0])[-1])
    )
    return (first, tables) if plain else None


def _swaps_axes(node: ir.Node | None) -> bool:
    return bool(
        node
        and node.op_type == "Transpose"
        and tuple(node.attributes.get_ints("perm", ())) == _SWAP_HEADS_AND_TOKENS
    )


def _table(value: ir.Value | None) -> ir.Value:
    """The stored cosines or sines that `value` is, or is looked up in by position."""
    value = _skip(value) if value else None
    node = value.producer() if value else None
    if value and node is None and literal(value) and len(_dims(value)) == 2:
        return value
    if node and node.op_type == "Where" and _table(node.inputs[1]) is _table(node.inputs[2]):
        return _table(node.inputs[1])
    if node and node.op_type == "Gather" and not node.attributes.get_int("axis", 0):
        positions = _skip(_operand(node, 1))
        if (axis := positions.producer()) and axis.op_type == "Gather":
            positions = _operand(axis, 0)
        if positions.name == "position_ids":
            return _table(node.inputs[0])
    raise OrtgdnError(f"the rotary table {value and value.name} is not stored in the model")


def _gate_of(attention: ir.Node) -> tuple[ir.Value, ir.Value]:
    """The gated output, and the gate before its sigmoid."""
    value = attention.outputs[0]
    while len(users := value.consumers()) == 1 and users[0].op_type in _SAME_ORDER:
        value = users[0].outputs[0]
    if len(users) == 1 and users[0].op_type == "Mul":
        factors = (_skip(x).producer() for x in users[0].inputs if x and x is not value)
        if (sigmoid := next(factors, None)) and sigmoid.op_type == "Sigmoid":
            return users[0].outputs[0], _operand(sigmoid, 0)
    raise _refusal(attention, "has no sigmoid gate")


def _skip(value: ir.Value) -> ir.Value:
    while (node := value.producer()) and node.op_type in _SAME_ORDER:
        value = _operand(node, 0)
    return value


def _operand(node: ir.Node, index: int) -> ir.Value:
    if (value := input_at(node, index)) is None:
        raise _refusal(node, f"lacks input {index}")
    return value


def _dims(table: ir.Value) -> tuple[int, ...]:
    return tuple(table.const_value.shape.numpy()) if table.const_value else ()


def _symbols(value: ir.Value) -> list[str | None]:
    return [dim for dim in static_dims(value) or [None] if not isinstance(dim, int)]


def _refusal(node: ir.Node, reason: str) -> OrtgdnError:
    return OrtgdnError(f"its {node.op_type} node {node.name} {reason}")
