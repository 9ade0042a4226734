"""Finding the borders of a layer by structure alone. What lies inside is not interpreted here.

A region grows from a depthwise conv: forwards to the output projection and the graph's outputs,
then backwards to the input projections and the graph's inputs.
"""

import functools
from dataclasses import dataclass, field

import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError
from ortgdn.graph import products
from ortgdn.graph.dims import static_dims
from ortgdn.graph.dtypes import FLOAT_TYPES
from ortgdn.graph.flow import SHAPE_OPS, Flow, Kind, nested
from ortgdn.graph.matching import declared_type, input_at, literal

RAGGED_CONV = "VarlenCausalConvWithState"
RECURRENCES = ("GatedDeltaNet", "LinearAttention", "Scan", "Loop")
STATE_RANKS = {"past_conv": 3, "past_recurrent": 4}
CAPTURE_SWITCH = "state_update_active"
"""An input of a region, though not of the mixer. While it is 0, the recurrent update is zeros."""
_INTEGER_CONVS = ("ConvInteger", "QLinearConv")
_HASHES = ("NGramHashMapping", "VarlenNGramHashMapping", "NGramEmbedding", "BitwiseXor")
_QUANTISE_LESS = "quantise only the products with weights, or fuse first"
_MOST_EXITS = 8
_SLOTS = {
    ("CausalConvWithState", 3): "past_conv",
    ("Concat", 0): "past_conv",
    (RAGGED_CONV, 4): "past_conv",
    (RAGGED_CONV, 2): "cu_seqlens",
    (RAGGED_CONV, 5): "capture_count",
    ("GatedDeltaNet", 3): "cu_seqlens",
    ("GatedDeltaNet", 9): "capture_count",
    ("GatedDeltaNet", 10): CAPTURE_SWITCH,
}


@dataclass(frozen=True)
class LayerInput:
    """Per-token activations that enter the layer: a projection's result or a graph input."""

    value: ir.Value
    width: int
    dtype: ir.DataType


@dataclass
class Region:
    graph: ir.Graph
    conv: ir.Node
    nodes: list[ir.Node]
    exits: list[ir.Value]
    sources: list[LayerInput] = field(default_factory=list)
    inputs: dict[str, ir.Value] = field(default_factory=dict)
    """The states and the per-request integers, by the mixer's names for them."""
    constants: list[ir.Value] = field(default_factory=list)
    outer_shapes: list[ir.Value] = field(default_factory=list)
    """Results of `Shape` on tensors that are no part of the layer."""

    @property
    def dtype(self) -> ir.DataType:
        return self.sources[0].dtype

    @property
    def token_axes(self) -> int:
        return 1 if "cu_seqlens" in self.inputs else 2

    @functools.cached_property
    def all_nodes(self) -> list[ir.Node]:
        """With those of their subgraphs."""
        return list(nested(self.nodes))

    @functools.cached_property
    def form(self) -> str:
        """How the recurrence is written."""
        ops = {node.op_type for node in self.all_nodes}
        for op in RECURRENCES:
            if op in ops:
                return op
        return "unrolled chunks" if ops & {"CumSum", "Trilu"} else "unrolled steps"


def is_depthwise_conv(node: ir.Node, flow: Flow) -> bool:
    if node.op_type in ("CausalConvWithState", RAGGED_CONV):
        return True
    if node.op_type not in ("Conv", *_INTEGER_CONVS) or node.attributes.get_int("group", 1) == 1:
        return False
    weight = input_at(node, 3 if node.op_type == "QLinearConv" else 1)
    if weight is None or flow.kind(weight) != Kind.CONSTANT:
        return False
    stored = literal(weight)
    return stored is None or len(stored.shape) == 3


def is_ngram_conv(conv: ir.Node) -> bool:
    """Whether it is dilated, which no delta layer's is, in a graph that hashes n-grams."""
    dilation = conv.attributes.get_int("dilation", 1)
    if max(dilation, *conv.attributes.get_ints("dilations", [1])) == 1:
        return False
    return any(node.op_type in _HASHES for node in conv.graph or ())


def anchor_of(conv: ir.Node, flow: Flow) -> ir.Node:
    """`conv`, or the node around it in whose graph the layer ends."""
    node = conv
    while node.graph in flow.owner:
        _, exits = _spread(list(node.outputs), node.graph, flow)
        if any(_is_projected(value, node.graph, flow) for value in exits):
            break
        node = flow.owner[node.graph]
    return node


def find_region(conv: ir.Node, anchor: ir.Node, flow: Flow) -> Region:
    graph = anchor.graph
    assert graph is not None
    if conv.op_type in _INTEGER_CONVS or any(
        node.op_type in products.QUANTIZERS for node in conv.outputs[0].consumers()
    ):
        raise DeclinedError(f"the conv itself is quantised: {_QUANTISE_LESS}")
    after_conv, exits = _spread(list(anchor.outputs), graph, flow)
    if not exits or len(exits) > _MOST_EXITS:
        raise DeclinedError("the conv leads to no output projection")

    def is_border(value: ir.Value) -> bool:
        if flow.kind(value) != Kind.DATA:
            return literal(value) is not None
        return (
            value.graph is not graph
            or (declared_type(value) == ir.DataType.INT32 and value not in after_conv)
            or products.projection_behind(value, flow, after_conv) is not None
        )

    def is_shape(value: ir.Value) -> bool:
        node = value.producer()
        return node is not None and node.op_type in SHAPE_OPS

    # The present conv state branches off before the conv, so spread again from the borders.
    _, leaves = flow.ancestry(exits, lambda value: is_border(value) or is_shape(value))
    entries = [v for v in leaves if flow.kind(v) == Kind.DATA and not _is_integer(v)]
    inside, more_exits = _spread(entries, graph, flow)
    inside.update(leaves)
    exits += [value for value in more_exits if value not in exits and value not in entries]

    def is_outer_shape(value: ir.Value) -> bool:
        node = value.producer()
        if node is None or node.op_type != "Shape":
            return False
        return any(flow.kind(v) == Kind.DATA and v not in inside for v in flow.operands(node))

    nodes, leaves = flow.ancestry(exits, lambda value: is_border(value) or is_outer_shape(value))
    region = Region(graph, conv, nodes, exits)
    if sum(is_depthwise_conv(node, flow) for node in nodes) > 1:
        raise DeclinedError("several convs feed one output")
    if any(
        node.op_type in products.QUANTIZERS and flow.kind(node.outputs[0]) == Kind.DATA
        for node in region.all_nodes
    ):
        raise DeclinedError(f"values inside it are quantised: {_QUANTISE_LESS}")
    if any(node.attributes.get_int("state_window", 0) for node in region.all_nodes):
        raise DeclinedError("it keeps a window of past states (state_window); the mixer keeps one")
    _sort_leaves(region, leaves, after_conv, flow)
    return region


def _is_projected(value: ir.Value, graph: ir.Graph, flow: Flow) -> bool:
    return any(products.starts_projection(node, flow) for node in flow.readers(value, graph))


def _spread(
    starts: list[ir.Value], graph: ir.Graph, flow: Flow
) -> tuple[set[ir.Value], list[ir.Value]]:
    """What is computed from `starts` short of a projection, and which of that is used beyond."""
    reached, queue, exits = set(starts), list(starts), []
    for value in queue:
        leaves = value.is_graph_output()
        for node in flow.readers(value, graph):
            if products.starts_projection(node, flow) or node.op_type == "StateCommit":
                leaves = True
                continue
            fresh = [output for output in node.outputs if output not in reached]
            reached.update(fresh)
            queue += fresh
        if leaves:
            exits.append(value)
            if len(exits) > _MOST_EXITS:
                break
    return reached, exits


def _is_integer(value: ir.Value) -> bool:
    dtype = declared_type(value)
    return dtype is not None and not dtype.is_floating_point()


def _sort_leaves(
    region: Region, leaves: list[ir.Value], after_conv: set[ir.Value], flow: Flow
) -> None:
    given = []
    for value in leaves:
        if literal(value) is not None:
            region.constants.append(value)
        elif flow.kind(value) == Kind.SHAPE:
            region.outer_shapes.append(value)
        elif result := products.projection_behind(value, flow, after_conv):
            region.sources.append(_projected_source(value, result))
        else:
            given.append(value)

    bare = not region.sources
    for value in given:
        role, dims = _role(value, bare), static_dims(value)
        if role == "source" and dims and isinstance(dims[-1], int) and value.dtype:
            region.sources.append(LayerInput(value, dims[-1], value.dtype))
        elif role in ("source", "other") or role in region.inputs:
            raise DeclinedError(f"it depends on {value.name}, for which the mixer has no input")
        else:
            region.inputs[role] = value

    if len({source.dtype for source in region.sources}) != 1:
        raise DeclinedError("its input projections are missing or differ in type")
    if region.dtype not in FLOAT_TYPES:
        raise DeclinedError(f"the kernels do not compute in {region.dtype}")
    for source in region.sources:
        if source.value.shape is not None and len(source.value.shape) != region.token_axes + 1:
            raise DeclinedError(f"{source.value.name} is not [batch, tokens, channels]")


def _projected_source(value: ir.Value, result: ir.Value) -> LayerInput:
    width, node = products.output_width(result), result.producer()
    assert node is not None
    if width is None or (node.op_type == "Gemm" and value.shape is None):
        raise DeclinedError(f"the shape of projection {value.name} is unknown")
    return LayerInput(value, width, value.dtype or products.float_type(node))


def _role(value: ir.Value, bare: bool) -> str:
    """What a tensor from outside is to the layer. A `bare` layer has no projections."""
    slots = {_SLOTS.get((node.op_type, index)) for node, index in value.uses()} - {None}
    if declared_type(value) == ir.DataType.INT32:
        casts = {node.attributes.get_int("to") for node in value.consumers()}
        default = CAPTURE_SWITCH if casts == {ir.DataType.BOOL} else "lengths"
        return min(filter(None, slots), default=default)
    if value.dtype is None or _is_integer(value) or value.is_initializer():
        return "other"
    rank = len(value.shape or ())
    if rank == STATE_RANKS["past_recurrent"]:
        return "past_recurrent"
    if rank == STATE_RANKS["past_conv"] and (not bare or "past_conv" in slots):
        return "past_conv"
    return "source" if bare else "other"
