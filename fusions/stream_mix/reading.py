"""Reading a gate on several residual streams from ONNX Runtime's hyper-connection ops."""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.products.matrices import (
    KernelMatrix,
    Product,
    constant,
    dense_matrix,
    is_product,
    read_product,
)
from ortgdn.fusions.products.swiglu import silu_input
from ortgdn.graph.matching import (
    either_order,
    input_at,
    is_private,
    made_by,
    only_reader,
    operand,
    scalar,
)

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


class Write(NamedTuple):
    """Adds a block's output to each of so many streams, times that stream's share."""

    streams: ir.Value
    block_output: ir.Value
    shares: ir.Value
    branches: int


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


def read_parts(mix: ir.Node) -> Gate:
    """From the nodes that end in a `HyperConnectionPreMix`."""
    normed, count = operand(mix), mix.attributes.get_int("num_branches", 0)
    norm = made_by(normed, NORM)
    if not norm or norm.attributes.get_int("num_branches", 0) != count or not input_at(norm, 1):
        raise DeclinedError("it does not mix streams that are normalised with a gain")
    scales = {
        "epsilon": norm.attributes.get_float("epsilon", _STOCK_EPSILON),
        "reduction_scale": mix.attributes.get_float("reduction_scale", 1.0),
    }
    gate = Gate(operand(norm), operand(norm, 1), count, [], scales, mix.outputs[0])
    return with_products(gate, normed, operand(mix, 1), mix)


def with_products(gate: Gate, normed: ir.Value, shares: ir.Value, mix: ir.Node) -> Gate:
    """Complete `gate` with the products that make `shares` of `normed`. `mix` reads that too."""
    up = read_product(_before(operand(_before(shares, "Sigmoid"))))
    logits, gate.scales["silu_alpha"] = _before_silu(up.input)
    first = logits.producer()
    if not (first and is_product(first)) or (down := read_product(first)).input is not normed:
        raise DeclinedError("its gate reads more than the streams")
    gate.matrices += [down.matrix, up.matrix]
    others = [node for node in normed.consumers() if node not in (mix, first)]
    if not is_private(normed, 2 + len(others[:1])) or not all(map(is_product, others)):
        raise DeclinedError("something else reads its normalised streams")
    if others:
        _read_post_gate(gate, read_product(others[0]))
    return _checked(gate)


def _before(value: ir.Value, op_type: str | None = None) -> ir.Node:
    node = made_by(value, op_type) if op_type else value.producer()
    if not (node and is_private(value) and (op_type or is_product(node))):
        raise DeclinedError(f"{value.name} is not a {op_type or 'product'} for it alone")
    return node


def _before_silu(value: ir.Value) -> tuple[ir.Value, float]:
    """`x` and alpha, where `value` is `silu(alpha * x)`."""
    if is_private(value) and (scaled := silu_input(value)):
        for x, _ in either_order(made_by(scaled, "Div", "Mul")):
            if scalar(x) is None and (found := _scaled(x))[0] is scaled:
                return x, found[1]
        return scaled, 1.0
    silu = _before(value, "ScaledSiLU")
    alpha = scalar(silu.inputs[1]) if input_at(silu, 1) else silu.attributes.get_float("alpha", 1.0)
    if alpha is None:
        raise DeclinedError("its gate reads more than the streams")
    return _before(operand(silu)).outputs[0], alpha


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
    if not 0 < gate.count <= (most := schemas.ops()[STREAM_MIX].most("num_branches")):
        raise DeclinedError(f"its streams are not 1 to {most}, side by side in the last axis")
    if any(each.form.tiling for each in gate.matrices):
        raise DeclinedError("its gates have FP8 weights")
    down = gate.matrices[0]
    rank, width, gain = down.form.rows, down.form.columns, constant(gate.gain)
    sizes = [(rank, width), (width, rank), (gate.count, width)]
    found = [(each.form.rows, each.form.columns) for each in gate.matrices]
    if found != sizes[: len(found)] or gain.tensor.shape != (width,) or gain.dtype != down.dtype:
        raise DeclinedError("its gain or its gates do not have a value for each channel")
    return gate


def read_write(total: ir.Value) -> Write | None:
    """From a `HyperConnectionPostMix`."""
    node = made_by(total, POST_MIX)
    if not node or input_at(node, 3):
        return None
    count = node.attributes.get_int("num_branches", 0)
    return Write(operand(node), operand(node, 1), operand(node, 2), count)


def absorb_write(gate: Gate, write: Write, post_gates: dict[ir.Value, int]) -> None:
    """Take in the write before the gate, if that has one of these gates for each stream."""
    if gate.written or gate.streams_out or gate.streams.graph is not gate.output.graph:
        return
    chosen = made_by(write.shares, "Gather")  # a head goes on with some of its tokens
    source = operand(chosen) if chosen and chosen.attributes.get_int("axis") == 1 else None
    if post_gates.get(source or write.shares) == write.branches == gate.count:
        gate.streams_out, gate.streams = gate.streams, write.streams
        gate.written = [write.block_output, write.shares]
