"""What may be done to a layer's activations.

Moving them, sums, products and the layer's few smooth functions make a formula that is the same
everywhere, so that samples can tell it from another. A clamp or a comparison would not, and nor
would a stray constant, which can push a difference out of the samples' range.
"""

from collections.abc import Iterator
from typing import Literal

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.audit.trace import Trace, Watch, describe
from ortgdn.fusions.gated_delta_mixer.identify.candidates import REARRANGEMENTS
from ortgdn.fusions.gated_delta_mixer.identify.hypothesis import Hypothesis
from ortgdn.fusions.gated_delta_mixer.region import RAGGED_CONV
from ortgdn.fusions.layer import STOCK_QK_EPSILON
from ortgdn.graph.flow import subgraphs
from ortgdn.graph.matching import RMS_NORMS, input_at, literal

Use = Literal[
    "fill",
    "factor",
    "term",
    "epsilon",
    "power",
    "parameter",
    "floor",
    "cap",
    "zero cap",
    "switch",
    "type",
]

MOVEMENTS = frozenset(
    {
        *REARRANGEMENTS,
        *("Tile", "Trilu", "If", "Loop", "Scan", "SequenceInsert"),
        *("GatherElements", "GatherND", "ScatterElements", "ScatterND"),
    }
)
_SMOOTH = frozenset(
    {
        *("Neg", "Reciprocal", "Sqrt", "Exp", "Log", "Sigmoid", "Softplus", "Swish", "QuickGelu"),
        *("ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL2", "CumSum", "LpNormalization"),
        "Inverse",
    }
)
_ALL = range(2**16)
_OPERANDS: dict[str, tuple[Use, range | tuple[int, ...]]] = {
    **dict.fromkeys(("Add", "Sub", "Sum"), ("term", _ALL)),
    **dict.fromkeys(("Mul", "Div", "MatMul", "FusedMatMul", "Gemm", "Einsum"), ("factor", _ALL)),
    **dict.fromkeys(RMS_NORMS, ("factor", _ALL)),
    **dict.fromkeys(("Concat", "Scan"), ("fill", _ALL)),
    **dict.fromkeys(("Pad", "ScatterElements", "ScatterND"), ("fill", (0, 2))),
    "Where": ("fill", (1, 2)),
    "Pow": ("power", (1,)),
    "GatedRMSNorm": ("factor", _ALL),
    "Conv": ("parameter", (2,)),
    "CausalConvWithState": ("parameter", (2, 3)),
    RAGGED_CONV: ("parameter", (3, 4)),
    "LinearAttention": ("parameter", _ALL),
    "LinearAttentionGate": ("parameter", _ALL),
    "GatedDeltaNet": ("parameter", (0, 1, 2, 4, 5, 6, 7, 8)),
}
"""For each op, what a constant is to it, and at which inputs."""
_ATTRIBUTES: dict[str, Use] = {"alpha": "factor", "scale": "factor", "epsilon": "epsilon"}
_NORMS = ("Sqrt", "Pow", "ReduceL2", "ReduceSum", "ReduceSumSquare")
_FINEST = 1 + 2.0**-23
"""A number that only float and double keep."""
_LINEAR_SOFTPLUS = 15
"""From here on, softplus(x) rounds to x in float."""
_MASKED = -1e4
_INFINITE = float(np.finfo(np.float32).max)
_HALF_ROUNDING = 1e-2


class Operands:
    """The constants that meet activations. Making one declines any operation that is not smooth."""

    def __init__(self, trace: Trace) -> None:
        self._watched: list[tuple[ir.Node, Use, Watch]] = []
        for node in filter(trace.is_activation, trace.nodes):
            if node.op_type == "CastLike":
                self._watched.append((node, "type", trace.cast_like(node, _FINEST)))
                continue
            for use, value in _operands(node, trace):
                if value is not None and value not in trace.activations:
                    self._watched.append((node, use, trace.elements(value)))
            for name in _ATTRIBUTES.keys() & node.attributes.keys():
                number = Watch(np.array([node.attributes[name].value], np.float64))
                self._watched.append((node, _ATTRIBUTES[name], number))

    def check(self, hypothesis: Hypothesis) -> None:
        for node, use, watch in self._watched:
            for sample in watch.distinct.values():
                numbers = np.unique(sample)
                stray = numbers[~_is_explained(numbers, sample.size, use, hypothesis)]
                if stray.size:
                    raise DeclinedError(
                        f"{describe(node)} has the constant {stray[0]:.6g}, "
                        "which is no part of a gated delta net"
                    )


def _operands(node: ir.Node, trace: Trace) -> Iterator[tuple[Use, ir.Value | None]]:
    op, inputs = node.op_type, node.inputs
    users = {user.op_type for user in trace.users(node)}
    fixed = [value for value in inputs if value not in trace.activations]
    if op in ("Max", "Min", "Clip") and len(fixed) == len(inputs) - 1:
        floors = {"Max": fixed, "Min": [], "Clip": inputs[1:2]}[op]
        maker = next(trace.maker(x) for x in inputs if x in trace.activations)
        if not any(floors) or (maker is not None and maker.op_type in _NORMS):
            yield from (("floor", value) for value in floors)
            cap: Use = "zero cap" if users == {"Exp"} else "cap"  # a log decay is never positive
            caps = inputs[2:] if op == "Clip" else fixed if op == "Min" else []
            yield from ((cap, value) for value in caps)
            return
    elif op in ("Greater", "GreaterOrEqual") and _switches_softplus(node, trace) and fixed:
        yield "switch", inputs[1]
        return
    elif op == "Add" and users and users <= {"Sqrt", "Pow"}:
        yield from (("epsilon", value) for value in inputs)
        return
    elif _is_smooth(node, users, trace):
        use, slots = _OPERANDS.get(op, ("fill", ()))
        yield from ((use, value) for slot, value in enumerate(inputs) if slot in slots)
        results = [x for body in subgraphs(node) for x in body.outputs if x.dtype in trace.floats]
        yield from (("fill", value) for value in results)
        return
    raise DeclinedError(f"{describe(node)} is no part of a gated delta net")


def _is_smooth(node: ir.Node, users: set[str], trace: Trace) -> bool:
    op = node.op_type
    if op == "Cast":
        return node.attributes.get_int("to") in trace.floats
    if op == "Abs":
        return users == {"Pow"}
    if op == "Dropout":
        return input_at(node, 2) is None
    if op == "Pow":
        return input_at(node, 1) not in trace.activations
    if node.attributes.get_string("reduction", "none") not in ("none", "add"):
        return False
    return op in MOVEMENTS or op in _SMOOTH or op in _OPERANDS


def _switches_softplus(node: ir.Node, trace: Trace) -> bool:
    """Whether the node is the test in `Where(x > threshold, x, Softplus(x))`, and nothing more."""
    x = _origin(node.inputs[0], trace)

    def is_x(value: ir.Value | None) -> bool:
        return _origin(value, trace) is x

    def is_softplus(value: ir.Value | None) -> bool:
        maker = trace.maker(_origin(value, trace))
        return maker is not None and maker.op_type == "Softplus" and is_x(maker.inputs[0])

    return all(
        user.op_type == "Where" and is_x(user.inputs[1]) and is_softplus(user.inputs[2])
        for user in trace.users(node)
    )


def _origin(value: ir.Value | None, trace: Trace) -> ir.Value | None:
    """What `value` is a copy of. Unoptimised exports cast, multiply and divide by one."""
    while (node := trace.maker(value)) is not None:
        if node.op_type in ("Mul", "Div"):
            factor = literal(_origin(node.inputs[1], trace))
            if factor is None or (factor.numpy() != 1).any():
                break
        elif node.op_type not in ("Identity", "Cast", "CastLike"):
            break
        value = node.inputs[0]
    return value


def _is_explained(numbers: Array, size: int, use: Use, hypothesis: Hypothesis) -> Array:
    """Which of the distinct `numbers` in a constant of `size` elements have a place in the layer.

    Only magnitudes count here: the trials have shown that each is in its right place.
    """
    formula, weights = hypothesis.formula, hypothesis.weights
    keys, values = formula.geometry.key_size, formula.geometry.value_size
    if use == "power":
        return np.isin(numbers, (2, 1, 0.5, -0.5, -1))
    if use == "type":
        return np.isin(numbers, _FINEST)
    if use == "switch":
        return numbers >= _LINEAR_SOFTPLUS
    if use in ("cap", "zero cap"):
        return np.isin(numbers, [0] * (use == "zero cap")) | (numbers >= _INFINITE)
    if use == "floor":
        return _near(numbers, [formula.qk_min_norm, formula.qk_min_norm**2])
    if use == "epsilon":
        return _near(numbers, [formula.qk_epsilon, formula.qk_epsilon / keys, formula.norm_epsilon])

    plain = np.isin(numbers, (0, 1, -1, -np.inf))
    if use == "fill":
        return plain | (numbers <= _MASKED)
    factors = [np.exp(weights["a_log"]), weights["norm_weight"]]
    terms = [weights["dt_bias"], weights.get("conv_bias", weights["dt_bias"])]
    vectors = {"factor": factors, "term": terms}.get(use, [*factors, *terms, weights["a_log"]])
    known = [number for vector in vectors if size % vector.size == 0 for number in vector]
    if use == "factor":
        scales = np.array([formula.scale or keys**-0.5, keys, values, keys**0.5, values**0.5])
        folded = (STOCK_QK_EPSILON / (formula.qk_epsilon or 1)) ** 0.5  # as the contrib form has it
        known += [*scales, *1 / scales, scales[0] / keys**0.5, *[folded] * (size > 1)]
    return plain | _near(numbers, known)


def _near(numbers: Array, known: list[float]) -> Array:
    """Which `numbers` are zero, or have about the magnitude of a known one."""
    ladder, sizes = np.sort(np.abs([0, *known, np.inf])), np.abs(numbers)
    above = np.searchsorted(ladder, sizes * (1 - _HALF_ROUNDING)).clip(max=len(ladder) - 1)
    near: Array = np.isfinite(numbers) & (ladder[above] <= sizes * (1 + _HALF_ROUNDING))
    return near
