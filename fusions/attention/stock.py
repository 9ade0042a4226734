"""A padded attention layer in stock ops: the fallback function of its `GatedAttention` node.

Stock `GroupQueryAttention` takes a batch of several tokens that has a past only with its 17th
input, each row's number of tokens. Runtimes before 1.32 refuse a model with that input, even inside
a function, so the fallback of a float model takes the rows in turn instead.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgdn.fusions.attention.layer import ATTENTION, MROPE_LAYOUTS, Attention, Heads, Rotation
from ortgdn.fusions.attention.selection import selection_bias
from ortgdn.graph.builder import Builder, dims_of, dtype_of, typed
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.editing import discard, redirect
from ortgdn.graph.flow import nested
from ortgdn.graph.functions import Fallback
from ortgdn.graph.matching import attribute_values, is_used
from ortgdn.schemas import CONTRIB_DOMAIN

GROUP_QUERY = "GroupQueryAttention"
BIAS, FIRST_GAIN, WIDTHS = 10, 14, 16
"""Among its inputs."""
_TOTAL = 6
"""Its inputs before this one have a batch axis, as has the bias."""
STATE = ("past_key", "past_value", "seqlens_k", "total_sequence_length")
"""Its inputs after q, k and v, by the names of `GatedAttention`."""

Inputs = Sequence[ir.Value | None]


@dataclass(frozen=True)
class Dialect:
    """How the source used the stock op, so that the fallback runs wherever the source did."""

    dtype: ir.DataType
    """Of the activations."""
    cache_type: ir.DataType
    norms_inside: bool = False
    """Whether it left the head norms to the op, which only the CUDA kernel allows."""
    continues_batches: bool = False
    """Whether it took a batch of several tokens that has a past."""


def group_query_attention(
    build: Builder, inputs: Inputs, gains: Inputs = (), widths: ir.Value | None = None, **given: Any
) -> ir.Node:
    """The stock node. `inputs` end before the gains, and `widths` `[B]` is `S` throughout."""
    inputs = [*inputs, *[None] * (FIRST_GAIN - len(inputs)), *(gains or [None, None]), widths]
    return build.node(GROUP_QUERY, *inputs, outputs=3, domain=CONTRIB_DOMAIN, **given)


def fallback(layer: Attention, dialect: Dialect, opset: int) -> ir.Function:
    build = Fallback("attention", ATTENTION, layer.inputs(), "key")
    outputs = _Writer(build, layer, dialect, build.given).write()
    return build.function(outputs, layer.attributes(), opset)


def take_rows_at_once(function: ir.Function) -> None:
    """Give the 17th input to a fallback that takes rows in turn."""
    for choice in [node for node in function if node.op_type == "If"]:
        for whole in choice.attributes["else_branch"].as_graph():
            if whole.op_type == GROUP_QUERY and (query := whole.inputs[0]):
                build = Builder("at_once")
                attributes = attribute_values(whole)
                inputs, gains = whole.inputs[:FIRST_GAIN], whole.inputs[FIRST_GAIN:]
                widths = _widths(build, query)
                stock = group_query_attention(build, inputs, gains, widths, **attributes)
                stock.metadata_props.update(whole.metadata_props)
                choice.prepend(build.nodes)
                for old, new in zip(choice.outputs, stock.outputs, strict=True):
                    redirect(old, new)
    for node in reversed(function):
        if not any(is_used(value) for value in node.outputs):
            discard([node])
            function.remove(node)


class _Writer:
    def __init__(
        self, build: Builder, layer: Attention, dialect: Dialect, given: dict[str, ir.Value]
    ) -> None:
        self.build, self.layer, self.dialect, self.given = build, layer, dialect, given

    def write(self) -> list[ir.Value]:
        build, layer, dialect, turn = self.build, self.layer, self.dialect, self.layer.rotation
        inputs = [*self._operands(), *(self.given[name] for name in STATE)]
        options: dict[str, Any] = {"num_heads": layer.heads, "kv_num_heads": layer.kv_heads}
        options |= {"scale": layer.scale} if layer.scale else {}
        if turn and not turn.position_ids:
            inputs += self._tables(turn, dialect.cache_type)
            options["do_rotary"] = 1
        if layer.selection:
            selection, total = self.given["selection"], self.given["total_sequence_length"]
            inputs += [None] * (BIAS - len(inputs))
            inputs.append(selection_bias(build, selection, total, dialect.cache_type))
        if dialect.norms_inside:
            options["gains"] = [self._gain(name) for name in ("query", "key")]
            options["qk_norm_epsilon"] = layer.epsilon

        if dialect.continues_batches and dialect.cache_type == FLOAT:
            node = _whole_or_by_row(build, inputs, options)
        else:
            widths = _widths(build, self.given["query"]) if dialect.continues_batches else None
            node = group_query_attention(build, inputs, widths=widths, **options)
        for each in nested([node]):
            if turn and not turn.position_ids and each.op_type == GROUP_QUERY:
                turn.sections.note_on(each)

        output = build.cast(node.outputs[0], dialect.cache_type, dialect.dtype)
        if layer.gate:
            gate = self._columns("gate", layer.gate, layer.heads)
            output = build.op("Mul", output, build.op("Sigmoid", gate))
        return [output, *node.outputs[1:]]

    def _operands(self) -> list[ir.Value | None]:
        """q, k and v in the cache's type, or all in one where they lie as the stock op wants."""
        layer, dialect = self.layer, self.dialect
        parts, counts = list(layer.parts().items())[:3], (layer.heads, *[layer.kv_heads] * 2)
        *columns, width = layer.size * np.cumsum([0, *counts])
        places = [(x.source, x.column, x.stride, x.width) for _, x in parts]
        turned = layer.rotation and layer.rotation.position_ids
        normalised = any(x.gain for _, x in parts) and not dialect.norms_inside
        if places == [(layer.key.source, at, 0, width) for at in columns] and not (
            turned or normalised
        ):
            packed = self.build.cast(self.given["key"], dialect.dtype, dialect.cache_type)
            return [packed, None, None]
        return [self._prepared(*part, count) for part, count in zip(parts, counts, strict=True)]

    def _prepared(self, name: str, part: Heads, count: int) -> ir.Value:
        build, layer, dialect = self.build, self.layer, self.dialect
        x = self._columns(name, part, count)
        if part.gain and not dialect.norms_inside:
            x = build.op(
                "SimplifiedLayerNormalization",
                build.reshape(x, [0, 0, count, layer.size]),
                build.cast(self.given[f"{name}_gain"], FLOAT, dialect.dtype),
                axis=-1,
                epsilon=layer.epsilon,
                stash_type=int(FLOAT),  # in a function, the runtime crashes without it
            )
            x = build.reshape(x, [0, 0, count * layer.size])
        if name == "value" or not (turn := layer.rotation) or not turn.position_ids:
            return build.cast(x, dialect.dtype, dialect.cache_type)
        wide = dialect.dtype if dtype_of(turn.cos) == dialect.dtype else FLOAT
        x = self._rotated(build.cast(x, dialect.dtype, wide), turn, count, wide)
        return build.cast(x, wide, dialect.cache_type)

    def _columns(self, name: str, part: Heads, count: int) -> ir.Value:
        """`[B, S, count * D]`."""
        build, size, x = self.build, self.layer.size, self.given[name]
        stride = part.stride or size
        start = max(part.column - (stride - size), 0)
        if part.width != count * stride:
            x = build.slice(x, start, start + count * stride)
        if stride == size:
            return x
        x = build.reshape(x, [0, 0, count, stride])
        x = build.slice(x, part.column - start, part.column - start + size)
        return build.reshape(x, [0, 0, count * size])

    def _rotated(self, x: ir.Value, turn: Rotation, count: int, dtype: ir.DataType) -> ir.Value:
        pairs, sections = dims_of(turn.cos)[1], turn.sections
        assert isinstance(pairs, int)
        attributes: dict[str, Any] = {"num_heads": count, "rotary_embedding_dim": 2 * pairs}
        if turn.three_axes:
            others = [sections.height, sections.width]
            attributes["mrope_section"] = [pairs - sum(others), *others]
            attributes["mrope_layout"] = MROPE_LAYOUTS.index(sections.layout)
        op_type = "MRotaryEmbedding" if turn.three_axes else "RotaryEmbedding"
        inputs = x, self.given["position_ids"], *self._tables(turn, dtype)
        return self.build.op(op_type, *inputs, domain=CONTRIB_DOMAIN, **attributes)

    def _tables(self, turn: Rotation, dtype: ir.DataType) -> list[ir.Value]:
        return [self.build.cast(self.given[x], dtype_of(turn.cos), dtype) for x in ("cos", "sin")]

    def _gain(self, name: str) -> ir.Value:
        return self.build.cast(self.given[f"{name}_gain"], FLOAT, self.dialect.cache_type)


def _widths(build: Builder, query: ir.Value) -> ir.Value:
    width = build.op("Cast", build.dim(query, 1), to=int(ir.DataType.INT32))
    return build.op("Expand", width, build.dim(query, 0))


def _whole_or_by_row(body: Builder, inputs: Inputs, attributes: dict[str, Any]) -> ir.Node:
    """The stock op on the whole batch or, where it would refuse that, on each row in turn."""
    query, total = inputs[0], inputs[_TOTAL]
    assert query is not None
    whole, apart, row = map(Builder, ("whole", "apart", "row"))

    def attend(build: Builder, operands: Inputs) -> Sequence[ir.Value]:
        return group_query_attention(build, operands, **attributes).outputs

    def subgraph(build: Builder, outputs: Sequence[ir.Value], *own: ir.Value) -> ir.Graph:
        return ir.Graph(own, outputs, nodes=build.nodes, name=build.prefix)

    index = typed(ir.Value(name="row/index"), ir.DataType.INT64, [])
    going = typed(ir.Value(name="row/going"), ir.DataType.BOOL, [])
    parts = [
        row.op("Gather", x, row.unsqueeze(index, 0)) if x and (i < _TOTAL or i == BIAS) else x
        for i, x in enumerate(inputs)
    ]
    results = [row.op("Squeeze", x, row.constant([0])) for x in attend(row, parts)]
    each = subgraph(row, [row.op("Identity", going), *results], index, going)
    rows, always = apart.op("Squeeze", apart.dim(query, 0)), apart.constant(True, ir.DataType.BOOL)
    loop = apart.node("Loop", rows, always, outputs=3, body=each)

    tokens = body.dim(query, 1)
    past = body.op("Sub", body.op("Cast", total, to=int(ir.DataType.INT64)), tokens)
    fewest = body.op("Min", body.dim(query, 0), tokens, body.op("Add", past, body.constant(1)))
    return body.node(
        "If",
        body.op("Greater", fewest, body.constant(1)),
        outputs=3,
        then_branch=subgraph(apart, loop.outputs),
        else_branch=subgraph(whole, attend(whole, inputs)),
    )
