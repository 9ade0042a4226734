"""The largest graphs that are read, so that a hostile file is refused before it costs much."""

from collections.abc import Iterable

import onnx

from ortgdn.errors import OrtgdnError
from ortgdn.graph.flow import proto_subgraphs

MAX_NODES = 2_000_000
"""Counted with every function call expanded."""
MAX_NESTING = 16
"""Subgraphs and function calls inside one another."""


def check_limits(model: onnx.ModelProto) -> None:
    """Refuse too many nodes, too deep a nesting (recursion included) and sparse weights."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    remaining = MAX_NODES

    def visit(nodes: Iterable[onnx.NodeProto], count: int, depth: int) -> None:
        nonlocal remaining
        remaining -= count
        if remaining < 0:
            raise OrtgdnError(f"the model has over {MAX_NODES:,} nodes, more than ortgdn reads")
        if depth > MAX_NESTING:
            raise OrtgdnError(
                f"the model nests subgraphs or functions over {MAX_NESTING} deep, "
                "more than ortgdn reads"
            )
        for node in nodes:
            for graph in proto_subgraphs(node):
                visit_graph(graph, depth + 1)
            if function := functions.get((node.domain, node.op_type, node.overload)):
                visit(function.node, len(function.node), depth + 1)

    def visit_graph(graph: onnx.GraphProto, depth: int) -> None:
        if graph.sparse_initializer:  # onnx_ir would drop them without a word
            raise OrtgdnError("the model has sparse initializers: export it with dense weights")
        visit(graph.node, len(graph.node), depth)

    visit_graph(model.graph, 0)
