"""The SwiGLU feed-forward block, dense or as a mixture of experts."""

from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortgdn.export.graph import Graph, Quantised
from ortgdn.export.matrix import LazyMatrix
from ortgdn.export.quantize.recipe import Shapes
from ortgdn.export.quantize.rounding import Scheme
from ortgdn.fusions.products.moe_nodes import chosen_share, moe, quantised_moe
from ortgdn.graph.dtypes import FLOAT


@dataclass(frozen=True, kw_only=True)
class Experts:
    router: LazyMatrix
    """One row for each expert."""
    gate_up: LazyMatrix
    """The first expert's gate rows and up rows, then the second's, and so on."""
    down: LazyMatrix
    active: int
    normalise: bool


def swiglu(
    graph: Graph, name: str, x: ir.Value, gate: LazyMatrix, up: LazyMatrix, down: LazyMatrix
) -> ir.Value:
    if graph.options.device == "cuda":
        x = graph.contrib("SwiGLU", graph.linear(x, f"{name}.gate_up_proj", "input", gate, up))
    elif graph.recipe.on_cuda:  # CUDA's matrices, which are being calibrated on the CPU
        both = graph.linear(x, f"{name}.gate_up_proj", "input", gate, up)
        gates, ups = graph.split(both, [gate.rows, up.rows])
        x = graph.op("Mul", graph.contrib("QuickGelu", gates, alpha=1.0), ups)
    else:  # the CPU has no SwiGLU kernel; its fastest SiLU is QuickGelu
        gates = graph.linear(x, f"{name}.gate_proj", "input", gate)
        silu = graph.contrib("QuickGelu", gates, alpha=1.0)
        x = graph.op("Mul", silu, graph.linear(x, f"{name}.up_proj", "input", up))
    return graph.linear(x, f"{name}.down_proj", "down", down)


def mixture(graph: Graph, name: str, x: ir.Value, experts: Experts) -> ir.Value:
    count = experts.router.rows
    logits = graph.linear(x, f"{name}.gate", "exact", experts.router)
    scores = graph.reshape(logits, [-1, count])
    rows = np.arange(experts.gate_up.rows, dtype=np.int32).reshape(count, 2, -1)
    matrices = {
        f"{name}.experts.gate_up_proj": experts.gate_up.take(rows.swapaxes(1, 2)),
        f"{name}.experts.down_proj": experts.down,
    }
    quantised = _released_integers(graph, matrices, count)
    in_fp8 = [] if quantised else graph.in_fp8("experts", matrices, count)
    if in_fp8 or not (quantised := quantised or _rounded(graph, name, matrices, count)):
        first, second = in_fp8 or (
            graph.widened(graph.dense(part, matrix, (count, matrix.rows // count, matrix.columns)))
            for part, matrix in matrices.items()
        )
        return moe(graph, x, scores, (first, second), experts.active, experts.normalise)
    # The CPU's QMoE, the only one for float, always normalises: the chosen share is applied after.
    shares_apart = not experts.normalise and (graph.options.device == "cpu" or graph.dtype == FLOAT)
    mixed = quantised_moe(
        graph,
        x,
        scores,
        [(matrix.codes, matrix.scales, matrix.zero_points) for matrix in quantised],
        experts.active,
        experts.normalise or shares_apart,
        bits=quantised[0].scheme.bits,
        block_size=quantised[0].scheme.block,
        accuracy_level=graph.accuracy_level,
    )
    if not shares_apart:
        return mixed
    return graph.op("Mul", mixed, chosen_share(graph, logits, experts.active, graph.dtype))


def _released_integers(
    graph: Graph, matrices: dict[str, LazyMatrix], count: int
) -> list[Quantised]:
    """The two matrices in one scheme, or none if the release has none that fits."""
    shapes = [(matrix.rows, matrix.columns) for matrix in matrices.values()]
    released = {part: matrix.integers for part, matrix in matrices.items() if matrix.integers}
    if len(released) == 2:
        up, down = released.values()
        if up.bits == down.bits and up.order is None and down.order is None:
            symmetric, block = up.symmetric and down.symmetric, min(up.block, down.block)
            kept = graph.recipe.for_experts(Scheme(up.bits, block, not symmetric), shapes)
            _note_blocks(graph, kept, shapes, block)
            return [
                graph.released(
                    part, replace(i.in_blocks_of(kept.block), symmetric=symmetric), count
                )
                for part, i in released.items()
            ]
    return []


def _rounded(
    graph: Graph, name: str, matrices: dict[str, LazyMatrix], count: int
) -> list[Quantised]:
    """The two matrices in one scheme, or none if they stay dense."""
    shapes = [(matrix.rows, matrix.columns) for matrix in matrices.values()]
    if not (scheme := graph.recipe.scheme(f"{name}.experts", "experts", *shapes)):
        return []
    _note_blocks(graph, scheme, shapes, graph.options.block_size)
    return [graph.rounded(part, matrix, scheme, count) for part, matrix in matrices.items()]


def _note_blocks(graph: Graph, scheme: Scheme, shapes: Shapes, expected: int | None) -> None:
    if graph.recipe.is_misread(scheme, shapes):
        graph.notes.add("these experts need the library: CUDA's QMoE cannot take their sizes")
    elif expected and scheme.block != expected:
        graph.notes.add(
            f"the experts have blocks of {scheme.block}: CUDA's QMoE needs an even number"
        )
