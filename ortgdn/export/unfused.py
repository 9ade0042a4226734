"""A linear-attention layer as other exporters write it, for the demo to fuse."""

from pathlib import Path

import onnx_ir as ir

from ortgdn import modelfile
from ortgdn.export.blocks.norm import norm_by_head
from ortgdn.export.decoder import build_decoder, count_operations
from ortgdn.export.graph import BATCH, Graph
from ortgdn.export.options import ExportOptions
from ortgdn.export.sidecars import write_sidecars
from ortgdn.export.source import CheckpointFolders
from ortgdn.fusions.layer import Layer, LayerOutputs
from ortgdn.graph.builder import typed
from ortgdn.graph.dtypes import FLOAT
from ortgdn.schemas import CONTRIB_DOMAIN


def export_unfused(checkpoint: Path, folder: Path, options: ExportOptions) -> int:
    """Write a model of stock ops into the new `folder`. Returns its node count."""
    source = CheckpointFolders(checkpoint)
    family, weights = source.open()
    model, _ = build_decoder(family, weights, options, _write_layer)
    folder.mkdir()
    write_sidecars(source, folder, family, options)
    modelfile.save(model, folder)
    return count_operations(model)


def _write_layer(graph: Graph, layer: Layer) -> LayerOutputs:
    """Stock `LinearAttention` among standard nodes. It knows nothing of padding or capture."""
    geometry, dtype = layer.geometry, graph.dtype
    heads, keys, values = geometry.value_heads, geometry.key_channels, geometry.value_channels
    qkv, z, b, a = graph.split(layer.projection, [geometry.conv_channels, values, heads, heads])

    def transposed(x: ir.Value) -> ir.Value:
        return graph.op("Transpose", x, perm=[0, 2, 1])

    def unit_length(x: ir.Value) -> ir.Value:
        x = graph.reshape(x, [0, 0, geometry.key_heads, geometry.key_size])
        squares = graph.op("ReduceSum", graph.op("Mul", x, x), graph.constant([-1]))
        norm = graph.op("Sqrt", graph.op("Add", squares, graph.constant(layer.qk_epsilon, dtype)))
        return graph.reshape(graph.op("Div", x, norm), [0, 0, keys])

    convolved, present_conv = graph.node(
        "CausalConvWithState",
        transposed(qkv),
        layer.conv_weight,
        None,
        layer.past_conv,
        outputs=2,
        domain=CONTRIB_DOMAIN,
        activation="silu",
    ).outputs
    q, k, v = graph.split(transposed(convolved), [keys, keys, values])
    step = graph.op("Softplus", graph.op("Add", graph.cast(a, dtype, FLOAT), layer.dt_bias))
    decay = graph.op("Mul", graph.op("Neg", graph.op("Exp", layer.a_log)), step)
    state_dims = [BATCH, *geometry.state_shape("kv")]
    assert layer.past_conv is not None
    assert layer.past_recurrent is not None
    mixed, present_recurrent = graph.node(
        "LinearAttention",
        graph.op("Mul", unit_length(q), graph.constant(geometry.key_size**-0.5, dtype)),
        unit_length(k),
        v,
        typed(layer.past_recurrent, dtype, state_dims),
        graph.cast(decay, FLOAT, dtype),
        graph.op("Sigmoid", b),
        outputs=2,
        domain=CONTRIB_DOMAIN,
        q_num_heads=geometry.key_heads,
        kv_num_heads=heads,
        update_rule="gated_delta",
        scale=1.0,
    ).outputs
    normalised = norm_by_head(
        graph, mixed, heads, geometry.value_size, layer.norm_weight, layer.norm_epsilon
    )
    output = graph.op("Mul", normalised, graph.op("Mul", z, graph.op("Sigmoid", z)))
    present_conv.type, present_conv.shape = layer.past_conv.type, layer.past_conv.shape
    return LayerOutputs(output, present_conv, typed(present_recurrent, dtype, state_dims))
