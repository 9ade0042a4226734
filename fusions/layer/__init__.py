"""What one linear-attention layer computes, whatever graph or checkpoint it came from."""

from dataclasses import dataclass, fields
from typing import Any, Literal

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.graph.builder import Dim, dims_of, dtype_of
from ortgdn.graph.dtypes import FLOAT

StateLayout = Literal["vk", "kv"]

MIXER = "GatedDeltaMixer"
STOCK_QK_EPSILON = 1e-12
"""The epsilon of `GatedDeltaNet`'s own q/k norm."""
OUTPUTS = tuple(port.name for port in schemas.ops()[MIXER].outputs)
SIZE_ATTRIBUTES = {
    "num_key_heads": "key_heads",
    "num_value_heads": "value_heads",
    "key_head_size": "key_size",
    "value_head_size": "value_size",
}
"""The mixer's name for each field of `Geometry`."""


@dataclass(frozen=True)
class Geometry:
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    conv_width: int = 4

    @property
    def key_channels(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_channels(self) -> int:
        return self.value_heads * self.value_size

    @property
    def conv_channels(self) -> int:
        return 2 * self.key_channels + self.value_channels

    def state_shape(self, layout: StateLayout) -> tuple[int, int, int]:
        """One request's recurrent state."""
        if layout == "vk":
            return self.value_heads, self.value_size, self.key_size
        return self.value_heads, self.key_size, self.value_size

    def capsule_size(self, capacity: int) -> int:
        return capacity * (self.value_heads + self.key_channels + self.value_channels)


@dataclass(frozen=True, kw_only=True)
class Formula:
    """A layer apart from its tensors: `GatedDeltaMixer`'s attributes."""

    geometry: Geometry
    qk_epsilon: float = 1e-6
    qk_min_norm: float = 0.0
    scale: float = 0.0
    norm_epsilon: float = 1e-6
    norm_activation: Literal["silu", "sigmoid"] = "silu"
    state_layout: StateLayout = "vk"
    conv_state_length: int = 0
    state_update_capacity: int = 0

    @property
    def history(self) -> int:
        """The width of the conv state."""
        return self.conv_state_length or self.geometry.conv_width - 1

    def formula(self) -> "Formula":
        """These fields alone, without a subclass's."""
        return Formula(**{field.name: getattr(self, field.name) for field in fields(Formula)})

    def attributes(self) -> dict[str, Any]:
        settings = dict(vars(self.formula()))
        del settings["geometry"]
        for name in ("qk_epsilon", "qk_min_norm", "scale", "norm_epsilon"):
            settings[name] = float(settings[name])
        sizes = {name: getattr(self.geometry, field) for name, field in SIZE_ATTRIBUTES.items()}
        return sizes | settings


@dataclass(frozen=True, kw_only=True)
class Layer(Formula):
    """A layer between its projections. The fields are `GatedDeltaMixer`'s inputs and attributes.

    `projection`, the weights and the past states have their type and shape set; the weights are
    constants.
    """

    projection: ir.Value
    conv_weight: ir.Value
    a_log: ir.Value
    dt_bias: ir.Value
    norm_weight: ir.Value
    conv_bias: ir.Value | None = None
    past_conv: ir.Value | None = None
    past_recurrent: ir.Value | None = None
    gates: ir.Value | None = None
    z: ir.Value | None = None
    lengths: ir.Value | None = None
    cu_seqlens: ir.Value | None = None
    state_slots: ir.Value | None = None
    capture_count: ir.Value | None = None


@dataclass(frozen=True)
class LayerOutputs:
    """The updates are None when the layer's capacity is 0."""

    output: ir.Value
    present_conv: ir.Value
    present_recurrent: ir.Value
    conv_update: ir.Value | None = None
    recurrent_update: ir.Value | None = None

    def present(self) -> list[ir.Value]:
        """The outputs that exist, in the mixer's order."""
        return [value for value in vars(self).values() if value is not None]


def output_types(layer: Layer) -> list[tuple[ir.DataType, list[Dim]]]:
    """The type and shape of each of a layer's outputs, in the mixer's order."""
    geometry, capacity = layer.geometry, layer.state_update_capacity
    dtype, tokens = dtype_of(layer.projection), dims_of(layer.projection)[:-1]
    rows = requests = tokens[0] if layer.cu_seqlens is None else None
    if past := layer.past_recurrent or layer.past_conv:
        rows = dims_of(past)[0]
        if layer.state_slots is None:
            requests = rows
    state_type = dtype_of(layer.past_recurrent) if layer.past_recurrent else FLOAT
    types: list[tuple[ir.DataType, list[Dim]]] = [
        (dtype, [*tokens, geometry.value_channels]),
        (dtype, [rows, geometry.conv_channels, layer.history]),
        (state_type, [rows, *geometry.state_shape(layer.state_layout)]),
        (dtype, [requests, capacity, geometry.conv_channels]),
        (FLOAT, [requests, geometry.capsule_size(capacity)]),
    ]
    return types if capacity else types[:3]
