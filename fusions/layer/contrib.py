"""A layer as `com.microsoft` and standard nodes that stock ONNX Runtime runs."""

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from ortgdn.fusions.layer import STOCK_QK_EPSILON, Layer, LayerOutputs, output_types
from ortgdn.graph.builder import END, Builder, dims_of, dtype_of, typed
from ortgdn.graph.dtypes import FLOAT, INT32, INT64
from ortgdn.runtime import Device
from ortgdn.schemas import CONTRIB_DOMAIN

_CLOSED_GATE = -3e4
"""As `a` it stops the decay and as `b` the update, so the token leaves the state alone."""


def write_contrib(build: Builder, layer: Layer, device: Device) -> LayerOutputs:
    """Add the nodes of `layer` to `build`. Only `device="cuda"` uses extended conv attributes."""
    if layer.state_slots is None:
        return _Chain(build, layer, device).write()
    return _write_pooled(build, layer, layer.state_slots, device)


def _write_pooled(build: Builder, layer: Layer, slots: ir.Value, device: Device) -> LayerOutputs:
    """Run on the rows that `slots` names. Slots out of range use a spare row that is dropped."""
    assert layer.past_conv is not None
    assert layer.past_recurrent is not None
    slots = build.cast(slots, INT32, INT64)
    size = build.dim(layer.past_conv, 0)
    valid = build.op(
        "And", build.op("GreaterOrEqual", slots, build.constant(0)), build.op("Less", slots, size)
    )
    rows = build.op("Where", valid, slots, size)
    pools, states = [], []
    for past in (layer.past_conv, layer.past_recurrent):
        pools.append(build.op("Concat", past, build.slice(past, 0, 1, axis=0), axis=0))
        state = build.op("Gather", pools[-1], rows)
        states.append(typed(state, dtype_of(past), [None, *dims_of(past)[1:]]))
    outputs = _Chain(
        build,
        dataclasses.replace(layer, past_conv=states[0], past_recurrent=states[1], state_slots=None),
        device,
    ).write()

    def stored(pool: ir.Value, present: ir.Value) -> ir.Value:
        return build.slice(build.op("ScatterND", pool, build.unsqueeze(rows, 1), present), 0, -1, 0)

    if layer.cu_seqlens is None:
        keep = build.unsqueeze(valid, 1, 2)
    else:
        ends = build.op("Slice", layer.cu_seqlens, build.constant([1]), build.dim(rows, 0))
        tokens = build.unsqueeze(build.positions(layer.projection, 0), 1)
        passed = build.op("GreaterOrEqual", tokens, build.cast(ends, INT32, INT64))
        request = build.op(
            "ReduceSum", build.cast(passed, ir.DataType.BOOL, INT64), build.constant([1])
        )
        keep = build.op("Gather", valid, request)
    return dataclasses.replace(
        outputs,
        output=build.where(keep, outputs.output, dtype_of(layer.projection), 0),
        present_conv=stored(pools[0], outputs.present_conv),
        present_recurrent=stored(pools[1], outputs.present_recurrent),
    )


class _Chain:
    """Conv, recurrence and gated norm for a layer whose states have one row a request."""

    def __init__(self, build: Builder, layer: Layer, device: Device) -> None:
        self.build, self.layer, self.device = build, layer, device
        self.geometry = layer.geometry
        self.dtype = dtype_of(layer.projection)
        self.tokens = dims_of(layer.projection)[:-1]
        self.capacity = layer.state_update_capacity
        self.types = output_types(layer)

    def write(self) -> LayerOutputs:
        build, layer, geometry = self.build, self.layer, self.geometry
        z, offset = layer.z, geometry.conv_channels
        if z is None:
            z = self._channels(offset, geometry.value_channels)
            offset += geometry.value_channels
        gates = layer.gates or self._channels(offset, 2 * geometry.value_heads)
        counts = layer.capture_count
        if self.capacity and counts is None:
            counts = build.full(self._requests(), [], self.capacity, INT32)

        if layer.cu_seqlens is not None:
            conv = self._ragged_conv(counts)
        else:
            conv = self._conv_in_place() if self.device == "cuda" else self._transposed_conv()
        qkv, present_conv, *conv_update = conv

        real = None
        if layer.lengths is not None:
            lengths = build.unsqueeze(build.cast(layer.lengths, INT32, INT64), 1)
            real = build.unsqueeze(build.op("Less", build.positions(qkv, 1), lengths), 2)
            present_conv = self._history_at(lengths)
            qkv = build.where(real, qkv, self.dtype, 1)  # zeros could normalise to NaN
            gates = build.where(real, gates, self.dtype, _CLOSED_GATE)

        mixed, present_recurrent, *capsule = self._recurrence(qkv, gates, counts)
        output = build.op(
            "GatedRMSNorm",
            self._reshape(mixed, geometry.value_channels),
            layer.norm_weight,
            z,
            domain=CONTRIB_DOMAIN,
            epsilon=layer.norm_epsilon,
            activation=layer.norm_activation,
        )
        typed(output, *self.types[0])
        if real is not None:
            output = build.where(real, output, self.dtype, 0)
        return LayerOutputs(output, present_conv, present_recurrent, *conv_update, *capsule)

    def _channels(self, start: int, count: int) -> ir.Value:
        projection = self.layer.projection
        if dims_of(projection)[-1] == count:
            return projection
        return self.build.slice(projection, start, start + count)

    def _reshape(self, x: ir.Value, *channels: int) -> ir.Value:
        return self.build.reshape(x, [0] * len(self.tokens) + list(channels))

    def _requests(self) -> ir.Value:
        build, layer = self.build, self.layer
        if layer.cu_seqlens is None:
            return build.dim(layer.projection, 0)
        return build.op("Sub", build.dim(layer.cu_seqlens, 0), build.constant([1]))

    def _past_conv(self) -> ir.Value:
        shape = [self.geometry.conv_channels, self.layer.history]
        return self.layer.past_conv or self.build.full(self._requests(), shape, 0, self.dtype)

    def _weight_for_history(self) -> ir.Value:
        """The taps behind as many zero taps as make the op's own state as wide as the layer's."""
        extra = self.layer.history + 1 - self.geometry.conv_width
        if not extra:
            return self.layer.conv_weight
        channels = self.build.constant([self.geometry.conv_channels])
        zeros = self.build.full(channels, [1, extra], 0, self.dtype)
        return self.build.op("Concat", zeros, self.layer.conv_weight, axis=2)

    def _conv_node(
        self, op_type: str, *inputs: ir.Value | None, **attributes: int
    ) -> list[ir.Value]:
        count = 3 if attributes.get("state_update_capacity") else 2
        node = self.build.node(
            op_type, *inputs, outputs=count, domain=CONTRIB_DOMAIN, activation="silu", **attributes
        )
        typed(node.outputs[0], self.dtype, [*self.tokens, self.geometry.conv_channels])
        for value, index in zip(node.outputs[1:], (1, 3), strict=False):
            typed(value, *self.types[index])
        return list(node.outputs)

    def _ragged_conv(self, counts: ir.Value | None) -> list[ir.Value]:
        build, offsets, past = self.build, self.layer.cu_seqlens, self._past_conv()
        assert offsets is not None
        qkv, present, *update = self._conv_node(
            "VarlenCausalConvWithState",
            self._channels(0, self.geometry.conv_channels),
            self._weight_for_history(),
            offsets,
            self.layer.conv_bias,
            past,
            counts,
            state_update_capacity=self.capacity,
        )
        # The stock CUDA kernel leaves an empty request's state unwritten.
        ran = build.op("Less", build.slice(offsets, 0, -1), build.slice(offsets, 1, END))
        return [qkv, build.where(build.unsqueeze(ran, 1, 2), present, self.dtype, past), *update]

    def _conv_in_place(self) -> list[ir.Value]:
        layer = self.layer
        return self._conv_node(
            "CausalConvWithState",
            layer.projection,
            layer.conv_weight,
            layer.conv_bias,
            layer.past_conv,
            channels_last=1,
            input_channels=self.geometry.conv_channels,
            state_length=layer.history,
            state_channels_last=0,
            state_update_capacity=self.capacity,
        )

    def _transposed_conv(self) -> list[ir.Value]:
        build, layer, channels = self.build, self.layer, self.geometry.conv_channels
        raw = self._channels(0, channels)
        qkv, *states = self._conv_node(
            "CausalConvWithState",
            build.op("Transpose", raw, perm=[0, 2, 1]),
            self._weight_for_history(),
            layer.conv_bias,
            layer.past_conv,
        )
        typed(qkv, self.dtype, [self.tokens[0], channels, self.tokens[1]])
        if self.capacity:
            zeros = build.full(self._requests(), [self.capacity, channels], 0, self.dtype)
            rows = build.op("Concat", build.slice(raw, 0, self.capacity, 1), zeros, axis=1)
            states.append(build.slice(rows, 0, self.capacity, 1))
        return [build.op("Transpose", qkv, perm=[0, 2, 1]), *states]

    def _history_at(self, lengths: ir.Value) -> ir.Value:
        """The conv state after each row's first `lengths` (shape `[B, 1]`) tokens."""
        build = self.build
        past = build.op("Transpose", self._past_conv(), perm=[0, 2, 1])
        rows = build.op("Concat", past, self._channels(0, self.geometry.conv_channels), axis=1)
        starts = build.op("Mul", build.positions(rows, 0), build.dim(rows, 1))
        offsets = build.op("Add", lengths, build.constant(np.arange(self.layer.history)))
        wanted = build.op("Add", build.unsqueeze(starts, 1), offsets)
        history = build.op("Gather", build.op("Flatten", rows, axis=2), wanted)
        return build.op("Transpose", history, perm=[0, 2, 1])

    def _packed(self, qkv: ir.Value) -> ir.Value | None:
        """`qkv` such that the op's own q/k norm gives the layer's, if there is such a tensor."""
        layer, geometry = self.layer, self.geometry
        if layer.qk_min_norm or not layer.qk_epsilon:
            return None
        factor = math.sqrt(STOCK_QK_EPSILON / layer.qk_epsilon)
        if math.isclose(factor, 1, rel_tol=1e-6):
            return qkv
        if self.dtype != FLOAT:  # the product would underflow or round
            return None
        # x / sqrt(sum(x^2) + e) is unchanged when x is scaled by f and e by f^2.
        factors = np.ones(geometry.conv_channels)
        factors[: 2 * geometry.key_channels] = factor
        return self.build.op("Mul", qkv, self.build.constant(factors, FLOAT))

    def _normalised(self, qkv: ir.Value) -> list[ir.Value]:
        build, layer, geometry = self.build, self.layer, self.geometry
        qk, v = build.split(qkv, [2 * geometry.key_channels, geometry.value_channels])
        qk = self._reshape(qk, 2 * geometry.key_heads, geometry.key_size)
        qk = build.cast(qk, self.dtype, FLOAT)
        squares = build.op("ReduceSum", build.op("Mul", qk, qk), build.constant([-1]))
        if layer.qk_epsilon:
            squares = build.op("Add", squares, build.constant(layer.qk_epsilon, FLOAT))
        norm = build.op("Sqrt", squares)
        if layer.qk_min_norm:
            norm = build.op("Max", norm, build.constant(layer.qk_min_norm, FLOAT))
        qk = build.cast(build.op("Div", qk, norm), FLOAT, self.dtype)
        q, k = build.split(qk, [geometry.key_heads] * 2, axis=-2)
        return [q, k, self._reshape(v, geometry.value_heads, geometry.value_size)]

    def _recurrence(
        self, qkv: ir.Value, gates: ir.Value, counts: ir.Value | None
    ) -> list[ir.Value]:
        build, layer, geometry = self.build, self.layer, self.geometry
        state_type, (rows, *_) = self.types[2]
        native_shape = geometry.state_shape("vk")

        def in_other_layout(state: ir.Value) -> ir.Value:
            if layer.state_layout == "vk":
                return state
            return build.op("Transpose", state, perm=[0, 1, 3, 2])

        if layer.past_recurrent is None:
            past = build.full(self._requests(), native_shape, 0, FLOAT)
        else:
            past = build.cast(in_other_layout(layer.past_recurrent), state_type, FLOAT)
        packed = self._packed(qkv)
        b, a = build.split(gates, [geometry.value_heads] * 2)
        mixed, present, *capsule = build.node(
            "GatedDeltaNet",
            *([packed, None, None] if packed else self._normalised(qkv)),
            layer.cu_seqlens,
            a,
            b,
            past,
            layer.a_log,
            layer.dt_bias,
            counts,
            outputs=3 if self.capacity else 2,
            domain=CONTRIB_DOMAIN,
            gate_activation="softplus",
            beta_activation="sigmoid",
            qk_l2_norm=int(packed is not None),
            scale=layer.scale,
            state_update_capacity=self.capacity,
        ).outputs
        typed(mixed, self.dtype, [*self.tokens, geometry.value_heads, geometry.value_size])
        typed(present, FLOAT, [rows, *native_shape])
        for value in capsule:
            typed(value, *self.types[4])
        return [mixed, in_other_layout(build.cast(present, FLOAT, state_type)), *capsule]
