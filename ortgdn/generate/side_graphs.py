"""The two small graphs that run beside a decoder."""

from collections.abc import Sequence

import onnx_ir as ir

from ortgdn.fusions.builder import typed
from ortgdn.schemas import DOMAIN


def _serialized(node: ir.Node) -> bytes:
    inputs = [value for value in node.inputs if value is not None]
    opsets = {"": 21, DOMAIN: 1} if node.domain else {"": 21}
    graph = ir.Graph(inputs, node.outputs, nodes=[node], name=node.op_type, opset_imports=opsets)
    return bytes(ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString())


def argmax_model(dtype: ir.DataType) -> bytes:
    """From `logits` to the most likely `tokens`."""
    logits = typed(ir.Value(name="logits"), dtype, [None, None, None])
    tokens = typed(ir.Value(name="tokens"), ir.DataType.INT64, [None, None])
    return _serialized(ir.node("ArgMax", [logits], {"axis": 2, "keepdims": 0}, outputs=[tokens]))


def commit_model(inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]) -> bytes:
    """One `StateCommit` of `accepted` tokens: four `inputs` and two `outputs` for each layer."""
    accepted = typed(ir.Value(name="accepted"), ir.DataType.INT32, [None])
    node = ir.node("StateCommit", [accepted, None, *inputs], domain=DOMAIN, outputs=outputs)
    return _serialized(node)
