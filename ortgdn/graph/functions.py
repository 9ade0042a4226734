"""Model-local functions that stand in for the library's ops in a runtime without it."""

import hashlib
from collections.abc import Sequence

import onnx_ir as ir

from ortgdn.graph.builder import Builder

MENTION = "Dropout"
"""An op that does nothing while its two optional inputs are absent."""
_FIRST_IR_WITH_OVERLOADS = 10


def attach_fallback(model: ir.Model, node: ir.Node, function: ir.Function) -> None:
    """Make `function` the body of `node`. Nodes whose bodies differ get different overloads."""
    digest = hashlib.sha256(ir.to_proto(function).SerializeToString(deterministic=True))
    node.overload = function.overload = digest.hexdigest()[:12]
    model.functions.setdefault(function.identifier(), function)
    model.opset_imports.setdefault(node.domain, 1)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_OVERLOADS)


def mention(build: Builder, x: ir.Value, absent: Sequence[ir.Value]) -> ir.Value:
    """`x`, through nodes that take a function's `absent` inputs and that the runtime removes.

    onnxslim drops the inputs that a function does not use, which shifts the others.
    """
    for first in range(0, len(absent), 2):
        x = build.op(MENTION, x, *absent[first : first + 2])
    return x
