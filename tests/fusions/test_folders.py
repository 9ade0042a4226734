"""Fusing whole folders, in place and not."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortgdn
from ortgdn import OrtgdnError, compare, modelfile
from ortgdn.library import FILE_NAME
from support.checkpoints import random_checkpoint
from support.folders import contents
from support.fusing import without_layers
from support.genai import needs_genai
from support.source_graphs import Source
from support.systems import HAS_LINKS, needs_links


def read(file):
    return json.loads(file.read_text())


def session_options(folder, part="decoder"):
    return read(folder / "genai_config.json")["model"][part]["session_options"]


@pytest.fixture
def folder(tmp_path):
    """A multimodal model's folder, as the GenAI builder lays it out."""
    folder = tmp_path / "in"
    (folder / "extra").mkdir(parents=True)
    ir.save(Source().model(), folder / "text.onnx", external_data="text.onnx.data")
    ir.save(Source(tiled_heads=True).model(), folder / "vision.onnx", external_data="vision.data")
    decoder = {"filename": "text.onnx", "session_options": {"provider_options": []}}
    config = {"model": {"decoder": decoder, "vision": {"filename": "vision.onnx"}}}
    (folder / "genai_config.json").write_text(json.dumps(config), encoding="utf-16")
    (folder / "tokenizer.json").write_text("{}")
    (folder / "extra/notes.txt").write_text("kept")
    return folder


def test_whole_folder(folder):
    before, out = contents(folder), folder.parent / "out"
    for _ in range(2):
        assert ortgdn.fuse(folder, out).written == out / "text.onnx"
    after = contents(out)
    assert after.keys() == before.keys() | {Path(FILE_NAME)}
    changed = {str(name) for name in before if before[name] != after[name]}
    assert changed == {"text.onnx", "text.onnx.data", "genai_config.json"}
    assert session_options(out)["custom_ops_library"] == FILE_NAME
    assert session_options(out, "vision") == {"provider_options": []}
    assert compare(folder, out).passed
    assert contents(folder) == before
    assert sorted(file.name for file in folder.parent.iterdir()) == ["in", "out"]


def test_target_inside_the_source(folder):
    for _ in range(2):
        ortgdn.fuse(folder, folder / "fused")
    assert not (folder / "fused/fused").exists()
    assert compare(folder, folder / "fused").passed


def test_decoder_among_models_without_a_config(folder):
    (folder / "genai_config.json").unlink()
    with pytest.raises(OrtgdnError, match="name the model file"):
        ortgdn.fuse(folder, folder.parent / "out")
    onnx.save(without_layers(), folder / "vision.onnx")
    assert ortgdn.fuse(folder, folder.parent / "out").written.name == "text.onnx"


@pytest.mark.parametrize("name", ["tokenizer.json", "chat_template.jinja", "extra/notes.txt"])
def test_another_models_folder_is_refused(folder, name):
    out = folder.parent / "out"
    (out / "extra").mkdir(parents=True)
    (out / name).write_text("theirs")
    with pytest.raises(OrtgdnError, match="another model's"):
        ortgdn.fuse(folder, out)
    assert contents(out) == {Path("extra"): True, Path(name): b"theirs"}


@pytest.mark.parametrize("decoder", [None, {"session_options": {"log_id": None}}])
def test_nulls_in_the_config_are_kept(folder, decoder):
    (folder / "text.onnx").rename(folder / "model.onnx")
    config = {"model": {"decoder": decoder}, "search": None}
    (folder / "genai_config.json").write_text(json.dumps(config))
    ortgdn.fuse(folder, folder)
    assert read(folder / "genai_config.json")["search"] is None
    assert session_options(folder)["custom_ops_library"] == FILE_NAME
    assert ("log_id" in session_options(folder)) == bool(decoder)


def test_config_of_another_provider_is_left_alone(folder):
    decoder = {"filename": "text.onnx", "session_options": {"provider_options": [{"webgpu": {}}]}}
    (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": decoder}}))
    with pytest.warns(UserWarning, match="no kernels for webgpu"):
        ortgdn.fuse(folder, folder)
    assert session_options(folder) == decoder["session_options"]


@pytest.mark.parametrize("target", ["in", "in/text.onnx", "out"])
@pytest.mark.parametrize("name", ["backup.onnx", "text.bak"])
def test_copy_beside_the_model_keeps_its_weights(folder, name, target):
    shutil.copy(folder / "text.onnx", folder / name)
    source = folder / "text.onnx" if target.endswith(".onnx") else folder
    for _ in range(2):
        out = ortgdn.fuse(source, folder.parent / target).written.parent
    assert len(list(out.glob("text*.data"))) == 2
    assert compare(Source().proto(), out / name).passed
    assert compare(Source().proto(), out).passed
    assert session_options(out)["custom_ops_library"] == FILE_NAME


@pytest.mark.parametrize(
    ("name", "location"),
    [
        ("../up.onnx", "in/text.onnx.data"),
        ("../UP.ONNX", "In\\Text.onnx.DATA"),
        ("b", "./TEXT.onnx.data"),
        pytest.param("b", "link", marks=needs_links),
    ],
)
def test_copy_that_names_the_weights_another_way_keeps_them(folder, name, location):
    if HAS_LINKS:
        (folder / "link").symlink_to("text.onnx.data")
    copy = onnx.load(folder / "text.onnx", load_external_data=False)
    for entry in (entry for tensor in copy.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    (folder / name).write_bytes(copy.SerializeToString())
    before = (folder / "text.onnx.data").read_bytes()
    ortgdn.fuse(folder, folder)
    assert (folder / "text.onnx.data").read_bytes() == before
    assert compare(Source().proto(), folder).passed


def test_lone_file_replaces_only_its_own_models_decoder(folder):
    other = shutil.copytree(folder, folder.parent / "other")
    ortgdn.fuse(folder / "text.onnx", other / "text.onnx")
    assert session_options(other)["custom_ops_library"] == FILE_NAME
    (other / "tokenizer.json").write_text("theirs")
    before = contents(other)
    with pytest.raises(OrtgdnError, match="another model's tokenizer"):
        ortgdn.fuse(folder / "text.onnx", other / "text.onnx")
    assert contents(other) == before


def test_own_export_gains_capture_in_place(tmp_path):
    random_checkpoint(tmp_path / "checkpoint", num_hidden_layers=8)
    out = tmp_path / "out"
    ortgdn.export(tmp_path / "checkpoint", out, device="cpu", ops="contrib", check=False)
    shutil.copytree(out, tmp_path / "before")
    ortgdn.fuse(out, out, capture=4)
    assert read(out / "ortgdn.json") == read(tmp_path / "before/ortgdn.json") | {"ops": "mixer"}
    names = [value.name for value in modelfile.load(out).graph.outputs]
    numbers = [int(name.split(".")[1]) for name in names if name.endswith("conv_value")]
    assert numbers == [0, 1, 2, 4, 5, 6]
    assert compare(tmp_path / "before", out).passed


@needs_genai
@pytest.mark.parametrize("name", ["genai018_cpu_fp32", "genai018_cpu_int4"])
def test_fused_genai_folder_generates_its_sources_tokens(test_data, tmp_path, name):
    import onnxruntime_genai as og

    def generate(folder):
        model = og.Model(str(folder))
        params = og.GeneratorParams(model)
        params.set_search_options(max_length=60, min_length=60, do_sample=False)
        generator = og.Generator(model, params)
        generator.append_tokens(list(range(10, 50)))
        while not generator.is_done():
            generator.generate_next_token()
        return generator.get_sequence(0)

    source = test_data / "exports" / name
    ortgdn.fuse(source, tmp_path / "out")
    model = modelfile.load(tmp_path / "out")
    model.functions.clear()  # so that only the library can run it
    modelfile.save(model, tmp_path / "out")
    np.testing.assert_array_equal(generate(tmp_path / "out"), generate(source))


@needs_genai
def test_example_fuses_and_runs_a_genai_folder(test_data, tmp_path, monkeypatch, capsys):
    folders = test_data / "exports/genai018_cpu_fp32", tmp_path / "out"
    monkeypatch.setattr(sys, "argv", ["fuse_genai_folder.py", *map(str, folders)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/fuse_genai_folder.py"))
    assert "32 of 32 tokens are the same" in capsys.readouterr().out
