"""Letting `ReferenceEvaluator` load a model whose nodes have fallback functions.

It prepares every function of a model, though `new_ops` replace them, and does so without `new_ops`.
So the `com.microsoft` nodes in a fallback would stop it, and it has no hook for that.
"""

import functools
from typing import Any

import onnx
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from ortgdn.schemas import CONTRIB_DOMAIN, DOMAIN


class _InFallback(OpRun):
    op_domain = CONTRIB_DOMAIN

    def _run(self, *inputs: Any, **attributes: Any) -> Any:
        raise NotImplementedError("pass new_ops=ortgdn.reference.onnx_ops() to the evaluator")


@functools.cache
def let_fallbacks_load() -> None:
    """Changes nothing but how the evaluator treats those nodes in this library's functions."""
    load = ReferenceEvaluator._load_impl

    def load_impl(self: ReferenceEvaluator, node: onnx.NodeProto, *types: Any) -> Any:
        in_fallback = isinstance(self.proto_, onnx.FunctionProto) and self.proto_.domain == DOMAIN
        if in_fallback and node.domain == CONTRIB_DOMAIN:
            return _InFallback
        return load(self, node, *types)

    ReferenceEvaluator._load_impl = load_impl  # type: ignore[method-assign, assignment]
