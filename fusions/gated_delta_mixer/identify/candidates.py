"""What a region's wiring and constants suggest about its layer. Nothing here is trusted."""

import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.identify.hypothesis import Channels, Hypothesis
from ortgdn.fusions.gated_delta_mixer.region import RAGGED_CONV, Region
from ortgdn.fusions.layer import STOCK_QK_EPSILON, Formula, Geometry, StateLayout
from ortgdn.graph.flow import Flow, Kind, nested
from ortgdn.graph.matching import literal

REARRANGEMENTS = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose"),
    *("Concat", "Split", "Slice", "Gather", "Expand", "Pad", "Where"),
    *("SplitToSequence", "SequenceAt", "SequenceConstruct", "ConcatFromSequence"),
)
"""With casts, these may lie between a source and the first arithmetic on it."""
_KEEPING_NUMBERS = {*REARRANGEMENTS, "Cast", "CastLike"}
_USES = {
    "Add": "added",
    "Exp": "exponent",
    "Mul": "factor",
    "Div": "divisor",
    "Max": "floor",
    "Clip": "floor",
}
_SLOT_USES = {
    ("Conv", 2): "added",
    ("CausalConvWithState", 2): "added",
    (RAGGED_CONV, 3): "added",
    ("LinearAttentionGate", 1): "added",
    ("LinearAttentionGate", 2): "factor",
    ("GatedDeltaNet", 7): "exponent",
    ("GatedDeltaNet", 8): "added",
    ("GatedRMSNorm", 1): "factor",
    ("RMSNormalization", 1): "factor",
    ("SimplifiedLayerNormalization", 1): "factor",
}
_ATTRIBUTE_USES = {"epsilon": "added", "scale": "factor"}
_NEGLIGIBLE_EPSILON = 1e-32
"""Keeps the zero vector zero, as `LpNormalization` does, and changes no norm above 1e-13."""


class Taps:
    """The values inside a region to look at: where the sources arrive, and the fixed operands."""

    def __init__(self, region: Region, flow: Flow) -> None:
        self.region = region
        self._members = set(region.nodes)
        self.arrivals: list[ir.Value] = []
        """Rearrangements of the sources that arithmetic is done on."""
        self.operands: list[tuple[str, ir.Node, ir.Value]] = []
        """Each constant operand of arithmetic on activations: its use, its node and itself."""
        moved = {source.value for source in region.sources}
        computed: set[ir.Value] = set()
        for node in region.nodes:
            read = flow.content_operands(node)
            if not any(value in moved or value in computed for value in read):
                continue
            if node.op_type in _KEEPING_NUMBERS and computed.isdisjoint(read):
                moved.update(node.outputs)
                continue
            computed.update(node.outputs)
            self.arrivals += [value for value in read if value in moved]
            for inner in nested([node]):
                for index, value in enumerate(inner.inputs):
                    use = _USES.get(inner.op_type) or _SLOT_USES.get((inner.op_type, index))
                    if use and value and flow.kind(value) != Kind.DATA and self._is_known(value):
                        self.operands.append((use, inner, value))
        self.conv_weight = flow.operands(region.conv)[1]
        if not self._is_known(self.conv_weight) or flow.kind(self.conv_weight) == Kind.DATA:
            raise DeclinedError("the conv weight is not a constant")

    def _is_known(self, value: ir.Value) -> bool:
        """Whether the value can be read, or tapped because it lies outside any inner subgraph."""
        return literal(value) is not None or value.producer() in self._members

    def values(self) -> list[ir.Value]:
        fixed = [self.conv_weight, *(value for _, _, value in self.operands)]
        return self.arrivals + [value for value in fixed if literal(value) is None]


@dataclass(frozen=True)
class _Constant:
    use: str
    array: Array
    gated: bool
    """Whether it acts after `z`, `b` or `a` has joined in."""


class Candidates:
    """Candidate hypotheses, from one run in which each source channel held its own number."""

    def __init__(self, taps: Taps, seen: Mapping[ir.Value, Array], flow: Flow) -> None:
        region = taps.region

        def contents(value: ir.Value) -> Array:
            tensor = literal(value)
            return np.asarray(seen[value] if tensor is None else tensor.numpy(), np.float64)

        weight = contents(taps.conv_weight)
        if weight.ndim != 3 or weight.shape[1] != 1:
            raise DeclinedError("the conv is not a depthwise conv over tokens")
        while weight.shape[2] > 2 and not weight[:, :, 0].any():  # taps that only widen the state
            weight = weight[:, :, 1:]
        self._conv_weight = weight

        arrived = {value: _channel_order(seen[value]) for value in taps.arrivals}
        self.channels = _assign(list(arrived.values()), region.conv, len(weight))
        into_conv = max(arrived.values(), key=len)
        gated = {value for value, order in arrived.items() if order != into_conv}
        gated_nodes: set[ir.Node] = set()
        for node in region.nodes:
            if not gated.isdisjoint(flow.content_operands(node)):
                gated.update(node.outputs)
                gated_nodes.update(nested([node]))
        self._constants = [
            _Constant(use, contents(value).ravel(), node in gated_nodes)
            for use, node, value in taps.operands
        ]
        self._nodes = region.all_nodes
        for node, (name, use) in itertools.product(self._nodes, _ATTRIBUTE_USES.items()):
            if name in node.attributes and node.attributes[name].type == ir.AttributeType.FLOAT:
                array = np.array([node.attributes.get_float(name)])
                self._constants.append(_Constant(use, array, node in gated_nodes))

    def _vectors(self, use: str, size: int, gated: bool | None = None) -> list[Array]:
        found = [c for c in self._constants if c.use == use and c.array.size == size]
        arrays = [c.array for c in found if gated in (None, c.gated)]
        return list({array.tobytes(): array for array in arrays}.values())

    def _scalars(self, use: str, gated: bool | None = None) -> list[float]:
        return [float(x[0]) for x in self._vectors(use, 1, gated) if 0 < x[0] < math.inf]

    def _geometries(self, state: tuple[int, ...] | None) -> Iterator[tuple[Geometry, StateLayout]]:
        heads = len(self.channels.b)
        value_size = len(self.channels.z) // heads
        key_channels, odd = divmod(len(self.channels.qkv) - heads * value_size, 2)
        counts = [n for n in range(1, heads + 1) if heads % n == 0 and key_channels % n == 0]
        if odd or key_channels <= 0:
            return
        for count in sorted(counts, key=lambda n: abs(key_channels // n - value_size)):
            sizes = (key_channels // count, value_size, self._conv_weight.shape[2])
            geometry = Geometry(count, heads, *sizes)
            layouts: list[StateLayout] = ["kv", "vk"]
            if state is None:
                yield geometry, "vk"
            else:
                yield from ((geometry, x) for x in layouts if geometry.state_shape(x) == state)

    def hypotheses(
        self, state: tuple[int, ...] | None, history: int | None
    ) -> Iterator[Hypothesis]:
        """Each way to arrange the heads and weights, given the shapes of the two states."""
        heads, channels = len(self.channels.b), len(self.channels.qkv)
        width = self._conv_weight.shape[2]
        if history is not None and history < width - 1:
            raise DeclinedError("the conv state is narrower than the conv")
        bias = sum(self._vectors("added", channels), np.zeros(channels))
        a_logs = self._vectors("exponent", heads)
        for factor in self._vectors("factor", heads):  # -exp(A_log), folded or not
            a_logs.append(np.log(np.maximum(np.abs(factor), np.finfo(np.float32).tiny)))
        capacities = [node.attributes.get_int("state_update_capacity", 0) for node in self._nodes]
        value_size = len(self.channels.z) // heads
        gains = self._vectors("factor", value_size, gated=True)
        gains += [x[:value_size] for x in self._vectors("factor", heads * value_size, gated=True)]
        for (geometry, layout), a_log, dt_bias, norm_weight, order in itertools.product(
            self._geometries(state),
            a_logs or [np.zeros(heads)],
            [*self._vectors("added", heads), np.zeros(heads)],
            gains or [np.ones(value_size)],
            (self.channels, replace(self.channels, b=self.channels.a, a=self.channels.b)),
        ):
            formula = Formula(
                geometry=geometry,
                state_layout=layout,
                conv_state_length=0 if history in (None, width - 1) else history or 0,
                state_update_capacity=max(capacities),
            )
            weights = {
                "conv_weight": self._conv_weight,
                "a_log": a_log,
                "dt_bias": dt_bias,
                "norm_weight": norm_weight,
            }
            if bias.any():
                weights["conv_bias"] = bias
            yield Hypothesis(formula, order, weights)
            yield Hypothesis(replace(formula, norm_activation="sigmoid"), order, weights)

    def formulas(self, base: Formula) -> Iterator[Formula]:
        """`base` with each choice of the constants that show on small values, likeliest first."""
        default = base.geometry.key_size**-0.5
        scales = [*self._scalars("factor"), *(1 / x for x in self._scalars("divisor")), 1.0]
        scales = [
            0.0,
            *dict.fromkeys(x for x in scales if not math.isclose(x, default, rel_tol=1e-6)),
        ]
        for scale, norm_epsilon, (qk_epsilon, qk_min_norm) in itertools.product(
            scales,
            [*self._scalars("added", gated=True), 0.0],
            dict.fromkeys(self._qk_norms(base.geometry)),
        ):
            yield replace(
                base,
                qk_epsilon=qk_epsilon,
                qk_min_norm=qk_min_norm,
                scale=scale,
                norm_epsilon=norm_epsilon,
            )

    def _qk_norms(self, geometry: Geometry) -> Iterator[tuple[float, float]]:
        if any(node.attributes.get_int("qk_l2_norm", 0) for node in self._nodes):
            for factors in self._vectors("factor", geometry.conv_channels, gated=False):
                if factors[0]:
                    yield float(np.float32(STOCK_QK_EPSILON / factors[0] ** 2)), 0.0
            yield STOCK_QK_EPSILON, 0.0
        if any(node.op_type == "LpNormalization" for node in self._nodes):
            yield _NEGLIGIBLE_EPSILON, 0.0
        for gated in (False, True):  # a loop may hold the norm together with the gates
            for epsilon in self._scalars("added", gated):
                yield from ((epsilon, 0.0), (epsilon * geometry.key_size, 0.0))
            for floor in self._scalars("floor", gated):
                yield from ((0.0, floor), (0.0, math.sqrt(floor)))
            yield 0.0, 0.0


def _channel_order(array: Array) -> tuple[int, ...]:
    """The source channels in `array`, which were numbered from 1, by first appearance."""
    numbers = np.asarray(array).ravel()
    distinct, first = np.unique(numbers[numbers > 0], return_index=True)
    return tuple((distinct[np.argsort(first)].astype(np.int64) - 1).tolist())


def _assign(arrivals: list[tuple[int, ...]], conv: ir.Node, conv_channels: int) -> Channels:
    groups = sorted(dict.fromkeys(filter(None, arrivals)), key=len, reverse=True)
    if len(groups) == 4:
        qkv, z, b, a = groups
        offset = conv.attributes.get_int("input_channel_offset", 0)
        if conv.attributes.get_int("input_channels", 0):
            qkv = qkv[offset : offset + conv_channels]
        if len(qkv) == conv_channels and len(b) == len(a) and len(z) % len(b) == 0:
            return Channels(*map(np.array, (qkv, z, b, a)))
    raise DeclinedError("its inputs do not divide into qkv, z and two gates for each head")
