"""Following the tokens from `input_ids` to `logits`, through every node on the way."""

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.packing import declared_ops
from ortgdn.fusions.packing.bookkeeping import Bookkeeping
from ortgdn.fusions.packing.declared_ops import Declared
from ortgdn.fusions.packing.layout import Layout, Tokens
from ortgdn.fusions.packing.stock_ops import RULES, Outputs, Site
from ortgdn.graph.dims import static_dims
from ortgdn.graph.flow import Flow, Kind
from ortgdn.graph.matching import LOOKUPS, literal

_STOCK_DOMAINS = ("", "ai.onnx", schemas.CONTRIB_DOMAIN)
_DECODING = frozenset({"Cast", "DequantizeLinear", "Identity", "Reshape", "Transpose"})


class Trace:
    """Raises `DeclinedError` unless `logits` follow from each token alone and declared states."""

    def __init__(
        self, graph: ir.Graph, ids: ir.Value, logits: ir.Value, context: int, block_size: int
    ) -> None:
        self._flow, self._block_size = Flow(graph), block_size
        batch = (1,) * (len(ids.shape or ()) - 1)
        self.layouts = {ids: Layout(ids.dtype or ir.DataType.INT64, (*batch, Tokens()))}
        self.views: dict[ir.Value, ir.Value] = {}
        """Values that in a step are another one, reshaped."""
        self.stateful: list[Declared] = []
        self._books = Bookkeeping(context, self.layouts)

        needed, moving = set(self._flow.ancestry([logits])[0]), {ids}
        for node in graph:
            if node in needed and not moving.isdisjoint(self._flow.content_operands(node)):
                moving.update(node.outputs)
                try:
                    self._visit(node)
                except DeclinedError as error:
                    raise DeclinedError(f"its {node.op_type} node {node.name} {error}") from error
        if not (logits in self.layouts and self.layouts[logits].is_row):
            raise DeclinedError("its logits are not a row for each token")

    def embedding(self, ids: ir.Value) -> ir.Value | None:
        """The rows that `ids` look up, once they are decoded."""
        readers = self._readers(ids)
        while len(readers) == 1 and readers[0].outputs[0] in self.views:
            readers = self._readers(readers[0].outputs[0])
        readers, found = [node for node in readers if node.op_type in LOOKUPS], None
        while len(readers) == 1 and readers[0].op_type in (_DECODING if found else LOOKUPS):
            found = readers[0].outputs[0]
            readers = self._readers(found)
        layout = self.layouts[found] if found else None
        return found if layout and layout.is_row and layout.dtype.is_floating_point() else None

    def _readers(self, value: ir.Value) -> list[ir.Node]:
        return [node for node in value.consumers() if node.outputs[0] in self.layouts]

    def _visit(self, node: ir.Node) -> None:
        site = Site(node, self._layout_of, self._books)
        try:
            outputs = self._apply_rule(site)
        except (ValueError, LookupError, TypeError) as error:
            raise DeclinedError(f"is not valid: {error}") from error
        pairs = zip(node.outputs, outputs, strict=False)
        self.layouts.update((value, layout) for value, layout in pairs if layout)
        if site.same_as and self.layouts[node.outputs[0]].tokens:
            self.views[node.outputs[0]] = site.same_as

    def _apply_rule(self, site: Site) -> Outputs:
        node = site.node
        if (op := schemas.op_of(node.domain, node.op_type)) and op.step:
            declared, outputs = declared_ops.read(site, op, op.step, self._block_size)
            self.stateful += [declared] if op.step.states else []
            return outputs
        if node.domain not in _STOCK_DOMAINS or node.op_type not in RULES:
            raise DeclinedError("is not known to treat each token alone")
        return RULES[node.op_type](site)

    def _layout_of(self, value: ir.Value) -> Layout:
        """Of an activation that has been visited, or of a weight."""
        if value in self.layouts:
            return self.layouts[value]
        if tensor := literal(value):
            return Layout(tensor.dtype, tuple(tensor.shape.numpy()))
        if self._flow.kind(value) != Kind.CONSTANT or not (node := value.producer()):
            raise DeclinedError(f"reads {value.name}, which is neither a weight nor a token's own")
        dims = static_dims(value) or [None]
        if value.dtype and all(isinstance(dim, int) for dim in dims) and node.op_type not in RULES:
            return Layout(value.dtype, tuple(dim for dim in dims if isinstance(dim, int)))
        try:
            self._visit(node)
            return self.layouts[value]
        except (DeclinedError, KeyError) as error:
            raise DeclinedError(f"reads {value.name}, a weight of unknown shape") from error
