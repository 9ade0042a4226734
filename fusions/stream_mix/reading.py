"""Reading a gate on several residual streams from ONNX Runtime's hyper-connection ops."""

from collections.abc import Callable
from dataclasses import dataclass, field

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.products.matching import (
    either_order,
    is_private,
    made_by,
    only_reader,
    operand,
    scalar,
)
from ortgdn.fusions.products.matrices import (
    KernelMatrix,
    Product,
    constant,
    dense_matrix,
    is_product,
)
from ortgdn.graph.flow import input_at

STREAM_MIX = "StreamMix"
PRE_MIX, POST_MIX, WHOLE = (f"HyperConnection{end}" for end in ("PreMix", "PostMix", "LowRankMix"))
NORM = "BranchwiseRMSNorm"
_STOCK_EPSILON = 1e-5


@dataclass
class Gate:
    streams: ir.Value
    gain: ir.Value
    count: int
    matrices: list[KernelMatrix]
    """Down, up and perhaps inject."""
    scales: dict[str, float]
    """The node's float attributes."""
    output: ir.Value
    post_gate: ir.Value | None = None
    streams_out: ir.Value | None = None
    written: list[ir.Value] = field(default_factory=list)
    """The output of the block before, and its gate."""


def read_whole(node: ir.Node) -> Gate:
    """From a `HyperConnectionLowRankMix`."""
    attributes = schemas.ops()[STREAM_MIX].attributes
    output, post_gate, *rest = node.outputs
    return _checked(
        Gate(
            streams=operand(node),
            gain=operand(node, 1),
            count=node.attributes.get_int("num_branches", 0),
            matrices=[dense_matrix(operand(node, i), by_rows=False) for i in (2, 3, 4)],
            scales={
                each.name: node.attributes.get_float(each.name, each.default)
                for each in attributes
                if isinstance(each.default, float)
            },
            output=output,
            post_gate=post_gate,
            streams_out=next((value for value in rest if value.name), None),
            written=[operand(node, 5), operand(node, 6)] if input_at(node, 5) else [],
        )
    )


def read_parts(mix: ir.Node, read_product: Callable[[ir.Node], Product]) -> Gate:
    """From the nodes that end in a `HyperConnectionPreMix`."""

    def before(value: ir.Value, op_type: str | None = None) -> ir.Node:
        node = made_by(value, op_type) if op_type else value.producer()
        if not (node and is_private(value) and (op_type or is_product(node))):
            raise DeclinedError(f"{value.name} is not a {op_type or 'product'} for it alone")
        return node

    normed, count = operand(mix), mix.attributes.get_int("num_branches", 0)
    norm = made_by(normed, NORM)
    if not norm or norm.attributes.get_int("num_branches", 0) != count or not input_at(norm, 1):
        raise DeclinedError("it does not mix streams that are normalised with a gain")
    up = read_product(before(operand(before(operand(mix, 1), "Sigmoid"))))
    silu = before(up.input, "ScaledSiLU")
    down = read_product(first := before(operand(silu)))
    alpha = scalar(silu.inputs[1]) if input_at(silu, 1) else silu.attributes.get_float("alpha", 1.0)
    if down.input is not normed or alpha is None:
        raise DeclinedError("its gate reads more than the streams")
    scales = {
        "epsilon": norm.attributes.get_float("epsilon", _STOCK_EPSILON),
        "silu_alpha": alpha,
        "reduction_scale": mix.attributes.get_float("reduction_scale", 1.0),
    }
    matrices = [down.matrix, up.matrix]
    gate = Gate(operand(norm), operand(norm, 1), count, matrices, scales, mix.outputs[0])
    others = [node for node in normed.consumers() if node not in (mix, first)]
    if not is_private(normed, 2 + len(others[:1])) or not all(map(is_product, others)):
        raise DeclinedError("something else reads its normalised streams")
    if others:
        _read_post_gate(gate, read_product(others[0]))
    return _checked(gate)


def _read_post_gate(gate: Gate, inject: Product) -> None:
    logits, factor = _scaled(inject.output)
    if not (sigmoid := only_reader(logits, "Sigmoid")):
        raise DeclinedError("its third product does not end in a sigmoid")
    gate.post_gate, gate.scales["gate_mul"] = _scaled(sigmoid.outputs[0])
    gate.scales["gate_div"] = 1 / factor
    gate.matrices.append(inject.matrix)


def _scaled(value: ir.Value) -> tuple[ir.Value, float]:
    """What a constant factor makes of `value`, if nothing else reads it, and that factor."""
    if (node := only_reader(value, "Div")) and (divisor := scalar(node.inputs[1])):
        return node.outputs[0], 1 / divisor
    for _, other in either_order(node := only_reader(value, "Mul")):
        if node and (factor := scalar(other)):
            return node.outputs[0], factor
    return value, 1.0


def _checked(gate: Gate) -> Gate:
    count = next(a for a in schemas.ops()[STREAM_MIX].attributes if a.name == "num_branches")
    if not 0 < gate.count <= (count.max or 0):
        raise DeclinedError(f"its streams are not 1 to {count.max}, side by side in the last axis")
    down = gate.matrices[0]
    rank, width, gain = down.form.rows, down.form.columns, constant(gate.gain)
    sizes = [(rank, width), (width, rank), (gate.count, width)]
    found = [(each.form.rows, each.form.columns) for each in gate.matrices]
    if found != sizes[: len(found)] or gain.tensor.shape != (width,) or gain.dtype != down.dtype:
        raise DeclinedError("its gain or its gates do not have a value for each channel")
    return gate


def absorb_write(gate: Gate, post_gates: dict[ir.Value, int]) -> None:
    """Take in the write before the gate, if that has one of these gates for each stream."""
    write = made_by(gate.streams, POST_MIX)
    if gate.written or gate.streams_out or not write or input_at(write, 3):
        return
    chosen = made_by(operand(write, 2), "Gather")  # a head goes on with some of its tokens
    source = operand(chosen) if chosen and chosen.attributes.get_int("axis") == 1 else None
    counts = (
        post_gates.get(source or operand(write, 2)),
        write.attributes.get_int("num_branches", 0),
    )
    if counts == (gate.count, gate.count) and write.graph is gate.output.graph:
        gate.streams_out, gate.streams = gate.streams, operand(write)
        gate.written = [operand(write, 1), operand(write, 2)]
