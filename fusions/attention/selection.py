"""A selection of keys as the `attention_bias` of the stock op."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from ortgdn.graph.builder import Builder
from ortgdn.graph.template import match

_HIDDEN = -60000.0
"""Within the range of float16."""


def selection_bias(
    build: Builder, selection: ir.Value, total: ir.Value, dtype: ir.DataType
) -> ir.Value:
    """`[B, 1, S, total]`. The selection's -1s land in a further column, which is cut off."""
    total = build.reshape(build.cast(total, ir.DataType.INT32, ir.DataType.INT64), [1])
    shape, width = build.op("Shape", selection), build.op("Add", total, build.constant(1))
    hidden = build.op(
        "ConstantOfShape",
        build.op("Concat", build.slice(shape, 0, 2), width, axis=0),
        value=ir.Tensor(np.full(1, _HIDDEN, np.float32)),
    )
    zeros = build.op("ConstantOfShape", shape)
    bias = build.slice(build.op("ScatterElements", hidden, selection, zeros, axis=2), 0, -1)
    return build.cast(build.unsqueeze(bias, 1), ir.DataType.FLOAT, dtype)


def selection_of(bias: ir.Value, total: ir.Value, dtype: ir.DataType) -> ir.Value | None:
    """What `selection_bias` made this from, if it did."""

    def write(build: Builder, given: Mapping[str, ir.Value]) -> list[ir.Value]:
        return [selection_bias(build, given["selection"], given["total"], dtype)]

    found = match(bias, write, ("selection", "total"))
    return found[0]["selection"] if found and found[0]["total"] is total else None
