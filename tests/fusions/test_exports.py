"""Real exports, and this package's own."""

import contextlib
import json
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from onnx_ir.passes.common import RemoveUnusedNodesPass

import ortgdn
from ortgdn import compare, modelfile
from ortgdn.fusing.report import fuse_in_place
from ortgdn.passes import Options
from ortgdn.runtime import CUDA_PROVIDER, create_session
from support.checkpoints import random_checkpoint
from support.decoders import run
from support.folders import contents
from support.fusing import (
    assert_close,
    assert_gives_the_recorded_outputs,
    assert_same_results,
    census,
    fused,
    outputs,
    statuses,
)
from support.source_graphs import Source

WITH_CASES = [
    "dynamo_next_decode",
    "dynamo_q35_decode",
    "dynamo_q35_prefill_2l",
    "genai0132_cpu_fp32",
    "genai018_cpu_fp32",
    "genai018_cpu_int4",
    "genai018_cuda_fp16_gdn",
    "hf_q35_gen_decode",
    "hf_q35_gen_prefill",
    "hf_q35_multi_decode",
    "legacy_q35_decode",
    "mobius_default",
    "mobius_standard",
    "opset27_k2v2_expanded",
    "opset27_k2v2_ops",
]
OUR_OPS = {"GatedDeltaMixer", "CausalConvWithState", "GatedDeltaNet", "GatedRMSNorm"}


def fuse_folder(folder, target, **options):
    model = modelfile.load(folder)
    report = fuse_in_place(model, Options(**options))
    modelfile.save(model, target)
    return report


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
@pytest.mark.parametrize("name", WITH_CASES)
def test_export_fuses_and_gives_its_recorded_outputs(test_data, tmp_path, name, ops):
    folder, target = test_data / "exports" / name, tmp_path / "model.onnx"
    layers = json.loads((folder / "info.json").read_text())["linear_layers"]
    assert statuses(fuse_folder(folder, target, ops=ops)) == ["fused"] * layers
    left = {node.op_type for node in modelfile.load(target).graph.all_nodes()}
    assert not left & {"Conv", "Softplus", "Scan", "LinearAttention"}
    for library in (False, True):
        assert_gives_the_recorded_outputs(create_session(target, library=library), folder)

    before = contents(tmp_path)
    assert statuses(fuse_folder(target, target, ops=ops)) == ["already fused"] * layers
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["dynamo_next_decode", "hf_q35_multi_decode", "mobius_standard"])
def test_export_without_names_or_shapes(test_data, tmp_path, name):
    folder = test_data / "exports" / name
    model = modelfile.load(folder)
    for index, node in enumerate(model.graph):
        node.name = None
        node.metadata_props.clear()
        for position, value in enumerate(node.outputs):
            if value.name and not value.is_graph_output():
                value.name = f"v{index}_{position}"
                value.type = value.shape = None
    assert set(statuses(fuse_in_place(model, Options()))) == {"fused"}
    modelfile.save(model, tmp_path)
    assert_gives_the_recorded_outputs(create_session(tmp_path / "model.onnx"), folder)


def test_window_of_states_is_declined(test_data):
    report = fuse_in_place(modelfile.load(test_data / "exports/genai018_cpu_window"), Options())
    assert ["state_window" in layer.reason for layer in report.layers] == [True] * 3


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
def test_paged_export(test_data, ops):
    whole = modelfile.load(test_data / "exports/genai018_cuda_paged")
    assert statuses(fuse_in_place(whole.clone(), Options(ops=ops))) == ["fused"] * 3

    # Its attention needs CUDA, so run the layers before that.
    graph = whole.graph
    wanted = [value for value in graph.outputs if value.name.split(".")[1:2] in (["0"], ["2"])]
    graph.outputs.clear()
    graph.outputs.extend(wanted)
    RemoveUnusedNodesPass()(whole)
    ir.external_data.load_to_model(whole)
    source = ir.to_proto(whole)
    result, _ = fused(source, ops=ops)
    assert fused(result, ops=ops)[0] == result
    random = np.random.default_rng(0)
    feed = {}
    for value in graph.inputs:
        shape = [dim if isinstance(dim, int) else 2 for dim in value.shape]
        feed[value.name] = random.normal(0, 0.3, shape).astype(value.dtype.numpy())
    feed["input_ids"] = random.integers(200, size=9)
    feed["cumulative_sequence_lengths"] = np.int32([0, 4, 9])
    feed["state_update_capture_count"] = np.int32([3, 3])
    for active in (0, 1):
        feed["state_update_active"] = np.int32([active])
        assert outputs(source, feed)["state_update.2.recurrent_capsule"].any() == active
        assert_same_results(result, source, feed, 1e-2)


def test_static_unoptimised_qwen3_next():
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.Qwen3NextConfig(
        hidden_size=32,
        num_hidden_layers=1,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=16,
        linear_value_head_dim=32,
    )
    torch.manual_seed(3068)  # with these weights, a head cancels on the first huge trial
    layer = transformers.models.qwen3_next.modeling_qwen3_next.Qwen3NextGatedDeltaNet(config, 0)
    x = torch.randn(2, 12, 32, generator=torch.Generator().manual_seed(0))
    program = torch.onnx.export(layer.eval(), (x,), dynamo=True, optimize=False, verbose=False)
    result, report = fused(program.model_proto)
    assert statuses(report) == ["fused"], report
    assert_same_results(result, program.model_proto, {result.graph.input[0].name: x.numpy()})


def test_fused_trace_matches_transformers_at_130_tokens(test_data, tmp_path):
    fuse_folder(test_data / "exports/dynamo_q35_prefill_2l", tmp_path)
    recorded = np.load(test_data / "checkpoints/q35text_2l_k2v4_16x16/ref.npz")
    ids = recorded["ids"][:, :130].astype(np.int64)
    positions = np.tile(np.arange(130), (len(ids), 1))
    feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}
    actual = run(create_session(tmp_path / "model.onnx"), feed)
    assert_close(actual, {"logits": recorded["logits"][:, :130]})


@pytest.mark.parametrize("options", [{}, {"draft_tokens": 3, "quantize": "int4"}])
def test_own_contrib_export_fuses_to_mixers(tmp_path, options):
    random_checkpoint(tmp_path / "checkpoint")
    ortgdn.export(tmp_path / "checkpoint", tmp_path / "out", device="cpu", ops="contrib", **options)
    target = tmp_path / "fused.onnx"
    assert statuses(fuse_folder(tmp_path / "out", target, products=False)) == ["fused"] * 3
    result = compare(tmp_path / "out", target, batch=2, decode_steps=0)
    assert result.passed, result


@contextlib.contextmanager
def cuda_session(model, tmp_path):
    """A session in which our nodes must turn out to have run on CUDA."""
    options = ort.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    session = create_session(model, "cuda", options=options)
    yield session
    events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [event["args"] for event in events if "provider" in event.get("args", {})]
    assert {node["provider"] for node in nodes if node["op_name"] in OUR_OPS} == {CUDA_PROVIDER}


@pytest.mark.gpu
@pytest.mark.parametrize("ops", ["mixer", "contrib"])
@pytest.mark.parametrize(
    "name",
    ["genai018_cuda_fp16_gdn", "genai018_cpu_fp32", "dynamo_next_decode", "hf_q35_gen_prefill"],
)
def test_export_runs_on_cuda(test_data, tmp_path, name, ops):
    folder = test_data / "exports" / name
    fuse_folder(folder, tmp_path, ops=ops, device="cuda")
    with cuda_session(tmp_path / "model.onnx", tmp_path) as session:
        assert_gives_the_recorded_outputs(session, folder)


@pytest.mark.gpu
@pytest.mark.parametrize("ops", ["mixer", "contrib"])
def test_generated_model_runs_on_cuda(tmp_path, ops):
    source = Source(projections="interleaved", masked=True, layers=2)
    result, _ = fused(source.proto(), ops=ops, device="cuda")
    assert "Scan" not in census(result)
    with cuda_session(result.SerializeToString(), tmp_path) as session:
        assert_close(run(session, source.feed()), outputs(source.proto(), source.feed()))
