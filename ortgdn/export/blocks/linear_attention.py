"""The gated delta net layer, up to its output projection."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.export.blocks.norm import Norm
from ortgdn.export.graph import BATCH, SEQUENCE, Graph
from ortgdn.export.matrix import LazyMatrix, filled
from ortgdn.export.quantize.recipe import Role
from ortgdn.folder import PAST_NAMES, PRESENT_NAMES, UPDATE_NAMES
from ortgdn.fusions.layer import Layer, LayerOutputs
from ortgdn.fusions.layer.emit import emit_layer
from ortgdn.graph.builder import typed
from ortgdn.graph.dtypes import FLOAT

LayerWriter = Callable[[Graph, Layer], LayerOutputs]
"""Writes the nodes between a layer's projections."""


@dataclass(frozen=True, kw_only=True)
class DeltaWeights:
    qkvz: Sequence[LazyMatrix]
    """Together, the rows of all queries, then keys, values and output gates."""
    ba: Sequence[LazyMatrix]
    conv: Array
    """`[channels, 1, width]`"""
    a_log: Array
    dt_bias: Array
    norm: Norm
    norm_activation: Literal["silu", "sigmoid"] = "silu"


def write_mixer(graph: Graph, layer: Layer) -> LayerOutputs:
    return emit_layer(layer, graph.model, ops="mixer", device=graph.options.device)


def linear_attention(
    graph: Graph,
    index: int,
    name: str,
    x: ir.Value,
    weights: DeltaWeights,
    lengths: ir.Value,
    write: LayerWriter,
) -> ir.Value:
    geometry = graph.config.geometry
    projection, gates = _project(graph, name, x, weights)
    conv_dims = [BATCH, geometry.conv_channels, geometry.conv_width - 1]
    recurrent_dims = [BATCH, *geometry.state_shape("vk")]
    drafts = graph.options.draft_tokens
    layer = Layer(
        geometry=geometry,
        projection=projection,
        gates=gates,
        conv_weight=graph.small(f"{name}.conv1d.weight", weights.conv),
        a_log=graph.small(f"{name}.A_log", weights.a_log, FLOAT),
        dt_bias=graph.small(f"{name}.dt_bias", weights.dt_bias, FLOAT),
        norm_weight=graph.small(weights.norm.name, weights.norm.gain),
        past_conv=graph.input(PAST_NAMES["conv"] % index, graph.dtype, conv_dims),
        past_recurrent=graph.input(PAST_NAMES["recurrent"] % index, FLOAT, recurrent_dims),
        lengths=lengths,
        norm_epsilon=weights.norm.epsilon,
        norm_activation=weights.norm_activation,
        # A verify step runs the token before the drafts as well.
        state_update_capacity=drafts + 1 if drafts else 0,
    )
    outputs = write(graph, layer)
    for pattern, value in (
        (PRESENT_NAMES["conv"], outputs.present_conv),
        (PRESENT_NAMES["recurrent"], outputs.present_recurrent),
        (UPDATE_NAMES["conv"], outputs.conv_update),
        (UPDATE_NAMES["recurrent"], outputs.recurrent_update),
    ):
        if value is not None:
            graph.output(pattern % index, value)
    return outputs.output


def _project(
    graph: Graph, name: str, x: ir.Value, weights: DeltaWeights
) -> tuple[ir.Value, ir.Value | None]:
    """One product for q, k, v, z, b and a; if quantised, a second and exact one for b and a."""

    def project(part: str, role: Role, *matrices: LazyMatrix) -> ir.Value:
        product = graph.linear(x, f"{name}.{part}", role, *matrices)
        return typed(product, graph.dtype, [BATCH, SEQUENCE, sum(m.rows for m in matrices)])

    parts = [*weights.qkvz, *weights.ba]
    if graph.options.quantize or any(p.integers or (p.fp8 and graph.keeps_fp8) for p in parts):
        qkvz = project("in_proj_qkvz", "input", *weights.qkvz)
        return qkvz, project("in_proj_ba", "exact", *weights.ba)
    alignment = filled(-sum(part.rows for part in parts) % 8, graph.config.hidden_size)
    return project("in_proj", "input", *parts, alignment), None
