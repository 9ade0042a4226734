"""Putting new values in the place of old ones, and clearing away what that leaves unused."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import onnx_ir as ir

from ortgdn.graph.builder import Builder
from ortgdn.graph.flow import nested
from ortgdn.graph.matching import is_used
from ortgdn.schemas import DOMAIN


def insert(build: Builder, before: ir.Node) -> None:
    """Move the builder's nodes and weights into the graph of `before`."""
    assert before.graph is not None
    for weight in build.weights:
        add_weight(before.graph, weight)
    before.prepend(build.nodes)


def add_weight(graph: ir.Graph, weight: ir.Value) -> None:
    """Under another name if its own is taken, as by an earlier rewrite of the same place."""
    while weight.name in graph.initializers:
        weight.name = f"{weight.name}_"
    graph.register_initializer(weight)


def weight_to_input(graph: ir.Graph, name: str) -> None:
    """Whoever runs the graph must then give it."""
    value = graph.initializers.pop(name)
    value.const_value = None
    graph.inputs.append(value)


def redirect(old: ir.Value, new: ir.Value) -> None:
    """Give `new` the users of `old`, and its name, type and shape if it is a graph's output."""
    if old.is_graph_output():
        new.type, new.shape = old.type or new.type, old.shape
        name, old.name = old.name, f"{old.name}/replaced"
        new.name = name
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def take_over(old: ir.Value, new: ir.Value) -> None:
    """`redirect`, after which `new` has the name and shape of `old` in any case."""
    name, new.shape = old.name, old.shape
    redirect(old, new)
    new.name = name or new.name


def discard(nodes: Iterable[ir.Node]) -> None:
    """Make `nodes` stop counting as users of their inputs."""
    for node in nested(nodes):
        node.resize_inputs(0)


def sweep(model: ir.Model, replaced: Iterable[ir.Value], old_nodes: Sequence[ir.Node]) -> None:
    """Remove the nodes, weights and functions that only served the `replaced` values.

    `old_nodes` is `list(nested(model.graph))` from before the rewrite. Unlike
    `RemoveUnusedNodesPass`, this leaves the rest of the model exactly as it was.
    """

    def is_unused(value: ir.Value) -> bool:
        return not (is_used(value) or value.is_graph_input())

    if not (released := set(replaced)):
        return
    removed: set[ir.Node] = set()
    by_graph = defaultdict(list)
    for node in reversed(old_nodes):
        if not released.isdisjoint(node.outputs) and all(map(is_unused, node.outputs)):
            for inner in list(nested([node])):
                released.update(filter(None, inner.inputs))
                removed.add(inner)
                inner.resize_inputs(0)
            by_graph[node.graph].append(node)
    for graph, nodes in by_graph.items():
        assert graph is not None
        graph.remove(nodes)
    for value in released:
        if value.is_initializer() and value.graph is not None and is_unused(value):
            del value.graph.initializers[value.name or ""]

    # A new node means the built-in op of its name unless it names an overload, and so does every
    # node in the library's fallback functions.
    old = set(old_nodes)
    callers = [node for node in nested(model.graph) if node in old or node.overload]
    for function in model.functions.values():
        callers += [] if function.domain == DOMAIN else function.all_nodes()
    still_called = {node.op_identifier() for node in callers}
    for identifier in {node.op_identifier() for node in removed} - still_called:
        model.functions.pop(identifier, None)


def sort(graph: ir.Graph) -> None:
    """`graph.sort()`, which takes long, unless every node already follows its inputs."""
    seen: set[ir.Node | None] = {None}
    for node in nested(graph):
        if not all(value is None or value.producer() in seen for value in node.inputs):
            graph.sort()
            return
        seen.add(node)
