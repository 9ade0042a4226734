"""Making a `StreamMix` node of each gate on several residual streams."""

from collections import defaultdict

import onnx_ir as ir

from ortgdn.fusions.base import REFUSALS, Finding, FusionPass
from ortgdn.fusions.products.fallback import Call, attach_fallbacks
from ortgdn.fusions.products.fused import Signature
from ortgdn.fusions.products.layouts import RowMajorWeights, require_transposable
from ortgdn.fusions.products.matrices import accuracy_of
from ortgdn.fusions.products.shapes import Shapes
from ortgdn.fusions.stream_mix import reading, spelled
from ortgdn.fusions.stream_mix.fallback import fallback
from ortgdn.fusions.stream_mix.reading import PRE_MIX, STREAM_MIX, WHOLE, Gate
from ortgdn.graph.builder import Builder
from ortgdn.graph.editing import insert, sweep, take_over
from ortgdn.graph.flow import nested
from ortgdn.graph.matching import is_op, op_name
from ortgdn.schemas import DOMAIN


class StreamMixPass(FusionPass):
    """Replaces the gates on several residual streams.

    1. A `HyperConnectionLowRankMix` becomes one node.
    2. So does `BranchwiseRMSNorm`, product, `ScaledSiLU`, product, `Sigmoid` and
       `HyperConnectionPreMix`, with the product and sigmoid that gate the next write.
    3. So does the same formula in standard ops, as transformers writes it.
    4. A write between two gates, in either form, moves into the second.
    5. A gate with a step that something else reads, or with a bias, is declined.
    """

    def rewrite(self, model: ir.Model) -> list[Finding]:
        nodes, gates, findings = list(nested(model.graph)), [], []
        spelled_out = set(filter(spelled.ends_a_gate, nodes))
        shapes = Shapes(nodes if spelled_out else ())
        for node in nodes:
            finding = Finding(rewrite=STREAM_MIX, subject="", status="already fused")
            if is_op(node, PRE_MIX, WHOLE) or node in spelled_out:
                try:
                    gates.append(_read(node, shapes))
                    finding.status = "fused"
                except REFUSALS as error:
                    finding.decline(error)
            elif op_name(node) != STREAM_MIX:
                continue
            finding.subject = node.outputs[0].name or ""
            findings.append(finding)
        if gates:
            _replace(model, gates, nodes, shapes)
        return findings


def _read(node: ir.Node, shapes: Shapes) -> Gate:
    if node.op_type == WHOLE:
        return reading.read_whole(node)
    gate = reading.read_parts(node) if node.op_type == PRE_MIX else spelled.read_gate(node, shapes)
    require_transposable(gate.matrices)
    return gate


def _replace(model: ir.Model, gates: list[Gate], nodes: list[ir.Node], shapes: Shapes) -> None:
    post_gates = {gate.post_gate: gate.count for gate in gates if gate.post_gate}
    weights, alike = RowMajorWeights(model), defaultdict(list)
    replaced: dict[ir.Value, ir.Value] = {}
    for gate in gates:
        if write := reading.read_write(gate.streams) or spelled.read_write(gate.streams, shapes):
            reading.absorb_write(gate, write, post_gates)
        node, dtype = _write(gate, weights), gate.matrices[0].dtype
        signature = Signature(dtype, tuple(matrix.form for matrix in gate.matrices))
        alike[Call.of(node, signature)].append(node)
        for old, new in zip(
            (gate.output, gate.streams_out, gate.post_gate), node.outputs, strict=False
        ):
            new.dtype = dtype
            if old and old not in replaced:
                replaced[old] = new
    for old, new in replaced.items():  # only now, because a gate's input may be another's output
        take_over(old, new)
    sweep(model, [*replaced, *weights.replaced], nodes)
    attach_fallbacks(model, alike, fallback)


def _write(gate: Gate, weights: RowMajorWeights) -> ir.Node:
    written = gate.written or (None, None)
    inputs = [gate.streams, gate.gain, *written, *weights.inputs(gate.matrices)]
    attributes = {"num_branches": gate.count, **gate.scales, **accuracy_of(gate.matrices)}
    build, place = Builder(gate.output.name or ""), gate.output.producer()
    node = build.node(STREAM_MIX, *inputs, outputs=len(gate.matrices), domain=DOMAIN, **attributes)
    build.weights += [] if gate.gain.graph else [gate.gain]
    assert place is not None
    insert(build, place)
    return node
