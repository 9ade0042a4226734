"""Each pass alone, and the pipeline that `fuse` runs."""

import logging
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortgdn
from ortgdn import passes
from support.fusing import assert_same_results, census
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


def test_the_manual_lists_the_passes_that_are_offered():
    manual = (Path(__file__).parents[2] / "docs/passes.md").read_text(encoding="utf-8")
    offered = {name for name in passes.__all__ if name.endswith("Pass")} - {"FusionPass"}
    assert set(re.findall(r"`(\w+Pass)\b", manual)) == offered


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


def test_a_model_can_go_back_and_forth_between_the_two_kinds_of_ops():
    source = Source()
    model = source.model()
    for ops in ("mixer", "contrib") * 3:
        passes.pipeline(ops=ops)(model)
    assert_same_results(ir.to_proto(model), ir.to_proto(source.model()), source.feed())
