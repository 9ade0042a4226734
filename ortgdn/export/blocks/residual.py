"""The residual: what each mixer and each feed-forward block reads, and then writes to."""

import abc
from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from ortgdn.export.blocks.norm import Norm, add_and_norm, normalised
from ortgdn.export.graph import Graph
from ortgdn.export.matrix import LazyMatrix


class Residual(abc.ABC):
    value: ir.Value
    """`[B, S, streams * hidden]`, as the last read saw it."""
    norms: list[Norm]
    """Those that have been read."""

    @abc.abstractmethod
    def read(self, name: str) -> ir.Value:
        """A block's input `[B, S, hidden]`, made with the weights of that name."""

    @abc.abstractmethod
    def write(self, x: ir.Value, name: str | None = None) -> None:
        """Add the output of the block that read last. The sum gets the `name`."""

    @abc.abstractmethod
    def change(self, function: Callable[[ir.Value], ir.Value]) -> None:
        """Replace the residual with a function of it."""

    def select(self, tokens: Callable[[ir.Value], ir.Value]) -> None:
        """Between a read and its write, go on with the tokens that this takes of any value."""
        self.change(tokens)


class OneStream(Residual):
    """A sum, read through a norm. A write waits for the next read, so that both are one node."""

    def __init__(self, graph: Graph, x: ir.Value, norm: Callable[[str], Norm]) -> None:
        self._graph, self.value, self._norm = graph, x, norm
        self._written: tuple[ir.Value, str | None] | None = None
        self.norms = []

    def read(self, name: str) -> ir.Value:
        self.norms.append(norm := self._norm(name))
        if not self._written:
            return normalised(self._graph, self.value, norm)
        x, total = add_and_norm(self._graph, self.value, self._written[0], norm)
        self._settle(total)
        return x

    def write(self, x: ir.Value, name: str | None = None) -> None:
        self._written = x, name

    def change(self, function: Callable[[ir.Value], ir.Value]) -> None:
        if self._written:
            self._settle(self._graph.op("Add", self.value, self._written[0]))
        self.value = function(self.value)

    def _settle(self, total: ir.Value) -> None:
        assert self._written
        total.name = self._written[1] or total.name
        self.value, self._written = total, None


@dataclass(frozen=True)
class StreamGate:
    norm: Norm
    down: LazyMatrix
    up: LazyMatrix
    inject: LazyMatrix | None
    """A row for each stream. The last read has none, since nothing is written after it."""


class Streams(Residual):
    """Several sums side by side. A low-rank gate mixes them for a block, and scales its output."""

    def __init__(self, graph: Graph, streams: ir.Value, gate: Callable[[str], StreamGate]) -> None:
        self._graph, self.value, self._gate = graph, streams, gate
        self._count = graph.config.streams
        self._shares: ir.Value | None = None
        self.norms = []

    def read(self, name: str) -> ir.Value:
        graph, gate, count = self._graph, self._gate(name), self._count
        self.norms.append(gate.norm)
        gain = graph.small(gate.norm.name, gate.norm.gain)
        normed = graph.contrib(
            "BranchwiseRMSNorm", self.value, gain, num_branches=count, epsilon=gate.norm.epsilon
        )
        low = graph.linear(normed, f"{name}.down", "gate", gate.down)
        low = graph.contrib("ScaledSiLU", low, alpha=1 / count)
        mix = graph.op("Sigmoid", graph.linear(low, f"{name}.up", "gate", gate.up))
        if gate.inject:
            logits = graph.linear(normed, f"{name}.inject", "exact", gate.inject)
            half = graph.op("Sigmoid", graph.op("Div", logits, graph.constant(count, graph.dtype)))
            self._shares = graph.op("Mul", half, graph.constant(2, graph.dtype))
        return graph.contrib(
            "HyperConnectionPreMix", normed, mix, num_branches=count, reduction_scale=1 / count
        )

    def write(self, x: ir.Value, name: str | None = None) -> None:
        self.value = self._graph.contrib(
            "HyperConnectionPostMix", self.value, x, self._shares, num_branches=self._count
        )
        self.value.name = name or self.value.name

    def change(self, function: Callable[[ir.Value], ir.Value]) -> None:
        self.value = function(self.value)

    def select(self, tokens: Callable[[ir.Value], ir.Value]) -> None:
        super().select(tokens)
        self._shares = self._shares and tokens(self._shares)
