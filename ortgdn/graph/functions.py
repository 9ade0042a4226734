"""Model-local functions that stand in for the library's ops in a runtime without it."""

import hashlib
from collections.abc import Sequence

import onnx_ir as ir

from ortgdn.graph.builder import Builder

MENTION = "Dropout"
"""An op that does nothing while its two optional inputs are absent."""
_FIRST_IR_WITH_OVERLOADS = 10


def body_of(function: ir.Function) -> bytes:
    """Equal for equal functions."""
    return bytes(ir.serde.serialize_function(function).SerializeToString(deterministic=True))


def attach_fallback(model: ir.Model, nodes: Sequence[ir.Node], function: ir.Function) -> None:
    """Make `nodes` call `function`. Functions whose bodies differ get different overloads."""
    function.overload = hashlib.sha256(body_of(function)).hexdigest()[:12]
    for node in nodes:
        node.op_type, node.overload = function.name, function.overload
    model.functions.setdefault(function.identifier(), function)
    model.opset_imports.setdefault(function.domain, 1)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_OVERLOADS)


def mention(build: Builder, x: ir.Value, absent: Sequence[ir.Value]) -> ir.Value:
    """`x`, through nodes that take a function's `absent` inputs and that the runtime removes.

    onnxslim drops the inputs that a function does not use, which shifts the others.
    """
    for first in range(0, len(absent), 2):
        x = build.op(MENTION, x, *absent[first : first + 2])
    return x
