"""Writing the library's nodes out as stock ops, but for the mixers."""

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortgdn.fusions.attention.layer import ATTENTION, INDEXER
from ortgdn.fusions.attention.stock import GROUP_QUERY, take_rows_at_once
from ortgdn.fusions.base import Finding, FusionPass
from ortgdn.fusions.ngram.stock import EMBEDDING, MIXER
from ortgdn.fusions.products.fused import EXPERTS, PROJECTION
from ortgdn.fusions.stream_mix.reading import STREAM_MIX
from ortgdn.graph.editing import redirect
from ortgdn.graph.flow import nested
from ortgdn.graph.functions import MENTION
from ortgdn.graph.matching import is_op, op_name, operand

_REWRITES: dict[str | None, str] = {
    **dict.fromkeys((PROJECTION, EXPERTS, STREAM_MIX), "stock products"),
    **dict.fromkeys((ATTENTION, GROUP_QUERY), "stock attention"),
    INDEXER: "stock indexer",
    **dict.fromkeys((EMBEDDING, MIXER), "stock n-grams"),
}


class StockProductsPass(FusionPass):
    """Puts each node's fallback function in its place, and declines a node that has none."""

    def rewrite(self, model: ir.Model) -> list[Finding]:
        nodes = [node for node in nested(model.graph) if op_name(node) in _REWRITES]
        called, findings = {node.op_identifier() for node in nodes}, []
        for node in nodes:
            rewrite = _REWRITES[op_name(node)]
            findings.append(Finding(rewrite=rewrite, subject=node.outputs[0].name or ""))
            if node.op_identifier() not in model.functions:
                findings[-1].status, findings[-1].reason = "declined", "it has no fallback function"
            elif rewrite == _REWRITES[ATTENTION]:
                take_rows_at_once(model.functions[node.op_identifier()])
        if findings:
            old = set(nested(model.graph))
            InlinePass(criteria=lambda function: function.identifier() in called)(model)
            for node in [n for n in nested(model.graph) if n not in old and is_op(n, MENTION)]:
                assert node.graph is not None
                redirect(node.outputs[0], operand(node))
                node.graph.remove(node, safe=True)
        return findings
