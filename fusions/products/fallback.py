"""The stock ops that compute a `Projection` or `Experts` node where the library is not loaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.fusions.products.fused import FIRST_MATRIX, GAIN, PROJECTION, Signature, signature_of
from ortgdn.fusions.products.matrices import Form
from ortgdn.fusions.products.moe_nodes import chosen_share, moe, quantised_moe
from ortgdn.graph import fp8
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.flow import nested
from ortgdn.graph.functions import Fallback, attach_fallback, body_of
from ortgdn.graph.matching import attribute_values, op_name
from ortgdn.schemas import CONTRIB_DOMAIN

_AXES_AS_INPUT = 18
"""The opset from which `ReduceMean` takes its axes as an input."""


@dataclass(frozen=True)
class Call:
    """All that a fallback depends on, so that nodes with equal calls can share one."""

    op: str
    signature: Signature
    attributes: tuple[tuple[str, Any], ...]
    present: tuple[str, ...]
    """The names of the inputs that it gives."""
    gain_type: ir.DataType | None

    @classmethod
    def of(cls, node: ir.Node, signature: Signature | None = None) -> "Call":
        op, signature, gain = op_name(node), signature or signature_of(node), node.inputs[GAIN]
        assert op is not None
        assert signature is not None
        attributes = tuple(attribute_values(node).items())
        ports = zip(schemas.ops()[op].inputs, node.inputs, strict=False)
        present = tuple(port.name for port, value in ports if value is not None)
        return cls(op, signature, attributes, present, gain.dtype if gain else None)


@dataclass(frozen=True)
class Stored:
    form: Form
    weight: ir.Value
    scales: ir.Value | None
    zero_points: ir.Value | None

    @classmethod
    def each(cls, call: Call, given: Sequence[ir.Value | None]) -> list["Stored"]:
        """The call's matrices, from three inputs each."""
        padded = [*given, None, None]
        return [
            cls(form, weight, padded[3 * i + 1], padded[3 * i + 2])
            for i, form in enumerate(call.signature.forms)
            if (weight := padded[3 * i])
        ]


class Body(Fallback):
    def __init__(self, call: Call, opset: int) -> None:
        super().__init__("fallback", call.op, call.present, call.present[0])
        self.inputs = list(map(self.given.get, self.parameters))
        """In the op's order, with None for those that the call leaves out."""
        self._attributes = dict(call.attributes)
        self._dtype, self._opset = call.signature.dtype, opset
        level = self._attributes.get("accuracy_level")
        self._accuracy = {"accuracy_level": level} if level else {}

    def norm(self, x: ir.Value, gain: ir.Value, gain_type: ir.DataType | None) -> ir.Value:
        """Standard ops, in the order that ONNX Runtime fuses into one."""
        x = self.cast(x, self._dtype, FLOAT)
        square = self.op("Pow", x, self.constant(2, FLOAT))
        if self._opset >= _AXES_AS_INPUT:
            mean = self.op("ReduceMean", square, self.constant([-1]))
        else:
            mean = self.op("ReduceMean", square, axes=[-1])
        epsilon = self.constant(self._attributes["epsilon"], FLOAT)
        unit = self.op("Div", x, self.op("Sqrt", self.op("Add", mean, epsilon)))
        assert gain_type is not None
        scaled = self.op("Mul", self.cast(unit, FLOAT, gain_type), gain)
        return self.cast(scaled, gain_type, self._dtype)

    def projection(self, x: ir.Value, matrices: Sequence[Stored]) -> list[ir.Value]:
        if "activation" in self._attributes:
            return [self._swiglu(x, matrices)]
        return [self.product(x, matrix) for matrix in matrices]

    def experts(self, x: ir.Value, matrices: Sequence[Stored]) -> list[ir.Value]:
        router, gate_up, down, *shared = matrices
        logits = self.product(x, router)
        output = self._routed(x, self.reshape(logits, [-1, router.form.rows]), gate_up, down)
        if down.form.bits and not self._attributes["normalize_routing_weights"]:
            output = self.op(
                "Mul", output, chosen_share(self, logits, self._attributes["k"], self._dtype)
            )
        if shared:
            shared_router, shared_down, *shared_gate_up = shared
            weight = self.op("Sigmoid", self.product(x, shared_router))
            extra = self.product(self._swiglu(x, shared_gate_up), shared_down)
            output = self.op("Add", output, self.op("Mul", extra, weight))
        return [output]

    def finish(self, outputs: Sequence[ir.Value]) -> ir.Function:
        self.drop_types()
        return self.function(outputs, self._attributes, self._opset)

    def _floats(self, matrix: Stored) -> ir.Value:
        """The dense weights or the scales, in the type of the activations."""
        if (tiling := matrix.form.tiling) and matrix.scales:
            return fp8.widen(self, matrix.weight, matrix.scales, tiling, self._dtype)
        return self.cast(matrix.scales or matrix.weight, matrix.form.stored, self._dtype)

    def product(self, x: ir.Value, matrix: Stored) -> ir.Value:
        form = matrix.form
        if not form.bits:
            return self.op("FusedMatMul", x, self._floats(matrix), domain=CONTRIB_DOMAIN, transB=1)
        return self.op(
            "MatMulNBits",
            x,
            matrix.weight,
            self._floats(matrix),
            matrix.zero_points,
            domain=CONTRIB_DOMAIN,
            K=form.columns,
            N=form.rows,
            bits=form.bits,
            block_size=form.block_size,
            **self._accuracy,
        )

    def _swiglu(self, x: ir.Value, matrices: Sequence[Stored]) -> ir.Value:
        products: Sequence[ir.Value] = [self.product(x, matrix) for matrix in matrices]
        if len(matrices) == 1:
            products = self.split(products[0], [matrices[0].form.rows // 2] * 2)
        gate, up = products
        return self.op("Mul", self.op("Mul", gate, self.op("Sigmoid", gate)), up)

    def _routed(self, x: ir.Value, logits: ir.Value, gate_up: Stored, down: Stored) -> ir.Value:
        k, normalise = self._attributes["k"], self._attributes["normalize_routing_weights"]
        first, second = self._floats(gate_up), self._floats(down)
        if not down.form.bits:
            return moe(self, x, logits, (first, second), k, normalise)
        weights = (
            (gate_up.weight, first, gate_up.zero_points),
            (down.weight, second, down.zero_points),
        )
        sizes = {"bits": down.form.bits, "block_size": down.form.block_size}
        return quantised_moe(self, x, logits, weights, k, True, **sizes, **self._accuracy)


def fallback(call: Call, opset: int) -> ir.Function:
    body = Body(call, opset)
    x, gain, residual = body.inputs[:FIRST_MATRIX]
    assert x is not None
    matrices = Stored.each(call, body.inputs[FIRST_MATRIX:])
    if gain:
        x = body.norm(x, gain, call.gain_type)
    outputs = (body.projection if call.op == PROJECTION else body.experts)(x, matrices)
    if residual:
        outputs = [body.op("Add", residual, outputs[0])]
    return body.finish(outputs)


def attach_fallbacks(
    model: ir.Model, alike: Mapping[Call, list[ir.Node]], write: Callable[[Call, int], ir.Function]
) -> None:
    """Each distinct function gets a name of its own, while the op has names left."""
    model.opset_imports.setdefault(CONTRIB_DOMAIN, 1)
    nodes, new = list(nested(model.graph)), {node for each in alike.values() for node in each}
    before = {node.op_identifier() for node in nodes}
    taken = {node.op_type for node in nodes if node not in new}
    names: dict[bytes, str] = {}
    for call, callers in alike.items():
        function = write(call, model.opset_imports[""])
        if (body := body_of(function)) not in names:
            free = (name for name in schemas.ops()[function.name].names if name not in taken)
            names[body] = next(free, function.name)
            taken.add(names[body])
        function.name = names[body]
        attach_fallback(model, callers, function)
    for identifier in before - {node.op_identifier() for node in nodes}:
        model.functions.pop(identifier, None)
