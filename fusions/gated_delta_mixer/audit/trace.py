"""Watching the values of a cutout that are no activations: its constants, sizes and indices."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.identify.runner import Results, RunError, Runner
from ortgdn.graph.builder import Builder
from ortgdn.graph.flow import Flow, Kind, literal, nested, subgraphs
from ortgdn.reference.elementwise import Array

_DOUBLE = ir.DataType.DOUBLE


@dataclass
class Watch:
    samples: list[Array] = field(default_factory=list)
    """The flat elements in each run, over all turns of a loop; none in a branch not taken."""

    def is_steady(self) -> bool:
        """Whether all runs gave the very same elements."""
        return len({x.tobytes() for x in self.samples}) <= 1

    def varies(self) -> bool:
        """Whether the runs differ in the numbers that occur."""
        numbers = (np.unique(x).tobytes() for x in self.samples if x.size)
        return not self.is_steady() and len(set(numbers)) > 1


def describe(node: ir.Node) -> str:
    return f"the {node.op_type} that makes {node.outputs[0].name}"


class Trace:
    """Hands out watches, which `record` fills."""

    def __init__(self, cutout: onnx.ModelProto) -> None:
        bare = copy.deepcopy(cutout.graph)
        del bare.output[:]  # having no types, they would erase those of their values
        graph = ir.serde.deserialize_graph(bare)
        self._cutout, self._flow = cutout, Flow(graph)
        self.nodes = list(nested(graph))
        self.activations: set[ir.Value] = set()
        """The values that depend on the elements of the layer's inputs or states."""
        self._mark(graph)
        self._build = Builder("trace")
        self._watches: dict[ir.Value, Watch] = {}
        self._shapes: dict[object, Watch] = {}
        self._literals: dict[ir.Value, Array] = {}
        self.outputs: dict[ir.Value, ir.Value] = {}
        """For each watched value that is computed, the runner's output that holds its elements."""

    def _mark(self, graph: ir.Graph) -> None:
        counters = 2 if (owner := self._flow.owner.get(graph)) and owner.op_type == "Loop" else 0
        inputs = graph.inputs[counters:]
        self.activations.update(x for x in inputs if not x.dtype or x.dtype.is_floating_point())
        for node in graph:
            read = self._flow.content_operands(node)
            for body in subgraphs(node):
                self._mark(body)
                read = [*read, *body.outputs]
            if not self.activations.isdisjoint(read):
                self.activations.update(node.outputs)

    def is_activation(self, node: ir.Node) -> bool:
        return node.outputs[0] in self.activations

    def is_constant(self, *values: ir.Value | None) -> bool:
        return all(value is None or self._flow.kind(value) == Kind.CONSTANT for value in values)

    def elements(self, value: ir.Value) -> Watch:
        if value not in self._watches:
            self._watches[value] = Watch()
            if (tensor := literal(value)) is None:
                self.outputs[value] = self._exposed(value)
            else:
                self._literals[value] = np.asarray(tensor.numpy(), np.float64).ravel()
        return self._watches[value]

    def shape(self, node: ir.Node) -> Watch:
        """The shape of the node's first input."""
        if (key := (node.graph, node.inputs[0])) not in self._shapes:
            self._shapes[key] = self.elements(self._before(node, "Shape", node.inputs[0]))
        return self._shapes[key]

    def difference(self, node: ir.Node, left: ir.Value, right: ir.Value) -> Watch:
        sides = [self._before(node, "Cast", side, to=int(_DOUBLE)) for side in (left, right)]
        return self.elements(self._before(node, "Sub", *sides))

    def cast_like(self, node: ir.Node, number: float) -> ir.Value:
        """What the `CastLike` node would make of `number`, unless its type is an activation's."""
        value = self._before(node, "Constant", value_float=number)
        like = node.inputs[1]
        return value if like in self.activations else self._before(node, "CastLike", value, like)

    def _before(self, node: ir.Node, op: str, *inputs: ir.Value | None, **named: Any) -> ir.Value:
        value = self._build.op(op, *inputs, **named)
        node.prepend(self._build.nodes[-1])
        return value

    def _exposed(self, value: ir.Value) -> ir.Value:
        """A value of the main graph with the elements of `value`, passed out of every subgraph."""
        build = self._build
        while (graph := value.graph) is not None and graph in self._flow.owner:
            owner = self._flow.owner[graph]
            for body in subgraphs(owner):
                first = len(build.nodes)
                inner = value if body is graph else build.constant([], _DOUBLE)
                flat = build.reshape(build.op("Cast", inner, to=int(_DOUBLE)), [-1])
                flat.dtype = _DOUBLE
                body.extend(build.nodes[first:])
                body.outputs.append(flat)
            for name in ("scan_output_axes", "scan_output_directions"):
                if given := owner.attributes.get_ints(name):
                    owner.attributes[name] = ir.AttrInt64s(name, [*given, 0])
            owner.resize_outputs(len(owner.outputs) + 1)
            value = owner.outputs[-1]
            value.name = f"{flat.name}/outer"
        return value

    def runner(self, exits: Sequence[ir.Value]) -> Runner:
        """For `outputs` and the region's `exits`, once every watch has been handed out."""
        proto, graph = copy.deepcopy(self._cutout), self._flow.main
        added = dict.fromkeys(node for node in self._build.nodes if node.graph is graph)
        for stored, node in zip(
            proto.graph.node, (n for n in graph if n not in added), strict=True
        ):
            if subgraphs(node):  # no other node has changed
                stored.CopyFrom(ir.serde.serialize_node(node))
        proto.graph.node.extend(map(ir.serde.serialize_node, added))
        del proto.graph.output[:]
        for name in dict.fromkeys(value.name for value in (*exits, *self.outputs.values())):
            proto.graph.output.add(name=name)
        try:
            return Runner(proto)
        except RunError as error:
            raise DeclinedError(f"its sizes cannot be followed: {error}") from error

    def record(self, results: Results) -> None:
        """Add one run's `outputs` to the watches."""
        for value, output in self.outputs.items():
            self._watches[value].samples.append(np.asarray(results[output], np.float64).ravel())
        for value, elements in self._literals.items():
            self._watches[value].samples.append(elements)
