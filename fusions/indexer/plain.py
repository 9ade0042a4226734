"""The padded indexer in standard ops: what the exporter writes, and the fallback of its node.

It holds the scores of all new tokens at once, so long prompts need chunks.
"""

import json
import operator
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgdn import schemas
from ortgdn.fusions.attention.layer import INDEXER, Sections
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.indexer.layer import Indexer
from ortgdn.graph.builder import Builder
from ortgdn.graph.dtypes import FLOAT, INT32, INT64
from ortgdn.graph.functions import Fallback

INPUTS = [port.name for port in schemas.ops()[INDEXER].inputs[:8]]
"""Those of the padded form."""
_NOTE = "ortgdn.indexer"


@dataclass(frozen=True)
class PlainIndexer:
    layer: Indexer
    dtype: ir.DataType
    """Of the projection and the cache."""
    pairs: int
    """The columns of the rotary tables."""

    def write(self, build: Builder, given: Mapping[str, ir.Value]) -> list[ir.Value]:
        """The selection and the new cache, from the `INPUTS`."""
        outputs = _Writer(build, self, given).write()
        last = outputs[0].producer()
        assert last is not None
        last.metadata_props[_NOTE] = json.dumps(asdict(self))
        return outputs

    @classmethod
    def noted_on(cls, node: ir.Node) -> "PlainIndexer | None":
        """What the node that gives a selection says of itself. The nodes must still bear it out."""
        if _NOTE not in node.metadata_props:
            return None
        try:
            return cls._read(json.loads(node.metadata_props[_NOTE]))
        except (LookupError, TypeError, ValueError) as error:
            raise DeclinedError(f"its note is malformed ({error!r})") from error

    @classmethod
    def _read(cls, note: dict[str, Any]) -> "PlainIndexer":
        layer = Indexer(**note["layer"] | {"sections": Sections(**note["layer"]["sections"])})
        for attribute in schemas.ops()[INDEXER].attributes:
            value = layer.attributes()[attribute.name]
            if attribute.max and operator.index(value) not in range(
                attribute.min or 0, attribute.max + 1
            ):
                raise ValueError(attribute.name)
        return cls(layer, ir.DataType(note["dtype"]), operator.index(note["pairs"]))

    def function(self, opset: int) -> ir.Function:
        build = Fallback("indexer", INDEXER, INPUTS, "projection")
        return build.function(self.write(build, build.given), self.layer.attributes(), opset)


class _Writer:
    def __init__(self, build: Builder, plain: PlainIndexer, given: Mapping[str, ir.Value]) -> None:
        self.build, self.plain, self.layer, self.given = build, plain, plain.layer, given
        self.op, self.number = build.op, build.constant

    def write(self) -> list[ir.Value]:
        build, op, number, layer, given = self.build, self.op, self.number, self.layer, self.given
        heads, size, dtype = layer.num_heads, layer.head_size, self.plain.dtype
        x = build.cast(given["projection"], dtype, FLOAT)
        queries, keys = build.split(x, [heads * size, size])
        total = build.reshape(build.cast(given["total_sequence_length"], INT32, INT64), [])
        last = build.reshape(build.cast(given["seqlens_k"], INT32, INT64), [-1, 1])
        past = op("Max", op("Sub", op("Add", last, number(1)), build.dim(x, 1)), number(0))
        rows = op("Add", past, build.positions(x, 1))

        present = build.cast(self._appended(keys, past, rows, total), FLOAT, dtype)
        cache = op("Squeeze", build.cast(present, dtype, FLOAT), number([1]))
        queries = self._turned(build.reshape(queries, [0, 0, heads, size]), "query_gain", rows)
        pooled = op("Transpose", self._pooled(cache, total), perm=[0, 2, 3, 1])
        scores = op("Relu", op("MatMul", queries, pooled))
        scores = op("ReduceSum", scores, number([2]), keepdims=0)
        return [self._selection(scores, build.unsqueeze(rows, 2)), present]

    def _appended(
        self, keys: ir.Value, past: ir.Value, rows: ir.Value, total: ir.Value
    ) -> ir.Value:
        """`[B, 1, length, D]`: each row's past, its new keys, and zeros."""
        build, op, number = self.build, self.op, self.number
        old = build.cast(self.given["past_key"], self.plain.dtype, FLOAT)
        old = op("Squeeze", old, number([1]))
        growth = op("Max", op("Sub", total, build.dim(old, 1)), number(0))
        shape = op("Concat", build.dim(old, 0), growth, number([self.layer.head_size]), axis=0)
        grown = op("Concat", old, op("ConstantOfShape", shape), axis=1)
        held = build.unsqueeze(op("Less", build.positions(grown, 1), past), 2)
        places = op("Expand", build.unsqueeze(rows, 2), op("Shape", keys))
        kept = build.where(held, grown, FLOAT, 0)
        return build.unsqueeze(op("ScatterElements", kept, places, keys, axis=1), 1)

    def _pooled(self, cache: ir.Value, total: ir.Value) -> ir.Value:
        """`[B, blocks, 1, D]`, with at least as many blocks as `TopK` takes."""
        build, op, number, ratio = self.build, self.op, self.number, self.layer.compress_ratio
        end = op("Max", total, number(self.layer.token_budget))
        starts = build.unsqueeze(op("Range", number(0), end, number(ratio)), 1)
        rows = op("Min", op("Add", starts, number(np.arange(ratio))), op("Sub", total, number(1)))
        sums = op("ReduceSum", op("Gather", cache, rows, axis=1), number([2]))
        means = op("Div", sums, number(ratio, FLOAT))
        return self._turned(means, "key_gain", op("Gather", rows, number(0), axis=1))

    def _turned(self, x: ir.Value, gain: str, positions: ir.Value) -> ir.Value:
        """Normalises and rotates `[B, n, heads, D]`."""
        build, op, number, layer = self.build, self.op, self.number, self.layer
        squares = op("ReduceSum", op("Mul", x, x), number([-1]))
        mean = op("Div", squares, number(layer.head_size, FLOAT))
        x = op("Div", x, op("Sqrt", op("Add", mean, number(layer.epsilon, FLOAT))))
        x = op("Mul", x, self.given[gain])
        positions, pairs = build.unsqueeze(positions, -1), self.plain.pairs
        cos, sin = (
            op("Cast", op("Gather", self.given[name], positions), to=int(FLOAT))
            for name in ("cos", "sin")
        )
        sizes = filter(None, [pairs, pairs, layer.head_size - 2 * pairs])
        a, b, *rest = build.split(x, list(sizes))
        first = op("Sub", op("Mul", a, cos), op("Mul", b, sin))
        second = op("Add", op("Mul", b, cos), op("Mul", a, sin))
        return op("Concat", first, second, *rest, axis=-1)

    def _selection(self, scores: ir.Value, rows: ir.Value) -> ir.Value:
        """From `[B, S, blocks]` and `[B, S, 1]`. `TopK` gives ties to the lower index."""
        build, op, number, layer = self.build, self.op, self.number, self.layer
        ratio, slots = layer.compress_ratio, np.arange(layer.capacity)
        most = layer.token_budget // ratio
        whole = op("Div", op("Add", rows, number(1)), number(ratio))
        # With too few whole blocks, those after them make up the number, the open one first.
        each = build.positions(scores, 2)
        falling = build.cast(op("Sub", number(-1), each), INT64, FLOAT)
        scores = op("Where", op("Less", each, whole), scores, falling)
        _, best = build.node("TopK", scores, number([most]), outputs=2).outputs
        best = build.cast(best, INT64, FLOAT)
        rising, _ = build.node("TopK", best, number([most]), outputs=2, largest=0).outputs
        blocks = op("Gather", rising, number(np.minimum(slots // ratio, most - 1)), axis=2)
        is_open = number(slots >= layer.token_budget, ir.DataType.BOOL)
        blocks = op(
            "Where", is_open, op("Max", whole, number(most)), build.cast(blocks, FLOAT, INT64)
        )
        chosen = op("Add", op("Mul", blocks, number(ratio)), number(slots % ratio))
        chosen = op("Where", op("Greater", chosen, rows), number(-1), chosen)
        return build.cast(chosen, INT64, INT32)
