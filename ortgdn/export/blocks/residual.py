"""The residual: what each mixer and each feed-forward block reads, and then writes to."""

import abc
from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx_ir as ir

from ortgdn.export.blocks.norm import Norm, add_and_norm, normalised
from ortgdn.export.graph import Graph
from ortgdn.export.matrix import LazyMatrix, filled


class Residual(abc.ABC):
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
        """Replace the residual, `[B, S, streams * hidden]`, with a function of it."""


class OneStream(Residual):
    """A sum, read through a norm. A write waits for the next read, so that both are one node."""

    def __init__(self, graph: Graph, x: ir.Value, norm: Callable[[str], Norm]) -> None:
        self._graph, self._sum, self._norm = graph, x, norm
        self._written: tuple[ir.Value, str | None] | None = None
        self.norms = []

    def read(self, name: str) -> ir.Value:
        self.norms.append(norm := self._norm(name))
        if not self._written:
            return normalised(self._graph, self._sum, norm)
        x, total = add_and_norm(self._graph, self._sum, self._written[0], norm)
        self._settle(total)
        return x

    def write(self, x: ir.Value, name: str | None = None) -> None:
        self._written = x, name

    def change(self, function: Callable[[ir.Value], ir.Value]) -> None:
        if self._written:
            self._settle(self._graph.op("Add", self._sum, self._written[0]))
        self._sum = function(self._sum)

    def _settle(self, total: ir.Value) -> None:
        assert self._written
        total.name = self._written[1] or total.name
        self._sum, self._written = total, None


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
        self._graph, self._streams, self._gate = graph, streams, gate
        self._count = graph.config.streams
        self._shares: ir.Value | None = None
        self.norms = []

    def read(self, name: str) -> ir.Value:
        graph, gate, count = self._graph, self._gate(name), self._count
        self.norms.append(gate.norm)
        gain = graph.small(gate.norm.name, gate.norm.gain)
        normed = graph.contrib(
            "BranchwiseRMSNorm", self._streams, gain, num_branches=count, epsilon=gate.norm.epsilon
        )
        low = graph.contrib("ScaledSiLU", self._down(name, normed, gate), alpha=1 / count)
        mix = graph.op("Sigmoid", graph.linear(low, f"{name}.up", "gate", gate.up))
        return graph.contrib(
            "HyperConnectionPreMix", normed, mix, num_branches=count, reduction_scale=1 / count
        )

    def _down(self, name: str, normed: ir.Value, gate: StreamGate) -> ir.Value:
        """One product gives the low-rank part, and each stream's share of the next write."""
        graph, rank, count = self._graph, gate.down.rows, self._count
        if not gate.inject:
            return graph.linear(normed, f"{name}.down", "gate", gate.down)
        # Releases leave so few rows as floats, and one product has one format.
        parts = [replace(gate.down, integers=None), replace(gate.inject, integers=None)]
        alignment = filled(-(rank + count) % 8, gate.down.columns)
        both = graph.linear(normed, f"{name}.down", "gate", *parts, alignment)
        logits = graph.slice(both, rank, rank + count)
        shares = graph.op("Sigmoid", graph.op("Div", logits, graph.constant(count, graph.dtype)))
        self._shares = graph.op("Mul", shares, graph.constant(2, graph.dtype))
        return graph.slice(both, 0, rank)

    def write(self, x: ir.Value, name: str | None = None) -> None:
        self._streams = self._graph.contrib(
            "HyperConnectionPostMix", self._streams, x, self._shares, num_branches=self._count
        )
        self._streams.name = name or self._streams.name

    def change(self, function: Callable[[ir.Value], ir.Value]) -> None:
        self._streams = function(self._streams)
