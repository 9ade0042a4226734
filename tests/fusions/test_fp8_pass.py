"""Products whose weights stock ops widen from FP8 become `Projection` nodes."""

import numpy as np
import onnx_ir as ir
import pytest

from ortgdn.fusions.projection import ProjectionPass
from ortgdn.graph import fp8
from ortgdn.graph.builder import Builder, typed
from ortgdn.graph.dtypes import FLOAT
from ortgdn.runtime import create_session
from ortgdn.schemas import CONTRIB_DOMAIN
from support.op_case import F16, TOLERANCE, assert_close
from support.op_products import FP8, FP8_ROW, FP8_TILE, projection_case

HALF = ir.DataType.FLOAT16


def product_model(case):
    """The case's products in stock ops."""
    build, outputs = Builder("model"), []
    x = typed(ir.Value(name="input"), HALF, case.inputs["input"].shape)
    for name in [name for name in ("weight_0", "weight_1") if name in case.inputs]:
        codes, scales = case.inputs[name], case.inputs[f"{name}_scales"]
        sharing = "tensor" if scales.size == 1 else "row" if scales.shape[1] == 1 else "tile"
        stored = build.weight(ir.tensor(codes)), build.weight(ir.tensor(scales))
        weights = fp8.widen(build, *stored, fp8.Tiling(sharing, codes.shape), HALF)
        y = build.op("FusedMatMul", x, weights, domain=CONTRIB_DOMAIN, transB=1)
        outputs.append(typed(y, HALF, [3, len(codes)]))
    imports = {"": 21, CONTRIB_DOMAIN: 1}
    graph = ir.Graph(
        [x], outputs, nodes=build.nodes, initializers=build.weights, opset_imports=imports, name="g"
    )
    return ir.Model(graph, ir_version=10)


@pytest.mark.parametrize("form", FP8, ids=str)
def test_the_node_and_its_fallback_compute_the_product(device, form):
    case = projection_case(F16, 3, 256, [384, 128], form)
    model = product_model(case)
    ProjectionPass(device=device)(model)
    [node] = model.graph
    assert node.attributes.get_string("fp8_scales") == form.fp8
    for library in (True, False):
        session = create_session(ir.to_proto(model).SerializeToString(), device, library=library)
        outputs = session.run(None, {"input": case.inputs["input"]})
        for (name, expected), actual in zip(case.expected.items(), outputs, strict=True):
            assert_close(actual, expected, TOLERANCE[F16], name)


def test_matrices_with_other_scales_get_nodes_of_their_own():
    model = product_model(projection_case(F16, 3, 256, [128, 128], [FP8_TILE, FP8_ROW]))
    ProjectionPass()(model)
    assert [node.attributes.get_string("fp8_scales") for node in model.graph] == ["tile", "row"]


def replace_input(op_type, index, values, dtype):
    def edit(model):
        node, build = next(n for n in model.graph if n.op_type == op_type), Builder("edit")
        node.replace_input_with(index, build.constant(values, dtype))
        node.prepend(build.nodes)

    return edit


def untranspose(model):
    del model.graph[-1].attributes["transB"]


LOOKALIKES = {
    "another factor": replace_input("DequantizeLinear", 1, 2, FLOAT),
    "other tiles": replace_input("Reshape", 1, [2, 256, 2, 64], ir.DataType.INT64),
    "scales that are not stored": replace_input("Mul", 1, np.ones((2, 1, 2, 1)), FLOAT),
    "a column for each output": untranspose,
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_stay(name):
    model = product_model(projection_case(F16, 3, 256, 256, FP8_TILE))
    LOOKALIKES[name](model)
    ProjectionPass()(model)
    assert model.graph[-1].op_type == "FusedMatMul"
