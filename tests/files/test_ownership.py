"""Only what is provably ours is deleted or overwritten, and private files stay private."""

import json
import os
import shutil
import stat
from pathlib import Path

import onnx
import onnx_ir as ir
import pytest

import ortgdn
from ortgdn import OrtgdnError, atomic, modelfile, scratch
from ortgdn.fusing import fuse as fusing
from support.checkpoints import edit_json
from support.folders import contents
from support.fusing import without_layers
from support.systems import HAS_LINKS, needs_links, needs_posix


def weights(path):
    tensors = modelfile.load(path).graph.initializers
    return {name: value.const_value.tobytes() for name, value in tensors.items()}


def modes(folder):
    return {file.name: stat.S_IMODE(file.stat().st_mode) for file in folder.iterdir()}


def test_folders_named_like_ours_are_left(export, temporary, tmp_path):
    names = [".ortgdn-cache", ".ortgdn-", ".ortgdn-k3x_9qzv", f".ortgdn-{'0' * 16}-{'0' * 12}"]
    folder = export(tmp_path / "work/model", ops="contrib").folder
    for place in (folder, folder.parent, tmp_path, temporary):
        for name in names:
            (place / name / "new").mkdir(parents=True)
            (place / name / "lock").write_text("mine")
    with scratch.held_folder(tmp_path) as ours:
        (ours / "new").mkdir()
    if HAS_LINKS:
        (temporary / ours.name).symlink_to(temporary / names[0])
    ours.rename(tmp_path / f"{ours.name}-kept")
    before = {name: data for name, data in contents(tmp_path).items() if ".ortgdn" in str(name)}
    ortgdn.fuse(folder, folder)
    export(folder)
    ortgdn.Engine(folder, threads=1)
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    "outside", ["../secret", pytest.param("link/secret", marks=needs_links), "{tmp}/secret"]
)
def test_a_journal_moves_nothing_outside_its_folder(outside, export, tmp_path):
    folder = export(tmp_path / "download").folder
    if HAS_LINKS:
        (folder / "link").symlink_to(tmp_path)
    with scratch.held_folder(folder) as hidden:
        (hidden / "file").write_text("planted")
        moves = [[outside.format(tmp=tmp_path), f"{hidden.name}/file", []], ["a", "b", []]]
        (hidden / scratch.JOURNAL).write_text(json.dumps(moves))
    with pytest.raises(OrtgdnError, match="outside the folder"):
        modelfile.load(folder)
    assert not (tmp_path / "secret").exists()


def test_two_runs_do_not_mix_their_files(tmp_path, monkeypatch):
    names, replace, refusals = [Path("data"), Path("model")], Path.replace, []

    def move(source, target):
        if source == first / "model":
            with pytest.raises(OrtgdnError, match="another run") as refusal:
                atomic.publish(second, tmp_path, names)
            refusals.append(refusal)
        return replace(source, target)

    with atomic.staging_for(tmp_path) as first, atomic.staging_for(tmp_path) as second:
        for name in names:
            (first / name).write_text("first")
            (second / name).write_text("second")
        monkeypatch.setattr(Path, "replace", move)
        atomic.publish(first, tmp_path, names)
    assert refusals
    assert contents(tmp_path) == dict.fromkeys(names, b"first")


@pytest.mark.parametrize("name", ["model.onnx", "mtp.onnx"])
@pytest.mark.parametrize("again", [{}, {"mtp": False}], ids=str)
def test_a_backup_beside_an_export_keeps_its_weights(name, again, with_head, export, tmp_path):
    folder = export(tmp_path / "out", with_head, quantize="int4").folder
    before = weights(backup := shutil.copy(folder / name, folder / "backup"))
    for _ in range(2):
        notes = export(folder, with_head, **again).notes
    assert weights(backup) == before
    assert weights(folder) == weights(export(tmp_path / "fresh", with_head, **again).folder)
    assert (folder / "mtp.onnx").exists() == (not again)
    numbered = [file.name for file in folder.glob("*.1.data")]
    assert numbered == ([] if again and name == "mtp.onnx" else [f"{name}.1.data"])
    assert all(each in " ".join(notes) for each in numbered)


def test_a_data_file_that_no_model_names_is_kept(export, tmp_path):
    source = export(tmp_path / "in", ops="contrib").folder
    for name, write in (("a", export), ("b", lambda folder: ortgdn.fuse(source, folder))):
        (folder := tmp_path / name).mkdir()
        (folder / "model.onnx.data").write_text("mine")
        write(folder)
        assert (folder / "model.onnx.data").read_text() == "mine"
        assert weights(folder)


def test_an_exports_head_goes_and_a_users_stays(with_head, export, tmp_path):
    folder = export(tmp_path / "out", with_head).folder
    onnx.save(without_layers(), folder / "dflash.onnx")
    (folder / "dflash.onnx.data").write_text("mine")
    export(folder)
    assert not list(folder.glob("mtp*"))
    assert len(list(folder.glob("dflash*"))) == 2
    (folder / "dflash.onnx").rename(folder / "mtp.onnx")
    with pytest.raises(OrtgdnError, match=r"another model's mtp\.onnx"):
        export(folder, with_head)


def test_a_users_settings_outlast_an_export(checkpoint, export, tmp_path):
    (checkpoint / "chat_template.jinja").write_text("the checkpoint's")
    folder = export(tmp_path / "out").folder
    (folder / "generation_config.json").write_text('{"added": 1}')
    for edit in ("first", "second"):
        (folder / "chat_template.jinja").write_text(edit)
        notes = " ".join(export(folder).notes)
    texts = [file.read_text() for file in sorted(folder.glob("chat_template*"))]
    assert texts == ["the checkpoint's", "first", "second"]
    assert (folder / "generation_config.json").read_text() == '{"added": 1}'
    assert "chat_template.jinja.2.bak" in notes
    assert "kept generation_config.json" in notes


def test_an_edited_config_outlasts_fusing_again(export, tmp_path):
    source, out = export(tmp_path / "in", ops="contrib").folder, tmp_path / "out"
    ortgdn.fuse(source, out)
    edit_json(out / "genai_config.json", search={"top_k": 3})
    edited = (out / "genai_config.json").read_bytes()
    with pytest.warns(UserWarning, match="kept the earlier genai_config"):
        ortgdn.fuse(source, out)
    assert [file.read_bytes() for file in out.glob("*.bak")] == [edited]


def test_a_checkpoint_that_is_saved_again_meanwhile_is_not_mixed(checkpoint, export, tmp_path):
    def save_again(*_):
        shutil.copy(checkpoint / "model.safetensors", tmp_path / "newer")
        (tmp_path / "newer").replace(checkpoint / "model.safetensors")

    with pytest.raises(OrtgdnError, match=r"model\.safetensors has changed since"):
        export(tmp_path / "out", progress=save_again)
    assert not (tmp_path / "out").exists()


def test_a_manifest_without_digests_proves_nothing(checkpoint, export, tmp_path):
    folder = export(tmp_path / "out").folder
    edit_json(folder / "ortgdn.json", sha256=None)
    (folder / "chat_template.jinja").write_text("whose?")
    export(folder)
    assert [file.name for file in folder.glob("*.bak")] == ["chat_template.jinja.1.bak"]
    assert not (folder / "chat_template.jinja").exists()
    (folder / "ortgdn.json").write_text('{"my": "options"}')
    with pytest.raises(OrtgdnError, match="another model's"):
        export(folder)


@needs_posix
@pytest.mark.parametrize("command", ["export", "fuse", "save"])
def test_replaced_files_keep_their_permissions(command, export, tmp_path):
    folder = export(tmp_path / "out", ops="contrib").folder
    owner = (1, 2) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for file, mode in zip(sorted(folder.iterdir()), [0o664, 0o755, 0o640, 0o400] * 2, strict=False):
        file.chmod(mode)
        os.chown(file, *owner)
    before, data = modes(folder), (folder / "model.onnx.data").stat()
    {
        "export": lambda: export(folder),
        "fuse": lambda: ortgdn.fuse(folder, folder),
        "save": lambda: modelfile.save(modelfile.load(folder), folder),
    }[command]()
    assert modes(folder) == before
    assert {(file.stat().st_uid, file.stat().st_gid) for file in folder.iterdir()} == {owner}
    assert (folder / "model.onnx.data").stat().st_mtime_ns > data.st_mtime_ns


@needs_posix
def test_private_weights_stay_private_under_a_new_name(export, tmp_path):
    folder = export(tmp_path / "in", ops="contrib").folder
    shutil.copy(folder / "model.onnx", folder / "backup.onnx")
    for name in ("model.onnx.data", "tokenizer.json"):
        (folder / name).chmod(0o600)
    copy = modes(ortgdn.fuse(folder, tmp_path / "out").written.parent)
    assert {copy[name] for name in ("model.onnx.data", "model.onnx.1.data", "tokenizer.json")} == {
        0o600
    }
    export(folder)
    assert modes(folder)["model.onnx.1.data"] == 0o600


def test_weights_that_were_replaced_since_loading_are_not_saved(export, tmp_path):
    folder = export(tmp_path / "in", quantize="int8").folder
    model = modelfile.load(folder)
    export(folder)
    with pytest.raises(OrtgdnError, match="has changed since"):
        modelfile.save(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("fault", ["load", "run", "fall back"])
def test_fuse_keeps_a_working_model_from_a_faulty_pass(fault, export, tmp_path, monkeypatch):
    folder, fuse = export(tmp_path / "in", ops="contrib").folder, fusing.fuse_in_place

    def faulty(model, *arguments):
        report = fuse(model, *arguments)
        node = next(node for node in model.graph if node.op_type == "GatedDeltaMixer")
        if fault == "load":
            node.op_type = "NoSuchOp"
        elif fault == "fall back":
            model.functions.clear()
        else:
            [conv] = [x for x in node.inputs if x and x.is_graph_input() and "conv" in x.name]
            conv.shape = ir.Shape([conv.shape[0], 5, 3])
        return report

    monkeypatch.setattr(fusing, "fuse_in_place", faulty)
    before = contents(tmp_path)
    problem = "without the library" if fault == "fall back" else f"with the.* does not {fault}"
    with pytest.raises(OrtgdnError, match=f"works, but {problem}"):
        ortgdn.fuse(folder, folder)
    assert contents(tmp_path) == before
