"""Model-local functions that stand in for the library's ops in a runtime without it."""

import hashlib
from collections.abc import Collection, Iterable, Sequence

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.graph.builder import Builder
from ortgdn.graph.flow import nested
from ortgdn.schemas import DOMAIN

MENTION = "Dropout"
"""An op that does nothing while its two optional inputs are absent."""
_FIRST_IR_WITH_OVERLOADS = 10


class Fallback(Builder):
    """Writes the function for a node of the library's `op` that has the inputs `present`.

    onnxslim drops the inputs that a function does not use, which shifts the others. So the input
    `carrier` first passes nodes that take the absent ones, and that the runtime removes.
    """

    def __init__(self, prefix: str, op: str, present: Collection[str], carrier: str) -> None:
        super().__init__(prefix)
        self._op, ports = op, [port.name for port in schemas.ops()[op].inputs]
        ports = ports[: max(map(ports.index, present)) + 1]
        self.parameters = {name: ir.Value(name=name) for name in ports}
        self.given = {name: x for name, x in self.parameters.items() if name in present}
        """What the body reads for each input."""
        absent = [x for name, x in self.parameters.items() if name not in present]
        for first in range(0, len(absent), 2):
            self.given[carrier] = self.op(MENTION, self.given[carrier], *absent[first : first + 2])

    def drop_types(self) -> None:
        """Without declared types, the function suits every caller that needs the same nodes."""
        for value in (*self.parameters.values(), *(x for node in self.nodes for x in node.outputs)):
            value.type = value.shape = None

    def function(
        self, outputs: Sequence[ir.Value], attributes: Iterable[str], opset: int
    ) -> ir.Function:
        """It declares the node's `attributes`, whose values are written into the body."""
        imports = {"": opset} | {node.domain: 1 for node in nested(self.nodes) if node.domain}
        inputs = list(self.parameters.values())
        graph = ir.Graph(inputs, outputs, nodes=self.nodes, opset_imports=imports)
        declared = [ir.Attr(name, ir.AttributeType.UNDEFINED, None) for name in attributes]
        return ir.Function(DOMAIN, self._op, graph=graph, attributes=declared)


def body_of(function: ir.Function) -> bytes:
    """Equal for equal functions."""
    return bytes(ir.serde.serialize_function(function).SerializeToString(deterministic=True))


def attach_fallback(model: ir.Model, nodes: Sequence[ir.Node], function: ir.Function) -> None:
    """Make `nodes` call `function`. Functions whose bodies differ get different overloads."""
    function.overload = hashlib.sha256(body_of(function)).hexdigest()[:12]
    for node in nodes:
        node.op_type, node.overload = function.name, function.overload
    model.functions.setdefault(function.identifier(), function)
    model.opset_imports.setdefault(function.domain, 1)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_OVERLOADS)
