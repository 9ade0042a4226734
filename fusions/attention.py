"""Writing `GroupQueryAttention`: the library's, with its fallback, or ONNX Runtime's.

The stock op takes a batch of several tokens that has a past only with its 17th input, each row's
number of tokens. Runtimes before 1.32 refuse a model with that input, even inside a function.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.graph.builder import Builder, typed
from ortgdn.graph.editing import redirect
from ortgdn.graph.functions import attach_fallback
from ortgdn.schemas import CONTRIB_DOMAIN, DOMAIN

ATTENTION = "GroupQueryAttention"
LARGEST_HEAD = 256
"""That the library's op takes."""
_BY_ROW, _FIRST_GAIN = 6, 14
"""How many inputs come first that have a batch axis; where the stock op takes the head norms."""

Inputs = Sequence[ir.Value | None]


def write_attention(build: Builder, model: ir.Model, inputs: Inputs, **attributes: Any) -> ir.Node:
    """Add the library's node to `build`, and its fallback function to `model`."""
    node = build.node(ATTENTION, *inputs, outputs=3, domain=DOMAIN, **attributes)
    attach_fallback(model, [node], _fallback(len(node.inputs), attributes, model.opset_imports[""]))
    return node


def write_stock_attention(
    build: Builder, inputs: Inputs, widths: ir.Value, gains: Inputs = (), **attributes: Any
) -> ir.Node:
    """`widths` `[B]` is `S` for every row."""
    inputs = [*inputs, *[None] * (_FIRST_GAIN - len(inputs)), *(gains or [None, None]), widths]
    return build.node(ATTENTION, *inputs, outputs=3, domain=CONTRIB_DOMAIN, **attributes)


def make_stock(node: ir.Node) -> None:
    """Put the stock op in the place of the library's."""
    build, query = Builder(f"{node.name}/stock"), node.inputs[0]
    assert query is not None and node.graph is not None  # noqa: PT018
    width = build.op("Cast", build.dim(query, 1), to=int(ir.DataType.INT32))
    widths = build.op("Expand", width, build.dim(query, 0))
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    stock = write_stock_attention(build, node.inputs, widths, **attributes)
    node.prepend(build.nodes)
    for old, new in zip(node.outputs, stock.outputs, strict=False):
        new.type, new.shape = old.type, old.shape
        redirect(old, new)
    node.graph.remove(node, safe=True)


def _fallback(count: int, attributes: dict[str, Any], opset: int) -> ir.Function:
    """The stock op on the whole batch or, where it would refuse that, on each row in turn."""
    inputs = [ir.Value(name=port.name) for port in schemas.ops()[ATTENTION].inputs[:count]]
    query, total = inputs[0], inputs[_BY_ROW]
    body, whole, apart, row = map(Builder, ("fallback", "whole", "apart", "row"))

    def attend(build: Builder, operands: Inputs) -> Sequence[ir.Value]:
        node = build.node(ATTENTION, *operands, outputs=3, domain=CONTRIB_DOMAIN, **attributes)
        return node.outputs

    def subgraph(build: Builder, outputs: Sequence[ir.Value], *own: ir.Value) -> ir.Graph:
        return ir.Graph(own, outputs, nodes=build.nodes, name=build.prefix)

    index = typed(ir.Value(name="row/index"), ir.DataType.INT64, [])
    going = typed(ir.Value(name="row/going"), ir.DataType.BOOL, [])
    parts = [row.op("Gather", x, row.unsqueeze(index, 0)) for x in inputs[:_BY_ROW]]
    results = [
        row.op("Squeeze", x, row.constant([0])) for x in attend(row, [*parts, *inputs[_BY_ROW:]])
    ]
    each = subgraph(row, [row.op("Identity", going), *results], index, going)
    rows, always = apart.op("Squeeze", apart.dim(query, 0)), apart.constant(True, ir.DataType.BOOL)
    loop = apart.node("Loop", rows, always, outputs=3, body=each)

    tokens = body.dim(query, 1)
    past = body.op("Sub", body.op("Cast", total, to=int(ir.DataType.INT64)), tokens)
    fewest = body.op("Min", body.dim(query, 0), tokens, body.op("Add", past, body.constant(1)))
    outputs = body.node(
        "If",
        body.op("Greater", fewest, body.constant(1)),
        outputs=3,
        then_branch=subgraph(apart, loop.outputs),
        else_branch=subgraph(whole, attend(whole, inputs)),
    ).outputs
    graph = ir.Graph(
        inputs, outputs, nodes=body.nodes, opset_imports={"": opset, CONTRIB_DOMAIN: 1}
    )
    declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in attributes]
    return ir.Function(DOMAIN, ATTENTION, graph=graph, attributes=declared)
