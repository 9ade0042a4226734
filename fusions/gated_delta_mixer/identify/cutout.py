"""A region as a model of its own, in float32, that ONNX Runtime can run."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx
import onnx.inliner
import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.identify.sizes import outer_dims
from ortgdn.fusions.gated_delta_mixer.region import STATE_RANKS, Region
from ortgdn.graph.dtypes import FLOAT, INT32, INT64
from ortgdn.graph.flow import Flow, proto_subgraphs, subgraphs
from ortgdn.graph.matching import literal

_MOST_CONSTANT_BYTES = 256 * 2**20
_FLOATS = frozenset({FLOAT, ir.DataType.DOUBLE})
_TYPE_ATTRIBUTES = ("to", "dtype", "stash_type")


@dataclass(frozen=True)
class Cutout:
    proto: onnx.ModelProto
    nodes: Sequence[ir.Node]
    """Those of `proto`, in its order. They may be the source's own, and are only to be read."""
    flow: Flow
    """Of the graph that holds `nodes`."""
    activations: Sequence[ir.Value]
    """The sources and the past states."""
    floats: frozenset[ir.DataType]
    """The types among `nodes` that are at least float in `proto`."""


def cut_out(region: Region, model: ir.Model, flow: Flow, taps: Sequence[ir.Value]) -> Cutout:
    """The region with its exits and `taps` as outputs.

    The layer's half-precision type becomes float32 throughout, so that one tight tolerance suits
    every model and the CPU has kernels for it.
    """
    proto = onnx.ModelProto(ir_version=max(model.ir_version, 8))
    proto.opset_import.extend(onnx.helper.make_opsetid(*o) for o in model.opset_imports.items())
    graph = proto.graph
    graph.name = "region"
    for node in region.nodes:
        ir.serde.serialize_node_into(graph.node.add(), node)
    for value in region.constants:
        graph.initializer.append(_inline(value))

    # Scan and the ops that expand into functions need to know ranks.
    describe = onnx.helper.make_tensor_value_info
    for source in region.sources:
        dims = [*[None] * region.token_axes, source.width]
        graph.input.append(describe(source.value.name or "", FLOAT, dims))
    for role, value in region.inputs.items():
        dtype, rank = (FLOAT, STATE_RANKS[role]) if role in STATE_RANKS else (INT32, 1)
        graph.input.append(describe(value.name or "", dtype, [None] * rank))
    for value in region.outer_shapes:
        graph.input.append(describe(value.name or "", INT64, [len(outer_dims(value))]))
    looped = (v for node in region.nodes if subgraphs(node) for v in node.inputs if v is not None)
    for value in dict.fromkeys(looped):
        if value.dtype and value.shape is not None:
            dims = [None] * len(value.shape)
            graph.value_info.append(describe(value.name or "", value.dtype, dims))
    for value in dict.fromkeys([*region.exits, *taps]):
        graph.output.add(name=value.name)

    called = {node.op_identifier() for node in region.all_nodes}
    if called & model.functions.keys():
        proto.functions.extend(map(ir.serde.serialize_function, model.functions.values()))
    states = [value for role, value in region.inputs.items() if role in STATE_RANKS]
    own_types = {region.dtype, *(state.dtype for state in states if state.dtype)}
    _widen(proto, {int(dtype) for dtype in own_types - {FLOAT}})
    activations = [*(source.value for source in region.sources), *states]
    floats = _FLOATS | own_types
    return Cutout(proto, region.nodes, flow, activations, floats)


def _inline(value: ir.Value) -> onnx.TensorProto:
    tensor = literal(value)
    assert tensor is not None
    if tensor.nbytes > _MOST_CONSTANT_BYTES:
        raise DeclinedError(f"the large weight {value.name} lies inside the layer")
    return onnx.numpy_helper.from_array(np.asarray(tensor.numpy()), value.name)


def walk(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto | onnx.GraphProto]:
    """The nodes, and their subgraphs and those graphs' nodes at any depth."""
    for node in nodes:
        yield node
        for graph in proto_subgraphs(node):
            yield graph
            yield from walk(graph.node)


def _widen(model: onnx.ModelProto, halves: set[int]) -> None:
    def widen(tensor: onnx.TensorProto) -> None:
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            raise DeclinedError(f"a subgraph in it has the external weight {tensor.name}")
        if tensor.data_type in halves:
            array = onnx.numpy_helper.to_array(tensor).astype(np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))

    bodies = [node for function in model.functions for node in function.node]
    for item in (model.graph, *walk([*model.graph.node, *bodies])):
        if isinstance(item, onnx.GraphProto):
            for tensor in item.initializer:
                widen(tensor)
            for info in (*item.input, *item.output, *item.value_info):
                if info.type.tensor_type.elem_type in halves:
                    info.type.tensor_type.elem_type = FLOAT
            continue
        del item.metadata_props[:]
        for attribute in item.attribute:
            if attribute.HasField("t"):
                widen(attribute.t)
            elif attribute.name in _TYPE_ATTRIBUTES and attribute.i in halves:
                attribute.i = FLOAT
    for function in model.functions:
        del function.value_info[:]


def with_bodies(cutout: Cutout) -> Cutout:
    """As a runtime without built-in ops of its functions' names would read it."""
    proto = onnx.inliner.inline_local_functions(cutout.proto)
    bare = copy.deepcopy(proto.graph)
    del bare.output[:]  # having no types, they would erase those of their values
    graph = ir.serde.deserialize_graph(bare)
    activations = [value for value in graph.inputs if value.dtype == FLOAT]
    return Cutout(proto, list(graph), Flow(graph), activations, _FLOATS)
