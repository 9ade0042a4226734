"""Running the passes that make Projection and Experts nodes, and telling what they made."""

import onnx
import onnx_ir as ir

from ortgdn.passes import ExpertsPass, ProjectionPass
from support.fusing import assert_same_results

RENORMALISE = {"normalize_routing_weights": 1}
BLOCK = ["Projection(norm 2 swiglu)", "Projection(1 add)"]


def run_passes(model, **options):
    results = [step(**options)(model) for step in (ExpertsPass, ProjectionPass)]
    reasons = [finding.reason for result in results for finding in result.refusals]
    return any(result.modified for result in results), reasons


def steps(model):
    """The nodes in order, with what each of ours holds."""

    def describe(node):
        if node.domain != "ai.ortgdn" or node.op_type == "GatedDeltaMixer":
            return node.op_type
        parts = ["norm"] * bool(node.inputs[1]) + [str(sum(map(bool, node.inputs[3::3])))]
        parts += ["swiglu"] * ("activation" in node.attributes) + ["add"] * bool(node.inputs[2])
        return f"{node.op_type.partition('_')[0]}({' '.join(parts)})"

    return [describe(node) for node in model.graph if node.op_type != "Constant"]


def check(source, *results, tolerance=1e-4, **options):
    """Fuse; compare with and without the library; fuse again. Returns the model and refusals."""
    proto = source.model(*results)
    model = ir.from_proto(onnx.ModelProto.FromString(proto.SerializeToString()))
    _, reasons = run_passes(model, **options)
    result = ir.to_proto(model)
    assert_same_results(result, proto, source.feed(), tolerance)
    assert list(result.graph.output) == list(proto.graph.output)
    assert {node.op_identifier() for node in model.graph.all_nodes()} >= set(model.functions)
    assert all(value.uses() for value in model.graph.initializers.values())
    again = ir.from_proto(result)
    assert not run_passes(again, **options)[0]
    assert ir.to_proto(again) == result
    return model, reasons
