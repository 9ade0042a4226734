"""Reading a gate on several residual streams, and its write, from standard ops.

Such a graph keeps the streams side by side in the last axis, and reshapes them apart where needed.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.products.matrices import constant
from ortgdn.fusions.products.norms import in_type, over_its_rms, uncast
from ortgdn.fusions.products.shapes import Shapes
from ortgdn.fusions.stream_mix.reading import Gate, Write, with_products
from ortgdn.graph.builder import weight_named
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.matching import (
    either_order,
    element_type,
    input_at,
    is_op,
    made_by,
    only_axis,
    operand,
    scalar,
)


def ends_a_gate(node: ir.Node) -> bool:
    """Whether `node` is a mean of something reshaped, times a reshaped sigmoid."""
    return is_op(node, "ReduceMean") and any(_factors(node))


def read_gate(mean: ir.Node, shapes: Shapes) -> Gate:
    of_streams, of_shares = next(_factors(mean))
    normed, split = operand(of_streams), _split_by(of_streams, shapes)
    drops_the_axis = not mean.attributes.get_int("keepdims", 1)
    over_streams = drops_the_axis and only_axis(mean, operand(mean)) == -2
    if not (split and split == _split_by(of_shares, shapes) and over_streams):
        raise DeclinedError("it is not certain that its mean runs over the streams")
    dtype, count = element_type(normed) or FLOAT, split[0]
    for flat, gain in either_order(made_by(uncast(normed, dtype), "Mul")):
        if found := _normalised_apart(uncast(flat, dtype), split, shapes):
            streams, epsilon = in_type(found[0], dtype), found[1]
            if streams and epsilon >= 0:
                scales = {"epsilon": epsilon, "reduction_scale": 1 / count}
                gate = Gate(streams, _weight(gain, dtype), count, [], scales, mean.outputs[0])
                return with_products(gate, normed, operand(of_shares), of_streams)
    raise DeclinedError("it does not mix streams that are normalised with a gain")


def read_write(total: ir.Value, shapes: Shapes) -> Write | None:
    """If `total` is the streams plus the flattened outer product of shares and a block's output."""
    for streams, flat in either_order(made_by(total, "Add")):
        if not (joining := made_by(flat, "Reshape")):
            continue
        split = shapes.split_of(flat, operand(joining))
        for row, column in either_order(made_by(operand(joining), "Mul") if split else None):
            output, shares = _unsqueezed(row, -2), _unsqueezed(column, -1)
            if split and output and shares:
                alike = all(shapes.have_the_same_tokens(streams, x) for x in (output, shares))
                if alike and shapes[streams][-1] == split[0] * split[1]:
                    return Write(streams, output, shares, split[0])
    return None


def _factors(mean: ir.Node) -> Iterator[tuple[ir.Node, ir.Node]]:
    """The `Reshape` nodes of the streams, and of their shares."""
    for streams, shares in either_order(made_by(input_at(mean, 0), "Mul")):
        first, second = made_by(streams, "Reshape"), made_by(shares, "Reshape")
        if first and second and made_by(input_at(second, 0), "Sigmoid"):
            yield first, second


def _split_by(reshape: ir.Node, shapes: Shapes) -> tuple[int, int] | None:
    return shapes.split_of(operand(reshape), reshape.outputs[0])


def _normalised_apart(
    flat: ir.Value, split: tuple[int, int], shapes: Shapes
) -> tuple[ir.Value, float] | None:
    """The streams and the epsilon, if `flat` has each stream over its own root mean square."""
    joining = made_by(flat, "Reshape")
    if not joining or not (norm := over_its_rms(operand(joining))):
        return None
    parting = made_by(norm[0], "Reshape")
    if parting and _split_by(parting, shapes) == split == shapes.split_of(flat, norm[0]):
        return operand(parting), norm[1]
    return None


def _unsqueezed(value: ir.Value, axis: int) -> ir.Value | None:
    node = made_by(value, "Unsqueeze")
    return operand(node) if node and only_axis(node, value) == axis else None


def _weight(gain: ir.Value, dtype: ir.DataType) -> ir.Value:
    """A new initializer in the streams' type."""
    with np.errstate(over="ignore"):
        array = _values(gain).astype(dtype.numpy())
    if not np.isfinite(array).all():
        raise DeclinedError(f"its gain is not finite in {dtype.name}")
    return weight_named(f"{gain.name}/gain", ir.Tensor(array, dtype))


def _values(gain: ir.Value) -> Array:
    """Exporters fold the 1 of `1 + w` only into small weights."""
    for weight, other in either_order(made_by(gain, "Add")):
        if (offset := scalar(other)) is not None:
            return _values(weight) + offset
    stored = constant(gain)
    return stored.tensor.numpy().astype(stored.dtype.numpy())
