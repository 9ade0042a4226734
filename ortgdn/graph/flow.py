"""What each value of a model depends on, seen through subgraphs."""

import enum
from collections.abc import Callable, Iterable, Iterator

import onnx
import onnx_ir as ir

SHAPE_OPS = frozenset({"Shape", "Size"})
_CONTROL_FLOW = frozenset({"If", "Loop", "Scan", "SequenceMap"})
_GRAPH_TYPES = (ir.AttributeType.GRAPH, ir.AttributeType.GRAPHS)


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


def proto_subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [body for a in node.attribute for body in ([a.g] if a.HasField("g") else a.graphs)]


def nested(nodes: Iterable[ir.Node]) -> Iterator[ir.Node]:
    """The nodes, and those of their subgraphs at any depth.

    `Graph.all_nodes` takes several times as long, as it looks at every attribute.
    """
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from graph.all_nodes()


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
        self, ends: Iterable[ir.Value], is_leaf: Callable[[ir.Value], bool] = lambda _: False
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
