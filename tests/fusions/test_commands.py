"""`ortgdn fuse`, `inspect` and `verify`."""

import json
import sys

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ortgdn import cli
from support.folders import contents
from support.source_graphs import Source


@pytest.fixture
def ortgdn(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["ortgdn", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            cli.main()
        printed = capsys.readouterr()
        return stop.value.code or 0, printed.out, printed.err

    return run


@pytest.fixture
def write(tmp_path):
    def write(name, model=None, **form):
        path = tmp_path / f"{name}.onnx"
        ir.save(model or Source(**form).model(), path, external_data=f"{name}.onnx.data")
        return path

    return write


def test_fuse_prints_the_layers_and_verify_accepts_the_result(ortgdn, write, tmp_path):
    source, target = write("source", layers=2, masked=True), tmp_path / "fused.onnx"
    code, out, _ = ortgdn("fuse", source, target)
    assert code == 0
    assert out.count("k 2x16, v 6x24") == 2
    assert "2 of 2 layers fused" in out
    assert "ortgdn.register(" in out
    code, out, _ = ortgdn("verify", source, target, "--batch", 2, "--json")
    result = json.loads(out)
    assert (code, result["steps"], len(result["outputs"])) == (0, 13, 5)
    assert 0 < max(output["error"] for output in result["outputs"]) < 1e-4


@pytest.mark.parametrize(
    ("flags", "warns"),
    [([], False), (["--ops", "contrib"], True), (["--ops", "contrib", "--native-state"], False)],
)
def test_fuse_says_when_it_transposes_the_state(ortgdn, write, tmp_path, flags, warns):
    code, out, _ = ortgdn("fuse", write("source", layers=2), tmp_path / "fused.onnx", *flags)
    assert code == 0
    assert out.count("Layers 0, 1: the contrib ops transpose") == warns


def test_fuse_in_place_through_a_folder(ortgdn, write, tmp_path):
    original = write("original")
    folder = tmp_path / "in place"
    folder.mkdir()
    ir.save(Source().model(), folder / "decoder.onnx", external_data="decoder.onnx.data")
    assert ortgdn("fuse", folder, folder)[0] == 0
    files = contents(folder)
    assert set(map(str, files)) == {"decoder.onnx", "decoder.onnx.data"}
    code, out, _ = ortgdn("fuse", folder, folder, "--json")
    assert (code, json.loads(out)["layers"][0]["status"]) == (0, "already fused")
    assert contents(folder) == files
    assert ortgdn("verify", original, folder)[0] == 0


@pytest.mark.parametrize(
    ("target", "model"),
    [
        ("new/deep/fused.onnx", "new/deep/fused.onnx"),
        ("new", "new/model.onnx"),
        ("Qwen3.5-0.8B", "Qwen3.5-0.8B/model.onnx"),
    ],
)
def test_fuse_makes_missing_folders(ortgdn, write, tmp_path, target, model):
    source = write("source")
    assert ortgdn("fuse", source, tmp_path / target)[0] == 0
    assert ortgdn("verify", source, tmp_path / model)[0] == 0


def test_fuse_writes_nothing_without_a_layer_to_fuse(ortgdn, write, tmp_path):
    plain = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Neg(x) }'
    )
    for source, message in [
        (write("plain", ir.from_proto(plain)), "has no gated delta net layer"),
        (write("tiled", tiled_heads=True), "has no layer that can be fused"),
        (tmp_path / "missing.onnx", "is not a file"),
    ]:
        code, _, err = ortgdn("fuse", source, tmp_path / "out.onnx")
        assert (code, err.count("\n")) == (1, 1)
        assert message in err
    assert not list(tmp_path.glob("out*"))


def test_inspect_tells_why_and_prints_names_as_plain_text(ortgdn, write):
    model = Source("chunk", layers=2).model()
    a_log = next(node for node in model.graph if node.op_type == "Exp").inputs[0]
    a_log.name = "[red]\x1b[2J"
    model.graph.inputs.append(a_log)
    code, out, _ = ortgdn("inspect", write("model", model))
    assert code == 0
    assert r"Layer 0: declined: it depends on [red]\x1b[2J" in out
    assert "unrolled chunks" in out
    assert "would fuse" in out


def test_verify_carries_states_and_finds_a_difference_in_them(ortgdn, write):
    model = Source().model()
    present = model.graph.outputs[1]
    wrong = ir.node("Neg", [present])
    model.graph.append(wrong)
    name, present.name = present.name, "right"
    wrong.outputs[0].name, wrong.outputs[0].dtype = name, present.dtype
    model.graph.outputs[1] = wrong.outputs[0]
    code, out, _ = ortgdn("verify", write("a"), write("b", model), "--json")
    hidden = json.loads(out)["outputs"][0]
    assert code == 1
    assert hidden["step"] > 0
    assert hidden["error"] > 0.01


def test_verify_leaves_out_captured_updates(ortgdn, write, tmp_path):
    source = write("source")
    for ops in ("mixer", "contrib"):
        ortgdn("fuse", source, tmp_path / ops, "--ops", ops, "--capture", 8)
    code, out, _ = ortgdn("verify", tmp_path / "mixer", tmp_path / "contrib")
    assert code == 0
    assert "Not compared: state_update.0.conv_value, state_update.0.recurrent_capsule" in out


def test_verify_with_given_feeds(ortgdn, write, tmp_path):
    pair = write("epsilon"), write("bare", qk_norm="lp")
    assert ortgdn("verify", *pair)[0] == 0
    feeds = tmp_path / "feeds.npz"
    np.savez(feeds, **{"step0/in/inputs_embeds": Source().feed(scale=1e-4)["inputs_embeds"]})
    code, out, _ = ortgdn("verify", *pair, "--feeds", feeds)
    assert code == 1
    assert "do NOT agree" in out
    np.savez(feeds, **{"step0/in/input_embeds": np.zeros(3)})
    assert "no input of either model" in ortgdn("verify", *pair, "--feeds", feeds)[2]
    feeds.write_text("not an archive")
    assert "numpy.savez" in ortgdn("verify", *pair, "--feeds", feeds)[2]


def test_verify_names_the_model_that_does_not_run(ortgdn, write):
    code, _, err = ortgdn("verify", write("traced", recurrence="chunk"), write("b"), "--tokens", 70)
    assert code == 1
    assert "traced.onnx does not run on stock cpu kernels" in err


def test_verify_takes_a_model_whose_contrib_ops_the_optimiser_makes(ortgdn, write):
    silu = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> g (float[3] x) => (float[3] y)'
        "{ s = Sigmoid(x) y = Mul(x, s) }"
    )
    path = write("silu", ir.from_proto(silu))
    assert ortgdn("verify", path, path, "--library", "both")[0] == 0


def test_verify_says_when_a_model_needs_the_library(ortgdn, write, tmp_path):
    source, target = write("source"), tmp_path / "fused.onnx"
    ortgdn("fuse", source, target, "--device", "cuda")
    code, _, err = ortgdn("verify", target, source)
    assert code == 1
    assert "add --library both" in err
    assert ortgdn("verify", target, source, "--library", "both")[0] == 0
