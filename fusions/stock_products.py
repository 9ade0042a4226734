"""Writing `Projection`, `Experts` and `GroupQueryAttention` nodes out as stock ops."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortgdn.fusions.attention import ATTENTION, make_stock
from ortgdn.fusions.base import Finding, FusionPass
from ortgdn.fusions.products.fused import EXPERTS, PROJECTION, op_name
from ortgdn.fusions.products.matching import is_op, operand
from ortgdn.graph.editing import redirect
from ortgdn.graph.flow import nested
from ortgdn.graph.functions import MENTION


class StockProductsPass(FusionPass):
    """Puts each node's fallback function in its place, and declines a node that has none."""

    def rewrite(self, model: ir.Model) -> list[Finding]:
        nodes = [node for node in nested(model.graph) if op_name(node) in (PROJECTION, EXPERTS)]
        called, findings = {node.op_identifier() for node in nodes}, []
        for node in nodes:
            findings.append(Finding(rewrite="stock products", subject=node.outputs[0].name or ""))
            if node.op_identifier() not in model.functions:
                findings[-1].status, findings[-1].reason = "declined", "it has no fallback function"
        if findings:
            old = set(nested(model.graph))
            InlinePass(criteria=lambda function: function.identifier() in called)(model)
            for node in [n for n in nested(model.graph) if n not in old and is_op(n, MENTION)]:
                assert node.graph is not None
                redirect(node.outputs[0], operand(node))
                node.graph.remove(node, safe=True)
        for node in [node for node in nested(model.graph) if op_name(node) == ATTENTION]:
            findings.append(Finding(rewrite="stock attention", subject=node.outputs[0].name or ""))
            model.functions.pop(node.op_identifier(), None)
            make_stock(node)
        return findings
