"""Replacing the nodes of a known layer with new ones."""

from dataclasses import dataclass

import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.layer import OUTPUTS, Layer, LayerOutputs
from ortgdn.fusions.layer.emit import emit_layer
from ortgdn.fusions.layer.mixer import read_mixer
from ortgdn.graph.builder import Builder, dtype_of
from ortgdn.graph.dims import reshape_target
from ortgdn.graph.editing import insert, redirect
from ortgdn.graph.matching import declared_type
from ortgdn.runtime import Device
from ortgdn.schemas import Ops


@dataclass(frozen=True)
class Exit:
    """A value that leaves a layer, and which of the mixer's outputs it is."""

    value: ir.Value
    role: str
    reshape: tuple[int, ...] | None = None
    """The `Reshape` that makes it from that output."""
    switch: ir.Value | None = None
    """An integer that makes it zeros by being 0."""

    def shape_from(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        """The exit's shape when the mixer's output has `shape`, if it can be made of that."""
        try:
            return tuple(reshape_target(shape, self.reshape)) if self.reshape else shape
        except ValueError:
            return None


@dataclass(frozen=True)
class Site:
    """A layer in a graph: what it computes, and the nodes that compute it now."""

    layer: Layer
    build: Builder
    """Nodes and weights that the layer's inputs need, and that are not in the graph yet."""
    exits: list[Exit]
    nodes: list[ir.Node]

    @classmethod
    def of_mixer(cls, node: ir.Node) -> "Site":
        nodes, exits = [node], []
        for value, role in zip(node.outputs, OUTPUTS, strict=False):
            users = value.consumers()
            is_cast = [user.op_type for user in users] == ["Cast"] and not value.is_graph_output()
            if role == "present_recurrent" and is_cast:
                nodes.append(users[0])
                value = users[0].outputs[0]
            if value.name:
                exits.append(Exit(value, role))
        return cls(read_mixer(node), Builder(f"{node.outputs[0].name}/fused"), exits, nodes)

    def replace(self, layer: Layer, model: ir.Model, ops: Ops, device: Device) -> LayerOutputs:
        """Put `layer` in this place. The old nodes stay, unused, until they are swept."""
        if layer.projection.shape is None or layer.projection.dtype is None:
            raise DeclinedError(f"the graph does not declare the shape of {layer.projection.name}")
        place = next(exit.value for exit in self.exits if exit.role == "output").producer()
        assert place is not None
        insert(self.build, place)
        outputs = emit_layer(layer, model, ops=ops, device=device, before=place)
        adapters = Builder(f"{self.build.prefix}/exit")
        for exit in self.exits:
            value = getattr(outputs, exit.role)
            dtype = dtype_of(value)
            if exit.reshape:
                value = adapters.reshape(value, exit.reshape)
            if exit.switch:
                is_on = adapters.cast(exit.switch, ir.DataType.INT32, ir.DataType.BOOL)
                value = adapters.where(is_on, value, dtype, 0)
            value = adapters.cast(value, dtype, declared_type(exit.value) or dtype)
            if exit.value.is_graph_output() and value.is_graph_output():
                value = adapters.op("Identity", value)
            redirect(exit.value, value)
        insert(adapters, place)
        return outputs
