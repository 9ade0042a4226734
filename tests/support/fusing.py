"""Fusing a model and comparing it with its source."""

from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir

from ortgdn.fusing.report import fuse_in_place
from ortgdn.passes import Options
from ortgdn.runtime import create_session
from ortgdn.verify.feeds import read_feeds
from ortgdn.verify.outputs import relative_error
from support.decoders import run


def fused(proto, **options):
    """The fused copy of a `ModelProto`, and the report."""
    model = ir.from_proto(proto)
    report = fuse_in_place(model, Options(**options))
    return ir.to_proto(model), report


def without_layers():
    return onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    )


def statuses(report):
    return [layer.status for layer in report.layers]


def nodes(model, *op_types):
    return [node for node in model.graph.all_nodes() if node.op_type in op_types]


def census(proto):
    return Counter(node.op_type for node in ir.from_proto(proto).graph.all_nodes())


def outputs(proto, feed, device="cpu", library=False):
    return run(create_session(proto.SerializeToString(), device, library=library), feed)


def assert_close(actual, expected, tolerance=1e-4):
    errors = {name: relative_error(actual[name], array) for name, array in expected.items()}
    assert max(errors.values()) <= tolerance, errors


def assert_same_results(result, source, feed, tolerance=1e-4):
    """On stock kernels and on the library's."""
    expected = outputs(source, feed)
    for library in (False, True):
        assert_close(outputs(result, feed, library=library), expected, tolerance)


def assert_same_interface(result, source):
    onnx.checker.check_model(result)
    assert list(result.graph.input) == list(source.graph.input)
    assert list(result.graph.output) == list(source.graph.output)


def assert_gives_the_recorded_outputs(session, folder):
    tolerance = 3e-2 if "fp16" in folder.name or "int4" in folder.name else 1e-4
    case = np.load(folder / "case.npz")
    for step, feed in enumerate(read_feeds(folder / "case.npz")):
        prefix = f"step{step}/out/"
        recorded = {key.removeprefix(prefix): case[key] for key in case if key.startswith(prefix)}
        assert_close(run(session, feed), recorded, tolerance)
