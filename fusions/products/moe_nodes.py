"""Routed experts in stock ops: what the exporter writes, and part of the fallback of `Experts`."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ortgdn.graph.builder import Builder
from ortgdn.graph.dtypes import FLOAT
from ortgdn.schemas import CONTRIB_DOMAIN

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1}
"""Gate and up rows alternate."""


def moe(
    build: Builder,
    x: ir.Value,
    logits: ir.Value,
    weights: Sequence[ir.Value],
    k: int,
    normalise: bool,
) -> ir.Value:
    """`weights` are the gate and up rows, and the down rows."""
    gate_up, down = weights
    return build.op("MoE", x, logits, gate_up, None, down, **_routing(k, normalise))


def quantised_moe(
    build: Builder,
    x: ir.Value,
    logits: ir.Value,
    weights: Sequence[tuple[ir.Value, ir.Value, ir.Value | None]],
    k: int,
    normalise: bool,
    *,
    bits: int,
    block_size: int,
    **attributes: Any,
) -> ir.Value:
    """As `moe`, with raw codes, scales and zero points for each matrix."""
    gate_up, down = weights
    return build.op(
        "QMoE",
        *(x, logits, *gate_up[:2], None, *down[:2]),
        *[None] * 4,  # a bias, and a third matrix
        *(gate_up[2], down[2]),
        **_routing(k, normalise),
        expert_weight_bits=bits,
        block_size=block_size,
        weights_prepacked=0,
        **attributes,
    )


def chosen_share(build: Builder, logits: ir.Value, k: int, dtype: ir.DataType) -> ir.Value:
    """The sum of the chosen experts' probabilities. The CPU's `QMoE` always divides by it."""
    shares = build.op("Softmax", build.cast(logits, dtype, FLOAT))
    chosen = build.node("TopK", shares, build.constant([k]), outputs=2).outputs[0]
    return build.cast(build.op("ReduceSum", chosen, build.constant([-1])), FLOAT, dtype)


def _routing(k: int, normalise: bool) -> dict[str, Any]:
    return {"domain": CONTRIB_DOMAIN, "k": k, **SWIGLU, "normalize_routing_weights": int(normalise)}
