"""Putting one layer into a graph. The exporter and the fuser both come through here."""

import onnx_ir as ir

from ortgdn.fusions.layer import Layer, LayerOutputs, output_types
from ortgdn.fusions.layer.contrib import write_contrib
from ortgdn.fusions.layer.mixer import write_mixer
from ortgdn.graph.builder import Builder, typed
from ortgdn.runtime import Device
from ortgdn.schemas import CONTRIB_DOMAIN, Ops


def emit_layer(
    layer: Layer, model: ir.Model, *, ops: Ops, device: Device, before: ir.Node | None = None
) -> LayerOutputs:
    """Append the layer's nodes to the main graph, or insert them before `before` in its graph.

    The outputs have types and shapes, which the runtime cannot infer for the library's ops. New
    names start with the name of `layer.projection`.
    """
    build = Builder(f"{layer.projection.name}/{ops}")
    if ops == "mixer":
        outputs = write_mixer(build, layer, model, device)
    else:
        outputs = write_contrib(build, layer, device)
    for value, (dtype, dims) in zip(outputs.present(), output_types(layer), strict=True):
        typed(value, dtype, dims)
    model.opset_imports.setdefault(CONTRIB_DOMAIN, 1)
    if before is None:
        model.graph.extend(build.nodes)
    else:
        before.prepend(build.nodes)
    return outputs
