"""The pass that makes `GatedAttention` nodes."""

from collections.abc import Iterator
from dataclasses import replace

import onnx_ir as ir

from ortgdn.fusions.attention.layer import ATTENTION, Attention, Heads
from ortgdn.fusions.attention.reading import PAGED, Site, is_stock_attention, read_attention
from ortgdn.fusions.attention.stock import fallback
from ortgdn.fusions.attention.tensors import PACKED, PADDED, Tensors
from ortgdn.fusions.base import REFUSALS, DeclinedError, Finding, FusionPass, Status
from ortgdn.graph.builder import Builder
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.editing import insert, sweep, take_over
from ortgdn.graph.flow import nested
from ortgdn.graph.functions import attach_fallback
from ortgdn.graph.matching import op_name
from ortgdn.schemas import CONTRIB_DOMAIN, DOMAIN

_TENSOR_CORE_HEADS = (128, 256)


class AttentionPass(FusionPass):
    """Replaces each `GroupQueryAttention` that is causal and plain, with what surrounds it.

    1. Queries and keys bring their RMS norms and their rotation, and the output its sigmoid gate.
       Splits, slices, reshapes and casts between those go too, where they provably change nothing.
    2. Any other node on those paths ends them, and stays. So does all that is done to the caches,
       the lengths and the positions, which the new node reads and writes as the old one did.
       A bias that stands for the choice of a `BlockIndexer` becomes the `selection`.
    3. A window, a soft cap, another bias or rotation, a sink or a quantised cache is declined.
    4. So is half precision with heads that CUDA's tensor cores do not take, and `PagedAttention`.

    `for_packing` lifts the last rule, for the engine, which has no other attention. The graph's
    paged caches then become `[blocks, Hkv, rows, D]`.
    """

    def __init__(self, *, for_packing: bool = False) -> None:
        self.for_packing = for_packing

    def rewrite(self, model: ir.Model) -> Iterator[Finding]:
        nodes, replaced = list(nested(model.graph)), []
        for node in nodes:
            if op_name(node) == ATTENTION:
                yield _finding(node.outputs[0], status="already fused")
        stock = list(filter(is_stock_attention, model.graph))
        axes = {node: PACKED if node.op_type == PAGED else PADDED for node in stock}
        tensors = {tokens: Tensors(model.graph, tokens) for tokens in set(axes.values())}
        for node in stock:
            try:
                site = self._read(node, tensors[axes[node]])
            except REFUSALS as error:
                yield _finding(node.outputs[0]).decline(error)
                continue
            old = [site.output, *node.outputs[1:3]]
            new = _write(site, node, model).outputs
            for value, output in zip(old, new, strict=False):
                take_over(value, output)
            replaced += old
            yield _finding(new[0])
        sweep(model, replaced, nodes)

    def _read(self, node: ir.Node, tensors: Tensors) -> Site:
        if node.op_type == PAGED and not self.for_packing:
            raise DeclinedError("the library pages its caches otherwise; the engine converts them")
        site = read_attention(node, tensors)
        slower = site.dialect.cache_type != FLOAT and site.layer.size not in _TENSOR_CORE_HEADS
        if slower and not (self.for_packing or site.layer.selection):
            raise DeclinedError(f"on CUDA, heads of {site.layer.size} are faster on the stock op")
        if node.op_type == PAGED:
            _require_own_pages(node)
        return site


def _finding(output: ir.Value, status: Status = "fused") -> Finding:
    return Finding(rewrite=ATTENTION, subject=output.name or "", status=status)


def _write(site: Site, old: ir.Node, model: ir.Model) -> ir.Node:
    build, layer, dialect = Builder(f"{old.name}/fused"), site.layer, site.dialect

    def with_float_gain(part: Heads) -> Heads:
        if part.gain is None or part.gain.dtype == FLOAT:
            return part
        return replace(part, gain=build.op("Cast", part.gain, to=int(FLOAT)))

    assert layer.query is not None
    layer = replace(layer, query=with_float_gain(layer.query), key=with_float_gain(layer.key))
    if old.op_type == PAGED:
        node = _repaged(layer, old, build).write(build)
    else:
        node = layer.write(build)
        attach_fallback(model, [node], fallback(layer, dialect, model.opset_imports[""]))
    for domain in (DOMAIN, CONTRIB_DOMAIN):
        model.opset_imports.setdefault(domain, 1)
    for output in node.outputs:
        output.dtype = dialect.cache_type if output.index() else dialect.dtype
    insert(build, old)
    return node


def _require_own_pages(node: ir.Node) -> None:
    """The layout of the caches may change only if no other node sees them."""
    for value in filter(None, node.inputs[3:8]):
        if not value.is_graph_input():
            raise DeclinedError(f"its {PAGED} node takes {value.name}, which the graph computes")
    for cache in filter(None, (*node.inputs[3:5], *node.outputs[1:3])):
        if others := [user for user in cache.consumers() if user is not node]:
            raise DeclinedError(f"a {others[0].op_type} node also reads its cache {cache.name}")


def _repaged(layer: Attention, old: ir.Node, build: Builder) -> Attention:
    for cache in filter(None, (*old.inputs[3:5], *old.outputs[1:3])):
        if cache.shape and len(cache.shape) == 4:
            cache.shape = ir.Shape([cache.shape[axis] for axis in (0, 2, 1, 3)])
    table = layer.state["block_table"]
    starts = build.op("Mul", build.positions(table, 0), build.dim(table, 1))
    flat = {
        "block_table": build.reshape(table, [-1]),
        "table_starts": build.op("Cast", starts, to=int(ir.DataType.INT32)),
    }
    return replace(layer, state={**layer.state, **flat})
