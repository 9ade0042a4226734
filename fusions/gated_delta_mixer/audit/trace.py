"""Watching the values of a cutout that are no activations: its constants, sizes and indices."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.identify.cutout import RunError, Runner
from ortgdn.graph.builder import Builder
from ortgdn.graph.flow import Flow, Kind, literal, subgraphs
from ortgdn.reference.elementwise import Array

_DOUBLE = ir.DataType.DOUBLE


@dataclass
class Watch:
    samples: list[Array] = field(default_factory=list)
    """The flat elements in each run, over all turns of a loop; none in a branch not taken."""

    def varies(self) -> bool:
        """Whether the runs differ in the numbers that occur."""
        return len({np.unique(x).tobytes() for x in self.samples if x.size}) > 1


def describe(node: ir.Node) -> str:
    return f"the {node.op_type} that makes {node.outputs[0].name}"


class Trace:
    """Hands out watches, which `run` fills."""

    def __init__(self, cutout: onnx.ModelProto) -> None:
        bare = copy.deepcopy(cutout)
        del bare.graph.output[:]
        model = ir.serde.deserialize_model(bare)
        self._model, self._flow = model, Flow(model.graph)
        self.nodes = list(model.graph.all_nodes())
        self.activations: set[ir.Value] = set()
        """The values that depend on the elements of the layer's inputs or states."""
        self._mark(model.graph)
        self._build = Builder("trace")
        self._watches: dict[ir.Value, Watch] = {}
        self._outputs: dict[ir.Value, ir.Value] = {}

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
            if literal(value) is None:
                self._outputs[value] = self._exposed(value)
        return self._watches[value]

    def shape(self, node: ir.Node) -> Watch:
        """The shape of the node's first input."""
        return self.elements(self._before(node, "Shape", node.inputs[0]))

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
        """An output of the model with the elements of `value`, passed out of every subgraph."""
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
        if not value.is_graph_output():
            self._model.graph.outputs.append(value)
        return value

    def run(self, feeds: Sequence[Mapping[ir.Value, Array]]) -> None:
        results: list[Mapping[ir.Value, Array]] = [{} for _ in feeds]
        if wanted := list(self._outputs.values()):
            try:
                runner = Runner(ir.serde.serialize_model(self._model))
                results = [runner.run(feed, wanted) for feed in feeds]
            except RunError as error:
                raise DeclinedError(f"its sizes cannot be followed: {error}") from error
        for value, watch in self._watches.items():
            if (tensor := literal(value)) is not None:
                watch.samples = [np.asarray(tensor.numpy(), np.float64).ravel()] * len(feeds)
            else:
                arrays = (result[self._outputs[value]] for result in results)
                watch.samples = [np.asarray(array, np.float64).ravel() for array in arrays]
