"""Each pass alone, and fused models in the hands of other tools."""

import logging
import os
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

import ortgdn
from ortgdn import passes, reference
from ortgdn.schemas import onnx_defs
from support.fusing import assert_close, assert_same_results, census, fused, outputs
from support.source_graphs import Source

ON_MIXERS = [
    passes.FoldQKNormPass(),
    passes.NativeStatePass(),
    passes.CapturePass(2),
    passes.ContribOpsPass(),
    passes.ProjectionPass(),
]


@pytest.mark.parametrize("step", ON_MIXERS, ids=lambda step: type(step).__name__)
def test_pass_works_alone_and_changes_nothing_the_second_time(step):
    model = Source(layers=2).model()
    first = passes.GatedDeltaMixerPass()
    assert first(model).modified
    assert not first(model).modified
    result = step(model)
    assert result.modified
    assert {finding.status for finding in result.findings} == {"fused"}
    once = ir.to_proto(model)
    assert not step(model).modified
    assert ir.to_proto(model) == once
    onnx.checker.check_model(once)


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
def test_pipeline_is_a_pass_that_settles(ops):
    model = Source().model()
    manager = ir.passes.PassManager([passes.pipeline(ops=ops, capture=2)], steps=2)
    assert manager(model).modified
    assert not manager(model).modified


def test_refusals_come_with_the_result_and_through_the_log(caplog):
    model = Source(tiled_heads=True).model()
    result = passes.pipeline()(model)
    assert not result.modified
    (refusal,) = result.refusals
    assert "not a gated delta net" in refusal.reason
    with caplog.at_level(logging.INFO, "ortgdn.passes"):
        ir.passes.Sequential(passes.GatedDeltaMixerPass())(model)
    assert caplog.messages == [str(refusal)]


def test_layer_between_projection_nodes():
    source = Source(layers=2)
    model = source.model()
    passes.ProjectionPass()(model)
    assert "MatMul" not in census(ir.to_proto(model))
    assert not passes.pipeline()(model).refusals
    assert census(ir.to_proto(model))["GatedDeltaMixer"] == 2
    assert_same_results(ir.to_proto(model), source.proto(), source.feed())


def test_example_runs_one_pass_in_a_sequential(tmp_path, monkeypatch):
    source, paths = Source(layers=2), [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    onnx.save(source.proto(), paths[0])
    monkeypatch.setattr(sys, "argv", ["one_pass.py", *map(str, paths)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/one_pass.py"))
    result = onnx.load(paths[1])
    assert census(result)["GatedDeltaMixer"] == 2
    assert_same_results(result, source.proto(), source.feed())


@pytest.mark.parametrize("options", [{}, {"capture": 2}, {"ops": "contrib"}])
@pytest.mark.parametrize("source", [Source(masked=True, layers=2), Source("chunk", conv="padded")])
def test_fused_model_survives_onnxslim(source, options):
    onnxslim = pytest.importorskip("onnxslim")
    slim = onnxslim.slim(fused(source.proto(), **options)[0])
    assert_same_results(slim, source.proto(), source.feed())


@pytest.mark.parametrize("options", [{}, {"products": False}, {"ops": "contrib"}])
def test_fused_model_runs_in_the_reference_evaluator(options):
    source = Source(layers=2)
    evaluator = ReferenceEvaluator(
        fused(source.proto(), **options)[0], new_ops=reference.onnx_ops()
    )
    actual = dict(zip(evaluator.output_names, evaluator.run(None, source.feed()), strict=True))
    assert_close(actual, outputs(source.proto(), source.feed()))


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
@pytest.mark.parametrize("weights", ["plain", "int4"])
def test_shape_inference_without_value_info(ops, weights):
    """`onnx` does not know `MatMulNBits`, so the layer's input then has no type."""
    onnx_defs.register()
    result, _ = fused(Source(weights=weights).proto(), ops=ops, products=False)
    del result.graph.value_info[:]
    graph = ir.from_proto(onnx.shape_inference.infer_shapes(result)).graph
    (last,) = (node for node in graph if node.op_type in ("GatedDeltaMixer", "GatedRMSNorm"))
    assert last.outputs[0].dtype == ir.DataType.FLOAT
    if weights == "plain":
        assert last.outputs[0].shape[-1] == 144


PLUGIN_SESSION = """
import sys, onnxruntime as ort, onnxruntime_ep_webgpu as plugin, ortgdn
ort.register_execution_provider_library("webgpu", plugin.get_library_path())
if not any(device.ep_name == plugin.get_ep_name() for device in ort.get_ep_devices()):
    sys.exit(77)
for device in (None, "cpu"):
    options = ortgdn.register(ort.SessionOptions(), device)
    try:
        ort.InferenceSession(sys.argv[1], options, providers=["CPUExecutionProvider"])
        print("registered")
    except Exception:
        print("stock")
"""


def test_library_keeps_out_of_a_plugin_providers_way(tmp_path):
    pytest.importorskip("onnxruntime_ep_webgpu")
    result, _ = fused(Source().proto())
    del result.functions[:]  # so that only the library can load it
    onnx.save(result, tmp_path / "model.onnx")
    command = [sys.executable, "-c", PLUGIN_SESSION, tmp_path / "model.onnx"]
    environment = os.environ | {"ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER": "1"}
    done = subprocess.run(command, capture_output=True, text=True, check=False, env=environment)
    if done.returncode == 77:
        pytest.skip("the WebGPU provider finds no device")
    assert done.stdout.split() == ["stock", "registered"], done.stderr


def test_fuse_takes_a_path(tmp_path):
    source = Source()
    ir.save(source.model(), tmp_path / "a.onnx", external_data="a.data")
    model = ortgdn.fuse(tmp_path / "a.onnx")
    assert ortgdn.compare(source.proto(), model).passed
    report = ortgdn.fuse(str(tmp_path / "a.onnx"), tmp_path / "b.onnx", ops="contrib")
    assert report.written == tmp_path / "b.onnx"
    assert (
        np.max([x.error for x in ortgdn.compare(tmp_path / "a.onnx", report.written).outputs])
        < 1e-4
    )
