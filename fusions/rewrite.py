"""Replacing the nodes of an identified layer, and clearing away what they leave unused."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgdn.fusions.builder import Builder, dims_of, dtype_of, typed
from ortgdn.fusions.contrib import write_contrib
from ortgdn.fusions.emit import emit_layer
from ortgdn.fusions.flow import declared_type, nested
from ortgdn.fusions.identify import Identified
from ortgdn.fusions.layer import STOCK_QK_EPSILON, DeclinedError, Layer
from ortgdn.fusions.merge import Gatherer
from ortgdn.fusions.mixer import is_mixer, read_mixer
from ortgdn.fusions.reading import OUTPUTS
from ortgdn.fusions.region import Region
from ortgdn.fusions.specimen import Exit
from ortgdn.runtime import Device
from ortgdn.schemas import Ops

FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True, kw_only=True)
class Options:
    """How to fuse. The last three change the model's results or interface."""

    ops: Ops = "mixer"
    device: Device = "cpu"
    fold_qk_norm: bool = False
    """Use `GatedDeltaNet`'s own q/k norm, whose epsilon is 1e-12, in place of the source's."""
    native_state: bool = False
    """Make the recurrent state inputs and outputs float `[B, Hv, Dv, Dk]`."""
    capture: int = 0
    """Add outputs that capture this many tokens' updates, for `StateCommit`."""


@dataclass(frozen=True)
class Plan:
    """A layer, the nodes and weights that must precede it, and what it replaces."""

    layer: Layer
    build: Builder
    exits: list[Exit]
    old_nodes: list[ir.Node]


def plan_region(region: Region, identified: Identified, prefix: str) -> Plan:
    reading, build = identified.reading, Builder(prefix)
    channels, gatherer = reading.channels, Gatherer(region, build)
    qkvz = np.concatenate([channels.qkv, channels.z])
    inputs: dict[str, Any] = dict(region.inputs)
    if gatherer.is_free(channels.packed()):
        inputs["projection"] = gatherer.gather(channels.packed(), padded=True)
    else:
        inputs["gates"] = gatherer.gather(np.concatenate([channels.b, channels.a]), padded=False)
        together = gatherer.is_free(qkvz)
        inputs["projection"] = gatherer.gather(qkvz if together else channels.qkv, padded=True)
        inputs["z"] = None if together else gatherer.gather(channels.z, padded=False)
    for name, array in reading.weights.items():
        dtype = FLOAT if name in ("a_log", "dt_bias") else region.dtype
        inputs[name] = build.weight(ir.Tensor(array.astype(dtype.numpy()), dtype))
    if (past := region.inputs.get("past_conv")) and past.dtype != region.dtype:
        narrowed = build.cast(past, dtype_of(past), region.dtype)
        inputs["past_conv"] = typed(narrowed, region.dtype, dims_of(past))
    return Plan(Layer(**vars(reading.formula), **inputs), build, identified.exits, region.nodes)


def plan_mixer(node: ir.Node, prefix: str) -> Plan:
    exits = [Exit(v, role) for v, role in zip(node.outputs, OUTPUTS, strict=False) if v.name]
    return Plan(read_mixer(node), Builder(prefix), exits, [node])


def apply(plan: Plan, model: ir.Model, options: Options, index: int) -> bool:
    """Carry out the plan for the model's layer `index`. False if the graph already holds it."""
    layer = _with_options(plan, options)
    if layer == plan.layer and _is_in_place(plan, options):
        return False
    if layer.projection.shape is None or layer.projection.dtype is None:
        raise DeclinedError(f"the graph does not declare the shape of {layer.projection.name}")
    old_output = next(exit.value for exit in plan.exits if exit.role == "output")
    place = old_output.producer()
    assert place is not None
    graph = place.graph
    assert graph is not None
    if layer.state_update_capacity != plan.layer.state_update_capacity and graph is not model.graph:
        raise DeclinedError("a layer inside a subgraph cannot gain outputs")
    if options.native_state:
        _make_state_native(plan, layer, model)

    for weight in plan.build.weights:
        graph.register_initializer(weight)
    place.prepend(plan.build.nodes)
    outputs = emit_layer(layer, model, ops=options.ops, device=options.device, before=place)
    adapters = Builder(f"{plan.build.prefix}/exit")
    for exit in plan.exits:
        _redirect(exit, getattr(outputs, exit.role), adapters)
    place.prepend(adapters.nodes)
    if outputs.conv_update and outputs.recurrent_update and not plan.layer.state_update_capacity:
        outputs.conv_update.name = f"state_update.{index}.conv_value"
        outputs.recurrent_update.name = f"state_update.{index}.recurrent_capsule"
        graph.outputs.extend([outputs.conv_update, outputs.recurrent_update])
    return True


def _with_options(plan: Plan, options: Options) -> Layer:
    layer = plan.layer
    if options.fold_qk_norm and not np.isclose(layer.qk_epsilon, STOCK_QK_EPSILON, atol=0):
        layer = replace(layer, qk_epsilon=STOCK_QK_EPSILON, qk_min_norm=0.0)
    if options.native_state:
        layer = replace(layer, state_layout="vk")
    if options.capture and options.capture != layer.state_update_capacity:
        if layer.state_update_capacity:
            raise DeclinedError(f"it already captures {layer.state_update_capacity} tokens")
        layer = replace(layer, state_update_capacity=options.capture)
    return layer


def _states(plan: Plan) -> list[ir.Value]:
    present = [exit.value for exit in plan.exits if exit.role == "present_recurrent"]
    return [plan.layer.past_recurrent, *present] if plan.layer.past_recurrent else present


def _is_in_place(plan: Plan, options: Options) -> bool:
    """Whether the old nodes hold nothing that the new ones would not."""
    if options.native_state and any(state.dtype != FLOAT for state in _states(plan)):
        return False
    if options.ops == "mixer":
        return len(plan.old_nodes) == 1 and is_mixer(plan.old_nodes[0])

    def census(nodes: Iterable[ir.Node]) -> Counter[tuple[str, frozenset[str]]]:
        return Counter((node.op_type, frozenset(node.attributes)) for node in nodes)

    if any(node.op_type.startswith("MatMul") for node in plan.build.nodes):
        return False
    rehearsal = Builder("")
    write_contrib(rehearsal, plan.layer, options.device)
    new = census([*plan.build.nodes, *rehearsal.nodes])
    discard(rehearsal.nodes)
    # `_redirect` may add these at the exits.
    adapters = Counter({("Cast", frozenset({"to"})): 2, ("Reshape", frozenset[str]()): 1})
    return census(plan.old_nodes) <= new + adapters


def _make_state_native(plan: Plan, layer: Layer, model: ir.Model) -> None:
    states, old = _states(plan), set(nested(plan.old_nodes))
    interface = {*model.graph.inputs, *model.graph.outputs}
    for state in states:
        users = (node for node in state.consumers() if node not in old)
        if state not in interface or not all(map(_reads_only_batch_size, users)):
            raise DeclinedError(f"other nodes rely on the layout of {state.name}")
    for state in states:
        rows = dims_of(state)[0] if state.shape else None
        typed(state, FLOAT, [rows, *layer.geometry.state_shape("vk")])


def _reads_only_batch_size(node: ir.Node) -> bool:
    return node.op_type == "Shape" and node.attributes.get_int("end") == 1


def _redirect(exit: Exit, value: ir.Value, build: Builder) -> None:
    """Give `value` the place, and the name, type and shape, of the exit."""
    old, dtype = exit.value, dtype_of(value)
    if exit.reshape:
        value = build.reshape(value, exit.reshape)
    value = build.cast(value, dtype, declared_type(old) or dtype)
    if old.is_graph_output():
        if value.is_graph_output():
            value = build.op("Identity", value)
        value.type, value.shape = old.type or value.type, old.shape
        name, old.name = old.name, f"{old.name}/replaced"
        value.name = name
        assert old.graph is not None
        outputs = old.graph.outputs
        for position, output in enumerate(outputs):
            if output is old:
                outputs[position] = value
    for node, position in list(old.uses()):
        node.replace_input_with(position, value)


def discard(nodes: Iterable[ir.Node]) -> None:
    """Make `nodes` stop counting as users of their inputs."""
    for inner in nested(nodes):
        for position in range(len(inner.inputs)):
            inner.replace_input_with(position, None)


def sweep(plans: Iterable[Plan], model: ir.Model, old_nodes: list[ir.Node]) -> None:
    """Remove the nodes, weights and functions that only the replaced layers used.

    `old_nodes` are all nodes from before the rewrite, in order. A function goes with its last old
    caller even if a new node has its name, for that node means the built-in op.
    """

    def is_unused(value: ir.Value) -> bool:
        return not (value.uses() or value.is_graph_output() or value.is_graph_input())

    released = {exit.value for plan in plans for exit in plan.exits}
    removed: set[ir.Node] = set()
    by_graph = defaultdict(list)
    for node in reversed(old_nodes):
        if not released.isdisjoint(node.outputs) and all(map(is_unused, node.outputs)):
            for inner in nested([node]):
                released.update(filter(None, inner.inputs))
                removed.add(inner)
            discard([node])
            by_graph[node.graph].append(node)
    for graph, nodes in by_graph.items():
        assert graph is not None
        graph.remove(nodes)
    for value in released:
        if value.is_initializer() and value.graph is not None and is_unused(value):
            del value.graph.initializers[value.name or ""]

    callers = [node for node in old_nodes if node not in removed]
    callers += filter(is_mixer, nested(model.graph))
    callers += nested(node for function in model.functions.values() for node in function)
    still_called = {node.op_identifier() for node in callers}
    for identifier in {node.op_identifier() for node in removed} - still_called:
        model.functions.pop(identifier, None)
