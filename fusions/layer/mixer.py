"""A layer as one `GatedDeltaMixer` node, with the function that stands in for the library."""

import dataclasses
from typing import Any

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.layer import (
    MIXER,
    SIZE_ATTRIBUTES,
    Geometry,
    Layer,
    LayerOutputs,
    output_types,
)
from ortgdn.fusions.layer.contrib import write_contrib
from ortgdn.graph.builder import Builder
from ortgdn.graph.flow import nested
from ortgdn.graph.functions import Fallback, attach_fallback
from ortgdn.graph.matching import attribute_values
from ortgdn.runtime import Device
from ortgdn.schemas import DOMAIN

INPUTS = [port.name for port in schemas.ops()[MIXER].inputs if port.name in Layer.__annotations__]
"""The op's first inputs. Only the engine gives the others."""
LAYER_NUMBER = "ortgdn.layer"
"""In a mixer node's `meta`: its place among all layers that were found, fused or not."""


def write_mixer(build: Builder, layer: Layer, model: ir.Model, device: Device) -> LayerOutputs:
    """Add the node to `build` and its fallback function to `model`."""
    node = build.library_node(MIXER, vars(layer), len(output_types(layer)), **layer.attributes())
    attach_fallback(model, [node], _fallback(layer, model.opset_imports[""], device))
    return LayerOutputs(*node.outputs)


def is_mixer(node: ir.Node) -> bool:
    return (node.domain, node.op_type) == (DOMAIN, MIXER)


def has_mixer(model: ir.Model) -> bool:
    return any(map(is_mixer, nested(model.graph)))


def read_mixer(node: ir.Node) -> Layer:
    """The layer that a mixer node computes."""
    inputs: dict[str, Any] = dict(zip(INPUTS, node.inputs, strict=False))
    settings = attribute_values(node)
    try:
        sizes = {field: settings.pop(name) for name, field in SIZE_ATTRIBUTES.items()}
        geometry = Geometry(**sizes, conv_width=int(inputs["conv_weight"].shape[-1]))
        return Layer(geometry=geometry, **inputs, **settings)
    except (KeyError, TypeError, AttributeError) as error:
        raise DeclinedError(f"the {MIXER} node is malformed: {error}") from error


def _fallback(layer: Layer, opset: int, device: Device) -> ir.Function:
    values = {name: value for name in INPUTS if (value := getattr(layer, name)) is not None}
    build = Fallback("mixer", MIXER, values, "a_log")
    build.parameters = {name: build.parameters.get(name) or ir.Value(name=name) for name in INPUTS}
    for name, value in values.items():
        build.parameters[name].type, build.parameters[name].shape = value.type, value.shape
    given: dict[str, Any] = build.given
    outputs = write_contrib(build, dataclasses.replace(layer, **given), device).present()
    build.drop_types()
    return build.function(outputs, layer.attributes(), opset)
