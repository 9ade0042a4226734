"""The gated delta net layers."""

from collections.abc import Callable

import onnx_ir as ir

from ortgdn.export.graph import BATCH, FLOAT, SEQUENCE, Graph
from ortgdn.export.matrix import Matrix, stack, zeros
from ortgdn.folder import PAST_NAMES, PRESENT_NAMES, UPDATE_NAMES
from ortgdn.fusions.builder import typed
from ortgdn.fusions.emit import emit_layer
from ortgdn.fusions.layer import Layer, LayerOutputs

LayerWriter = Callable[[Graph, Layer], LayerOutputs]
"""Writes the nodes between a layer's projections."""


def write_fused(graph: Graph, layer: Layer) -> LayerOutputs:
    return emit_layer(layer, graph.model, ops=graph.options.ops, device=graph.options.device)


def linear_attention(
    graph: Graph, index: int, x: ir.Value, lengths: ir.Value, write: LayerWriter
) -> ir.Value:
    config, geometry, name = graph.config, graph.config.geometry, f"layers.{index}.linear_attn"

    def parameter(part: str, *shape: int, dtype: ir.DataType | None = None) -> ir.Value:
        full_name = f"{name}.{part}"
        return graph.small(full_name, graph.checkpoint.array(full_name, *shape), dtype)

    projection, gates = _project(graph, name, x)
    conv_dims = [BATCH, geometry.conv_channels, geometry.conv_width - 1]
    recurrent_dims = [BATCH, *geometry.state_shape("vk")]
    drafts = graph.options.draft_tokens
    layer = Layer(
        geometry=geometry,
        projection=projection,
        gates=gates,
        conv_weight=parameter("conv1d.weight", geometry.conv_channels, 1, geometry.conv_width),
        a_log=parameter("A_log", geometry.value_heads, dtype=FLOAT),
        dt_bias=parameter("dt_bias", geometry.value_heads, dtype=FLOAT),
        norm_weight=parameter("norm.weight", geometry.value_size),
        past_conv=graph.input(PAST_NAMES["conv"] % index, graph.dtype, conv_dims),
        past_recurrent=graph.input(PAST_NAMES["recurrent"] % index, FLOAT, recurrent_dims),
        lengths=lengths,
        norm_epsilon=config.norm_epsilon,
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
    shape = config.hidden_size, geometry.value_channels
    return graph.stored_linear(outputs.output, f"{name}.out_proj", *shape)


def _project(graph: Graph, name: str, x: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """One product for q, k, v, z, b and a; if quantised, a second and exact one for b and a."""
    hidden = graph.config.hidden_size

    def read(part: str, rows: int) -> Matrix:
        return graph.checkpoint.matrix(f"{name}.{part}.weight", rows, hidden)

    def project(part: str, matrix: Matrix, exact: bool = False) -> ir.Value:
        product = graph.linear(x, f"{name}.{part}", matrix, exact=exact)
        return typed(product, graph.dtype, [BATCH, SEQUENCE, matrix.rows])

    qkvz, ba = graph.config.family.projections(read, graph.config.geometry)
    if graph.bits:
        return project("in_proj_qkvz", qkvz), project("in_proj_ba", ba, exact=True)
    alignment = zeros(-(qkvz.rows + ba.rows) % 8, hidden)
    return project("in_proj", stack([qkvz, ba, alignment])), None
