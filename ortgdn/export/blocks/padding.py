"""From `attention_mask` to the lengths that the layers work with.

Each row's real tokens are moved to its front, so the layers see right padding whichever side the
caller padded. Everything that depends on the mask's values stays on the model's device.
"""

from dataclasses import dataclass

import onnx_ir as ir

from ortgdn.export.graph import BATCH, Graph
from ortgdn.graph.builder import END, typed
from ortgdn.graph.dtypes import INT32


@dataclass(frozen=True)
class Tokens:
    ids: ir.Value
    """`[B, S]`: each row's real tokens, then padding."""
    places: ir.Value
    """`[B, S]`: where each of the caller's tokens is in `ids`; -1 for padding."""
    lengths: ir.Value
    """`[B]`: the real tokens in each row."""
    width: ir.Value
    """`[B]`: `S` for every row."""
    last_position: ir.Value
    """`[B]`: the position of each row's last column, padding included."""
    mask_width: ir.Value


def read_mask(graph: Graph, ids: ir.Value, mask: ir.Value, cache: ir.Value | None) -> Tokens:
    """`cache` is any past key, if the model has attention."""
    one, columns = graph.constant(1, INT32), graph.constant([1])

    def row_sums(x: ir.Value) -> ir.Value:
        return graph.op("ReduceSum", x, columns, keepdims=0)

    mask_width = graph.op("Gather", graph.op("Shape", mask), graph.constant(1))
    mask = graph.op("Cast", mask, to=int(INT32))
    new = _new_columns(graph, ids, mask, cache)
    lengths = typed(row_sums(new), INT32, [BATCH])
    width = row_sums(graph.op("Max", new, one))
    past = graph.op("Sub", row_sums(mask), lengths)
    counts = graph.op("CumSum", new, graph.constant(1))
    # All of a row's padding lands in its last column, which is padding if the row has any.
    places = graph.op("Sub", graph.op("Mul", counts, new), one)
    return Tokens(
        ids=graph.op("ScatterElements", ids, places, ids, axis=1),
        places=places,
        lengths=lengths,
        width=width,
        last_position=graph.op("Add", past, graph.op("Sub", width, one)),
        mask_width=graph.op("Cast", mask_width, to=int(INT32)),
    )


def _new_columns(graph: Graph, ids: ir.Value, mask: ir.Value, cache: ir.Value | None) -> ir.Value:
    """The `S` columns of the mask that tell which of `ids` are real: as a rule, the last.

    To replay CUDA graphs, onnxruntime-genai keeps the mask as wide as the cache and fills it from
    the left. Then the first columns tell: they are the prompt's own at first, and ones afterwards.
    """
    count, total = graph.dim(ids, 1), graph.dim(mask, 1)

    def columns_from(start: ir.Value) -> ir.Value:
        return graph.op("Slice", mask, start, graph.op("Add", start, count), graph.constant([1]))

    start = graph.op("Sub", total, count)
    last = columns_from(start)
    if cache is None:
        return last
    fixed_width = graph.op("Equal", total, graph.dim(cache, 2))
    first = columns_from(graph.op("Where", fixed_width, graph.constant([0]), start))
    filled = graph.op("ReduceSum", graph.slice(mask, -1, END))
    return graph.op("Where", graph.op("Cast", filled, to=int(ir.DataType.BOOL)), last, first)
