"""Fused models in the hands of other tools."""

import os
import subprocess
import sys

import onnx
import onnx_ir as ir
import pytest
from onnx.reference import ReferenceEvaluator

from ortgdn import reference
from ortgdn.schemas import onnx_defs
from support.fusing import assert_close, assert_same_results, fused, outputs
from support.source_graphs import Source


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
