"""What the drafters' graphs share: packed tokens, a paged cache and the target's vocabulary."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from ortgdn.export.blocks.indexed_attention import Indexing
from ortgdn.export.blocks.norm import Norm
from ortgdn.export.graph import Graph
from ortgdn.export.rotary import Rotary
from ortgdn.folder import CACHE_NAME, LAYER_OUTPUT
from ortgdn.fusions.attention.layer import Attention, Heads, Rotation
from ortgdn.fusions.indexer.layer import PACKED_PLANES
from ortgdn.graph.builder import Dim, dims_of, dtype_of, typed
from ortgdn.graph.dtypes import FLOAT, INT32
from ortgdn.graph.editing import weight_to_input
from ortgdn.schemas import DOMAIN

_CACHES = ("past_key", "past_value")
_REQUEST_INPUTS = ("cu_seqlens", "past_lengths", "block_table", "table_starts", "max_length")


class PackedGraph(Graph):
    def __init__(self, target: Graph) -> None:
        super().__init__(target.config, target.options, target.recipe)
        self.model.opset_imports[DOMAIN] = 1
        self._given: dict[str, ir.Value] = {}
        self._caches = 0

    def given(
        self, name: str, dtype: ir.DataType = INT32, dims: Sequence[Dim] = (None,)
    ) -> ir.Value:
        """The input of that name."""
        if name not in self._given:
            self._given[name] = self.input(name, dtype, dims)
        return self._given[name]

    def advanced(self, name: str) -> ir.Value:
        """An input plus what only the device knows yet: the tokens that the target accepted."""
        return self.op("Add", self.given(name), self.given(f"{name}_advance"))

    def hidden(self, layer: int) -> ir.Value:
        """The target's residual after a layer."""
        return self.given(LAYER_OUTPUT % layer, self.dtype, [1, None, self.config.residual_size])

    def attend(
        self,
        parts: Sequence[Heads | None],
        norms: Sequence[Norm],
        rotation: Rotation,
        past_lengths: ir.Value,
        heads: tuple[int, int],
        indexing: Indexing | None = None,
        **attributes: int,
    ) -> ir.Value:
        """`GatedAttention` of the query, key, value and gate in `parts`, on a cache of its own.

        `heads` counts those of queries and of keys. Stock ops have no packed form to fuse.
        """
        query, key, value, gate = parts
        assert key is not None and value is not None  # noqa: PT018

        def normalised(part: Heads, norm: Norm) -> Heads:
            return replace(part, gain=self.small(norm.name, norm.gain, FLOAT))

        size = len(norms[0].gain)
        caches = {port: self._cache(self.cache_type, heads[1], size) for port in _CACHES}
        requests = {name: self.given(name) for name in _REQUEST_INPUTS}
        requests["past_lengths"] = past_lengths
        layer = Attention(
            query=query and normalised(query, norms[0]),
            key=normalised(key, norms[1]),
            value=value,
            gate=gate,
            heads=heads[0],
            kv_heads=heads[1],
            size=size,
            epsilon=norms[0].epsilon,
            rotation=rotation,
            state=requests | caches,
            selection=self._select(indexing, rotation, requests) if indexing else None,
        )
        output, *presents = layer.write(self, **attributes).outputs
        for past, present in zip(caches.values(), presents, strict=True):
            self._carry(past, present)
        output.dtype = self.dtype
        return output

    def _select(
        self, indexing: Indexing, rotation: Rotation, requests: Mapping[str, ir.Value]
    ) -> ir.Value:
        past = self._cache(self.dtype, PACKED_PLANES, indexing.layer.head_size)
        own = {"cos": rotation.cos, "sin": rotation.sin, "past_key": past}
        own |= {"position_ids": rotation.position_ids} if rotation.position_ids else {}
        node = indexing.layer.write(self, {**indexing.inputs, **requests, **own})
        self._carry(past, node.outputs[1])
        return node.outputs[0]

    def _cache(self, dtype: ir.DataType, heads: int, size: int) -> ir.Value:
        self._caches += 1
        return self.given(CACHE_NAME % (self._caches - 1), dtype, [None, heads, None, size])

    def _carry(self, past: ir.Value, present: ir.Value) -> None:
        self.output(f"{past.name}'", typed(present, dtype_of(past), dims_of(past)))

    def rotation(self, names: Sequence[str], rotary: Rotary) -> Rotation:
        cos, sin = self.tables(names, rotary)
        return Rotation(cos, sin, rotary.sections)

    def sample(self, logits: ir.Value, *settings: ir.Value, outputs: int = 1) -> Sequence[ir.Value]:
        results = self.node(
            "Sample", logits, None, None, *settings, outputs=outputs, domain=DOMAIN
        ).outputs
        for value, dtype in zip(results, (INT32, INT32, FLOAT, INT32), strict=False):
            value.dtype = dtype
        return results

    def guess(self, logits: ir.Value, positions: ir.Value) -> None:
        """Choose as the target would, with its noise, from `logits` `[1, rows, V]`."""
        tables = (
            self.given("settings", FLOAT, [None, None]),
            self.given("options", dims=[None, None]),
        )
        adjustments = self.given("adjustments", dims=[None, 2]), self.given("biases", FLOAT)
        [tokens] = self.sample(logits, *tables, positions, *adjustments)
        self.output("guesses", typed(tokens, INT32, [None]))

    def borrow(self, *owners: Graph) -> None:
        """Make inputs of the weights that the `owners` hold under the same names."""
        graph = self.model.graph
        for name in [
            n for n in graph.initializers if any(n in o.model.graph.initializers for o in owners)
        ]:
            weight_to_input(graph, name)
