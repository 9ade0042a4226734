"""Watching the values of a cutout that are no activations: its constants, sizes and indices."""

import copy
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.identify.cutout import Cutout
from ortgdn.fusions.gated_delta_mixer.identify.runner import Results, RunError, Runner
from ortgdn.graph.flow import Kind, nested, proto_subgraphs, subgraphs
from ortgdn.graph.matching import literal

_DOUBLE = onnx.TensorProto.DOUBLE


class Watch:
    def __init__(self, *samples: Array) -> None:
        self.samples: list[Array] = []
        """The flat elements in each run, over all turns of a loop; none in a branch not taken."""
        self.distinct: dict[bytes, Array] = {}
        """Equal samples are one object."""
        for sample in samples:
            self.add(sample)

    def add(self, sample: Array) -> None:
        self.samples.append(self.distinct.setdefault(sample.tobytes(), sample))

    def is_steady(self) -> bool:
        """Whether all runs gave the very same elements."""
        return len(self.distinct) <= 1

    def varies(self) -> bool:
        """Whether the runs differ in the numbers that occur."""
        numbers = (np.unique(x).tobytes() for x in self.distinct.values() if x.size)
        return not self.is_steady() and len(set(numbers)) > 1


def describe(node: ir.Node) -> str:
    return f"the {node.op_type} that makes {node.outputs[0].name}"


@dataclass(frozen=True)
class _Scope:
    """A graph of the watched copy. A subgraph is a `branch` of its `owner`, which is in `outer`."""

    graph: onnx.GraphProto
    owner: onnx.NodeProto | None = None
    outer: "_Scope | None" = None
    branch: int = 0


class Trace:
    """Hands out watches, which `record` fills. What they need is added to a copy of the cutout."""

    def __init__(self, cutout: Cutout) -> None:
        self._flow, self._proto = cutout.flow, copy.deepcopy(cutout.proto)
        self.floats = cutout.floats
        self.nodes = dict.fromkeys(nested(cutout.nodes))
        self.activations = set(cutout.activations)
        """The values that depend on the elements of the layer's inputs or states."""
        self._main = _Scope(self._proto.graph)
        self._scopes: dict[ir.Graph | None, _Scope] = {}
        self._mark(cutout.nodes, self._main)
        self._numbers = itertools.count()
        self._watches: dict[object, Watch] = {}
        self._literals: list[tuple[Watch, Array]] = []
        self.outputs: dict[ir.Value, Watch] = {}
        """The runner's outputs that hold the elements of the watches."""

    def _mark(self, nodes: Iterable[ir.Node], scope: _Scope) -> None:
        for index, node in enumerate(nodes):
            read = self._flow.content_operands(node)
            if bodies := subgraphs(node):
                owner = scope.graph.node[index]
                for branch, body in enumerate(bodies):
                    inputs = body.inputs[2 if node.op_type == "Loop" else 0 :]  # no counters
                    self.activations.update(
                        x for x in inputs if not x.dtype or x.dtype.is_floating_point()
                    )
                    self._scopes[body] = _Scope(
                        proto_subgraphs(owner)[branch], owner, scope, branch
                    )
                    self._mark(body, self._scopes[body])
                    read = [*read, *body.outputs]
            if not self.activations.isdisjoint(read):
                self.activations.update(node.outputs)

    def is_activation(self, node: ir.Node) -> bool:
        return node.outputs[0] in self.activations

    def is_constant(self, *values: ir.Value | None) -> bool:
        return all(value is None or self._flow.kind(value) == Kind.CONSTANT for value in values)

    def maker(self, value: ir.Value | None) -> ir.Node | None:
        """The producer, if it is in the cutout."""
        return node if value and (node := value.producer()) in self.nodes else None

    def users(self, node: ir.Node) -> list[ir.Node]:
        """The consumers of its first output that are in the cutout."""
        return [user for user in node.outputs[0].consumers() if user in self.nodes]

    def elements(self, value: ir.Value) -> Watch:
        if value not in self._watches:
            if (tensor := literal(value)) is None:
                self._watches[value] = self._watch(self._scope(value), _name(value))
            else:
                self._watches[value] = watch = Watch()
                self._literals.append((watch, np.asarray(tensor.numpy(), np.float64).ravel()))
        return self._watches[value]

    def shape(self, node: ir.Node) -> Watch:
        """The shape of the node's first input."""
        if (key := (node.graph, node.inputs[0])) not in self._watches:
            scope = self._scope(node)
            shape = self._add(scope.graph, "Shape", _name(node.inputs[0]))
            self._watches[key] = self._watch(scope, shape)
        return self._watches[key]

    def difference(self, node: ir.Node, left: ir.Value, right: ir.Value) -> Watch:
        scope = self._scope(node)
        sides = [self._add(scope.graph, "Cast", _name(side), to=_DOUBLE) for side in (left, right)]
        return self._watch(scope, self._add(scope.graph, "Sub", *sides))

    def cast_like(self, node: ir.Node, number: float) -> Watch:
        """What the `CastLike` node would make of `number`, unless its type is an activation's."""
        if node.inputs[1] in self.activations:
            return Watch(np.array([number]))
        scope = self._scope(node)
        value = self._add(scope.graph, "Constant", value_float=number)
        return self._watch(scope, self._add(scope.graph, "CastLike", value, _name(node.inputs[1])))

    def _scope(self, item: ir.Node | ir.Value) -> _Scope:
        return self._scopes.get(item.graph, self._main)

    def _new_name(self) -> str:
        return f"ortgdn.trace/{next(self._numbers)}"

    def _add(self, graph: onnx.GraphProto, op: str, *inputs: str, **attributes: Any) -> str:
        name = self._new_name()
        graph.node.append(onnx.helper.make_node(op, inputs, [name], **attributes))
        return name

    def _watch(self, scope: _Scope, name: str) -> Watch:
        """Pass the elements of a computed value out of every subgraph, and to a new watch."""
        while scope.owner is not None and scope.outer is not None:
            for branch, body in enumerate(proto_subgraphs(scope.owner)):
                inner = name if branch == scope.branch else self._constant(body, np.empty(0))
                wide = self._add(body, "Cast", inner, to=_DOUBLE)
                flat = self._add(body, "Reshape", wide, self._constant(body, np.array([-1])))
                body.output.append(onnx.helper.make_tensor_value_info(flat, _DOUBLE, None))
            for attribute in scope.owner.attribute:
                if attribute.name.startswith("scan_output_") and attribute.ints:
                    attribute.ints.append(0)
            scope.owner.output.append(name := self._new_name())
            scope = scope.outer
        self.outputs[ir.Value(name=name)] = watch = Watch()
        return watch

    def _constant(self, graph: onnx.GraphProto, array: Array) -> str:
        return self._add(graph, "Constant", value=onnx.numpy_helper.from_array(array))

    def runner(self, exits: Sequence[ir.Value]) -> Runner:
        """For `outputs` and the region's `exits`, once every watch has been handed out."""
        del self._proto.graph.output[:]
        for name in dict.fromkeys(map(_name, (*exits, *self.outputs))):
            self._proto.graph.output.add(name=name)
        try:
            return Runner(self._proto)
        except RunError as error:
            raise DeclinedError(f"its sizes cannot be followed: {error}") from error

    def record(self, results: Results) -> None:
        """Add one run's `outputs` to the watches."""
        for output, watch in self.outputs.items():
            watch.add(np.asarray(results[output], np.float64).ravel())
        for watch, elements in self._literals:
            watch.add(elements)


def _name(value: ir.Value | None) -> str:
    return (value and value.name) or ""
