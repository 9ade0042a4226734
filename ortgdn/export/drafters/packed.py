"""What the drafters' graphs share: packed tokens, a paged cache and the target's vocabulary."""

from collections.abc import Sequence
from dataclasses import replace

import onnx_ir as ir

from ortgdn.export.blocks.norm import Norm
from ortgdn.export.graph import FLOAT, Graph
from ortgdn.export.rotary import Rotary
from ortgdn.folder import CACHE_NAME, LAYER_OUTPUT
from ortgdn.fusions.attention.layer import Attention, Heads, Rotation
from ortgdn.graph.builder import Dim, typed
from ortgdn.schemas import DOMAIN

INT32 = ir.DataType.INT32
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
        """The target's residual stream after a layer."""
        return self.given(LAYER_OUTPUT % layer, self.dtype, [1, None, self.config.hidden_size])

    def attend(
        self,
        parts: Sequence[Heads | None],
        norms: Sequence[Norm],
        rotation: Rotation,
        past_lengths: ir.Value,
        heads: tuple[int, int],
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
        dims = [None, heads[1], None, size]
        names = {port: CACHE_NAME % (self._caches + i) for i, port in enumerate(_CACHES)}
        self._caches += len(names)
        state = {name: self.given(name) for name in _REQUEST_INPUTS}
        state |= {port: self.given(name, self.cache_type, dims) for port, name in names.items()}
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
            state=state | {"past_lengths": past_lengths},
        )
        output, *presents = layer.write(self, **attributes).outputs
        for name, present in zip(names.values(), presents, strict=True):
            self.output(f"{name}'", typed(present, self.cache_type, dims))
        output.dtype = self.dtype
        return output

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
            value = graph.initializers.pop(name)
            value.const_value = None
            graph.inputs.append(value)
