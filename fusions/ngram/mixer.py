"""Reading the gate, the conv and the residual sum, from their `EngramGate` node."""

from collections import Counter

import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError, require_plain
from ortgdn.fusions.ngram.matching import downstream, histories, unviewed, weight_shape
from ortgdn.fusions.ngram.stock import CONV, Mixer
from ortgdn.graph.builder import Builder
from ortgdn.graph.dims import static_dims
from ortgdn.graph.matching import input_at, is_used, literal, made_by, operand, transposes
from ortgdn.schemas import CONTRIB_DOMAIN

_NEARBY = 5
"""Nodes from the gate to the conv, and from there to the sum."""
_TURNED = [0, 2, 1]
_PLAIN = {"ndim": (1,), "state_channels_last": (-1,)}
"""The conv's further attributes, where their defaults are not 0."""


class MixerSite:
    """Raises `DeclinedError` unless `NGramMixer` can stand in for what follows `gate`."""

    def __init__(self, gate: ir.Node, build: Builder) -> None:
        self._build = build
        if len(gate.outputs) < 2 or not input_at(gate, 5):
            raise DeclinedError("it does not normalise its gated value for a conv")
        conv = self._find_conv(gate.outputs[1])
        self._output, self._residual = self._find_sum(gate, conv)
        if not (past := input_at(conv, 3)):
            raise DeclinedError("its conv keeps no state between calls")
        streams, hidden = weight_shape(operand(gate, 3), 2, "key norm")
        taps = weight_shape(operand(conv, 1), 3, "conv")[2]
        if taps < 2:
            raise DeclinedError("its conv has one tap")
        self._present, lengths = self._find_present(conv, past)
        gain = literal(operand(gate, 3))
        assert gain is not None
        self.dtype, self._width = gain.dtype, streams * hidden
        self.half = Mixer(
            input=self._flat(self._residual),
            key=self._flat(operand(gate)),
            value=operand(gate, 2),
            key_gain=operand(gate, 3),
            query_gain=operand(gate, 4),
            conv_gain=operand(gate, 5),
            conv_weight=operand(conv, 1),
            past_conv=self._turned(past),
            lengths=lengths,
            epsilon=gate.attributes.get_float("epsilon", 1e-5),
            dilation=conv.attributes.get_int("dilation", 1),
            streams=streams,
            hidden=hidden,
            taps=taps,
        )

    def replacements(self, output: ir.Value, present: ir.Value) -> dict[ir.Value, ir.Value]:
        if not self._is_flat(self._output):
            output = self._build.op("Reshape", output, self._build.op("Shape", self._residual))
        return {self._output: output, self._present: self._turned(present)}

    def _find_conv(self, normed: ir.Value) -> ir.Node:
        for node in filter(None, (x.producer() for x in downstream(normed, _NEARBY))):
            if (node.domain, node.op_type) != (CONTRIB_DOMAIN, CONV):
                continue
            require_plain(node, ("activation", "channels_last", "dilation"), _PLAIN)
            self._channels_last = node.attributes.get_int("channels_last", 0)
            silu = node.attributes.get_string("activation") in ("silu", "swish")
            if not silu or input_at(node, 2):
                raise DeclinedError("its conv is not a plain one with SiLU and no bias")
            if self._before_turn(operand(node)) is normed:
                return node
        raise DeclinedError(f"no {CONV} node takes its normalised value")

    def _find_sum(self, gate: ir.Node, conv: ir.Node) -> tuple[ir.Value, ir.Value]:
        """The sum of the streams, the gated value and the conv, and the streams as it has them."""
        streams = unviewed(operand(gate, 1))
        for total in downstream(conv.outputs[0], _NEARBY):
            outer = made_by(total, "Add")
            for index in (0, 1) if outer else ():
                assert outer is not None
                if not (inner := made_by(unviewed(operand(outer, index)), "Add")):
                    continue
                terms = [operand(outer, 1 - index), operand(inner), operand(inner, 1)]
                rest = [x for x in terms if self._before_turn(x) is not conv.outputs[0]]
                if Counter(map(unviewed, rest)) == Counter([streams, gate.outputs[0]]):
                    is_outer = unviewed(terms[0]) is streams
                    if is_outer or operand(outer, index) is inner.outputs[0]:
                        return total, next(x for x in rest if unviewed(x) is streams)
        raise DeclinedError("its gated value and its conv are not added to the streams")

    def _find_present(self, conv: ir.Node, past: ir.Value) -> tuple[ir.Value, ir.Value | None]:
        if is_used(own := conv.outputs[1]):
            return own, None
        for new, present, lengths in histories(past) if self._channels_last else ():
            if new is operand(conv):
                return present, lengths
        raise DeclinedError("its present conv state is not its last rows")

    def _before_turn(self, value: ir.Value) -> ir.Value | None:
        """The source of `value`, behind the transpose that a channels-first conv needs."""
        if self._channels_last:
            return unviewed(value)
        turn = unviewed(value).producer()
        return unviewed(operand(turn)) if turn and transposes(turn, _TURNED) else None

    def _turned(self, state: ir.Value) -> ir.Value:
        return state if self._channels_last else self._build.op("Transpose", state, perm=_TURNED)

    def _is_flat(self, value: ir.Value) -> bool:
        return (static_dims(value) or [])[2:] == [self._width]

    def _flat(self, value: ir.Value) -> ir.Value:
        value = unviewed(value)
        return value if self._is_flat(value) else self._build.reshape(value, [0, 0, self._width])
