"""Model-local functions that stand in for the library's ops in a runtime without it."""

import hashlib

import onnx_ir as ir

_FIRST_IR_WITH_OVERLOADS = 10


def attach_fallback(model: ir.Model, node: ir.Node, function: ir.Function) -> None:
    """Make `function` the body of `node`. Nodes whose bodies differ get different overloads."""
    digest = hashlib.sha256(ir.to_proto(function).SerializeToString(deterministic=True))
    node.overload = function.overload = digest.hexdigest()[:12]
    model.functions.setdefault(function.identifier(), function)
    model.opset_imports.setdefault(node.domain, 1)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_OVERLOADS)
