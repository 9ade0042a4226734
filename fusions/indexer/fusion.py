"""The pass that makes `BlockIndexer` nodes."""

from collections.abc import Iterator

import onnx_ir as ir

from ortgdn.fusions.attention.layer import INDEXER
from ortgdn.fusions.base import DeclinedError, Finding, FusionPass
from ortgdn.fusions.indexer.plain import INPUTS, PlainIndexer
from ortgdn.graph.builder import Builder
from ortgdn.graph.editing import insert, redirect, sweep
from ortgdn.graph.flow import nested
from ortgdn.graph.functions import attach_fallback
from ortgdn.graph.matching import op_name
from ortgdn.graph.template import match

_STOCK = {
    "SparseAttentionIndexer": "its blocks follow a mask, and the library's follow the cache's rows",
    "PackedSparseAttentionIndexer": "the library pages an indexer's keys otherwise",
}


class IndexerPass(FusionPass):
    """Replaces the standard nodes that the exporter writes for an indexer, unless any differs.

    The stock indexers are declined, and run as they are.
    """

    def rewrite(self, model: ir.Model) -> Iterator[Finding]:
        nodes, replaced = list(nested(model.graph)), []
        for node in list(model.graph):
            subject = node.outputs[0].name or "" if node.outputs else ""
            if op_name(node) == INDEXER:
                yield Finding(rewrite=INDEXER, subject=subject, status="already fused")
                continue
            try:
                if node.op_type in _STOCK:
                    raise DeclinedError(_STOCK[node.op_type])
                if plain := PlainIndexer.noted_on(node):
                    replaced += _replace(model, node, plain)
                    yield Finding(rewrite=INDEXER, subject=subject)
            except DeclinedError as error:
                yield Finding(rewrite=INDEXER, subject=subject).decline(error)
        sweep(model, replaced, nodes)


def _replace(model: ir.Model, last: ir.Node, plain: PlainIndexer) -> list[ir.Value]:
    if not (found := match(last.outputs[0], plain.write, INPUTS)):
        raise DeclinedError("its nodes are not those that the exporter wrote")
    (inputs, old), build = found, Builder(f"{last.name}/fused")
    node = plain.layer.write(build, inputs)
    node.outputs[1].dtype = plain.dtype
    attach_fallback(model, [node], plain.function(model.opset_imports[""]))
    insert(build, last)
    for value, output in zip(old, node.outputs, strict=True):
        redirect(value, output)
    return old
