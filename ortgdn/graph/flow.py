"""What each value of a model depends on, seen through subgraphs."""

import enum
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir

SHAPE_OPS = frozenset({"Shape", "Size"})
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})
_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)
_PLAIN_CONSTANTS = {
    "value_int": ir.DataType.INT64,
    "value_ints": ir.DataType.INT64,
    "value_float": ir.DataType.FLOAT,
    "value_floats": ir.DataType.FLOAT,
}


class Kind(enum.IntEnum):
    CONSTANT = 0
    SHAPE = 1
    """Follows from constants and from the shapes of tensors."""
    DATA = 2


def subgraphs(node: ir.Node) -> list[ir.Graph]:
    if node.op_type not in _CONTROL_FLOW and not node.domain:
        return []
    found: list[ir.Graph] = []
    for attribute in node.attributes.values():
        if attribute.type in _GRAPH_TYPES and not attribute.is_ref():
            found += attribute.value if attribute.type == _GRAPH_TYPES[1] else [attribute.value]
    return found


def nested(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """The nodes, and those of their subgraphs at any depth.

    `Graph.all_nodes` takes several times as long, as it looks at every attribute.
    """
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from graph.all_nodes()


def literal(value: ir.Value | None) -> ir.TensorProtocol | None:
    """The tensor of a `Constant` node, or of an initializer that a caller cannot override."""
    if value is None or value.is_graph_input():
        return None
    node = value.producer()
    if node is None or node.op_type != "Constant":
        return value.const_value
    for name, attribute in node.attributes.items():
        if name == "value":
            tensor: ir.TensorProtocol = attribute.value  # `as_tensor` checks a protocol, slowly
            return tensor
        if name in _PLAIN_CONSTANTS:
            return ir.Tensor(np.array(attribute.value, _PLAIN_CONSTANTS[name].numpy()))
    return None


def input_at(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def declared_type(value: ir.Value) -> ir.DataType | None:
    node = value.producer()
    if value.dtype is None and node is not None and node.op_type == "Cast":
        return ir.DataType(node.attributes.get_int("to", 0))
    return value.dtype


def static_dims(value: ir.Value) -> list[int | str | None] | None:
    """The declared shape, with the sizes that some exporters write as strings made integers."""
    if value.shape is None:
        return None
    dims = [dim if isinstance(dim, int) else dim.value for dim in value.shape]
    return [int(dim) if isinstance(dim, str) and dim.isdecimal() else dim for dim in dims]


class Flow:
    """An index of a sorted graph. A node with subgraphs counts as reading what they capture."""

    def __init__(self, graph: ir.Graph) -> None:
        self.main = graph
        self.owner: dict[ir.Graph, ir.Node] = {}
        self._captured: dict[ir.Node, list[ir.Value]] = {}
        self._kinds: dict[ir.Value, Kind] = {}
        self._index(graph)

    def _index(self, graph: ir.Graph) -> None:
        self._kinds.update(dict.fromkeys(graph.inputs, Kind.DATA))
        for node in graph:
            for body in subgraphs(node):
                self.owner[body] = node
                self._index(body)
                read = [value for inner in body for value in self.operands(inner)]
                outer = [value for value in (*read, *body.outputs) if value.graph is not body]
                self._captured.setdefault(node, []).extend(dict.fromkeys(outer))
            kind = max(map(self.kind, self.content_operands(node)), default=Kind.CONSTANT)
            if node.op_type in SHAPE_OPS:
                kind = min(max(map(self.kind, self.operands(node)), default=kind), Kind.SHAPE)
            self._kinds.update(dict.fromkeys(node.outputs, kind))

    def kind(self, value: ir.Value) -> Kind:
        return self._kinds.get(value, Kind.CONSTANT)

    def operands(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in node.inputs if value is not None] + self._captured.get(node, [])

    def content_operands(self, node: ir.Node) -> list[ir.Value]:
        """The operands whose elements the node reads, not just their shape or type."""
        if node.op_type in SHAPE_OPS:
            return []
        return self.operands(node)[:1] if node.op_type == "CastLike" else self.operands(node)

    def readers(self, value: ir.Value, graph: ir.Graph) -> list[ir.Node]:
        """The nodes of `graph` that read the elements of `value`, in a subgraph or themselves."""
        found = []
        for node in value.consumers():
            if value in self.content_operands(node):
                while node.graph is not graph and node.graph in self.owner:
                    node = self.owner[node.graph]
                if node.graph is graph:
                    found.append(node)
        return list(dict.fromkeys(found))

    def ancestry(
        self, ends: Iterable[ir.Value], is_leaf: Callable[[ir.Value], bool]
    ) -> tuple[list[ir.Node], list[ir.Value]]:
        """The nodes that compute `ends`, in an order that runs, and the leaves they start from."""
        nodes: dict[ir.Node, None] = {}
        leaves = []
        seen: set[ir.Value] = set()
        stack: list[tuple[ir.Value, ir.Node | None]] = [(x, None) for x in [*ends][::-1]]
        while stack:
            value, ready = stack.pop()
            if ready is not None:
                nodes[ready] = None
            elif value not in seen:
                seen.add(value)
                node = value.producer()
                if node is None or is_leaf(value):
                    leaves.append(value)
                elif node not in nodes:
                    stack.append((value, node))
                    stack += [(operand, None) for operand in reversed(self.operands(node))]
        return list(nodes), leaves
