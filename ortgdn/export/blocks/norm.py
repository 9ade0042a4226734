"""RMS norms."""

from dataclasses import dataclass

import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.export.graph import Graph
from ortgdn.graph.builder import Builder
from ortgdn.schemas import CONTRIB_DOMAIN


@dataclass(frozen=True)
class Norm:
    name: str
    gain: Array
    """The factor itself, whatever the checkpoint stores."""
    epsilon: float


def rms_norm(graph: Builder, x: ir.Value, gain: ir.Value, epsilon: float) -> ir.Value:
    return graph.op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=epsilon)


def norm_by_head(
    graph: Builder, x: ir.Value, heads: int, size: int, gain: ir.Value, epsilon: float
) -> ir.Value:
    """Of `x [B, S, heads * size]`, each head alone."""
    by_head = rms_norm(graph, graph.reshape(x, [0, 0, heads, size]), gain, epsilon)
    return graph.reshape(by_head, [0, 0, heads * size])


def normalised(graph: Graph, x: ir.Value, norm: Norm) -> ir.Value:
    return rms_norm(graph, x, graph.small(norm.name, norm.gain), norm.epsilon)


def add_and_norm(
    graph: Graph, residual: ir.Value, x: ir.Value, norm: Norm
) -> tuple[ir.Value, ir.Value]:
    """The normalised sum, and the sum."""
    result, mean, deviation, total = graph.node(
        "SkipSimplifiedLayerNormalization",
        residual,
        x,
        graph.small(norm.name, norm.gain),
        outputs=4,
        domain=CONTRIB_DOMAIN,
        epsilon=norm.epsilon,
    ).outputs
    mean.name = deviation.name = ""
    return result, total
