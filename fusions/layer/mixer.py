"""A layer as one `GatedDeltaMixer` node, with the function that stands in for the library."""

import dataclasses
from typing import Any

import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.layer import (
    MIXER,
    SIZE_ATTRIBUTES,
    Geometry,
    Layer,
    LayerOutputs,
)
from ortgdn.fusions.layer.contrib import output_types, write_contrib
from ortgdn.graph.builder import Builder
from ortgdn.graph.functions import attach_fallback, mention
from ortgdn.runtime import Device
from ortgdn.schemas import CONTRIB_DOMAIN, DOMAIN

INPUTS = (
    "projection",
    "conv_weight",
    "conv_bias",
    "a_log",
    "dt_bias",
    "norm_weight",
    "past_conv",
    "past_recurrent",
    "gates",
    "z",
    "lengths",
    "cu_seqlens",
    "state_slots",
    "capture_count",
)
LAYER_NUMBER = "ortgdn.layer"
"""In a mixer node's `meta`: its place among all layers that were found, fused or not."""


def write_mixer(build: Builder, layer: Layer, model: ir.Model, device: Device) -> LayerOutputs:
    """Add the node to `build` and its fallback function to `model`."""
    node = build.node(
        MIXER,
        *(getattr(layer, name) for name in INPUTS),
        outputs=len(output_types(layer)),
        domain=DOMAIN,
        **layer.attributes(),
    )
    attach_fallback(model, [node], _fallback(layer, model.opset_imports[""], device))
    return LayerOutputs(*node.outputs)


def is_mixer(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, MIXER)


def read_mixer(node: ir.Node) -> Layer:
    """The layer that a mixer node computes."""
    inputs: dict[str, Any] = dict(zip(INPUTS, node.inputs, strict=False))
    settings = {name: attribute.value for name, attribute in node.attributes.items()}
    try:
        sizes = {field: settings.pop(name) for name, field in SIZE_ATTRIBUTES.items()}
        geometry = Geometry(**sizes, conv_width=int(inputs["conv_weight"].shape[-1]))
        return Layer(geometry=geometry, **inputs, **settings)
    except (KeyError, TypeError, AttributeError) as error:
        raise DeclinedError(f"the {MIXER} node is malformed: {error}") from error


def _fallback(layer: Layer, opset: int, device: Device) -> ir.Function:
    parameters = {name: ir.Value(name=name) for name in INPUTS}
    given: dict[str, Any] = {}
    for name, parameter in parameters.items():
        if (value := getattr(layer, name)) is not None:
            parameter.type, parameter.shape = value.type, value.shape
            given[name] = parameter
    build = Builder("mixer")
    passed = INPUTS[: max(map(INPUTS.index, given))]
    absent = [parameters[name] for name in passed if name not in given]
    given["a_log"] = mention(build, given["a_log"], absent)
    outputs = write_contrib(build, dataclasses.replace(layer, **given), device).present()
    # Without declared types the function suits every layer that has the same nodes.
    for value in (*parameters.values(), *(out for node in build.nodes for out in node.outputs)):
        value.type = value.shape = None
    graph = ir.Graph(
        list(parameters.values()),
        outputs,
        nodes=build.nodes,
        opset_imports={"": opset, CONTRIB_DOMAIN: 1},
    )
    attributes = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in layer.attributes()]
    return ir.Function(DOMAIN, MIXER, graph=graph, attributes=attributes)
