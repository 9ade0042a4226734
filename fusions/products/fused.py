"""A `Projection` or `Experts` node in the making. Both start with input, gain and residual."""

from dataclasses import dataclass

import onnx_ir as ir

from ortgdn.fusions.products.matrices import Form

PROJECTION, EXPERTS = "Projection", "Experts"
INPUT, GAIN, RESIDUAL, FIRST_MATRIX = range(4)
SIGNATURE = "ortgdn.signature"
"""The key of a node's `Signature` in its `meta`. Nodes that were read from a file have none."""


@dataclass(frozen=True)
class Signature:
    """What the passes know of a node's inputs, and a graph need not declare."""

    dtype: ir.DataType
    """Of the activations."""
    forms: tuple[Form, ...]


def signature_of(node: ir.Node | None) -> Signature | None:
    signature: Signature | None = node.meta.get(SIGNATURE) if node else None
    return signature
