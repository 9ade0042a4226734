"""What Windows and macOS make harder: open files, names' case, other drives, and no `fork`."""

import gc
import itertools
import os
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import onnxruntime as ort
import pytest

import ortgdn
from ortgdn import OrtgdnError, atomic, modelfile
from ortgdn.engine.execution import weight_files
from support.folders import contents
from support.systems import needs_windows


@pytest.fixture
def folder(export, tmp_path):
    return export(tmp_path / "mödel 模型", ops="contrib").folder


def tokens(folder):
    generator = ortgdn.Generator(folder, threads=1, kv_tokens=512)
    return generator.generate("abc", max_new_tokens=8, stop_tokens=()).results[0].tokens


def before_each_rename(monkeypatch, action):
    replace = Path.replace
    monkeypatch.setattr(Path, "replace", lambda *ends: (action(), replace(*ends))[1])


def test_what_a_kill_leaves_before_any_rename_is_mended(folder, export, tmp_path, monkeypatch):
    before, copies = contents(folder), []

    def copy():
        target = tmp_path / f"killed {len(copies)}"
        copies.append(shutil.copytree(folder, target, ignore=shutil.ignore_patterns("lock")))

    with monkeypatch.context() as patch:
        before_each_rename(patch, copy)
        export(folder, quantize="int8")
    assert sum(not (each / "model.onnx").exists() for each in copies) > len(before)
    for each in copies:
        with atomic.staging_for(each):
            pass
        assert contents(each) == before


def test_ctrl_c_before_any_rename_changes_nothing(tmp_path, monkeypatch):
    names = [Path("data"), Path("in/side"), Path("model")]

    def write(text):
        with atomic.staging_for(tmp_path) as staging:
            (staging / "in").mkdir()
            for name in names:
                (staging / name).write_bytes(text)
            atomic.publish(staging, tmp_path, names)

    write(b"old")
    before = contents(tmp_path)
    for moment in range(1 + 2 * len(names)):  # the journal is renamed too
        count = itertools.count(moment, -1)

        def interrupt(count=count):
            if next(count) == 0:
                raise KeyboardInterrupt

        with monkeypatch.context() as patch:
            before_each_rename(patch, interrupt)
            with pytest.raises(KeyboardInterrupt):
                write(b"new")
        assert contents(tmp_path) == before


@pytest.mark.parametrize("command", ["export", "fuse", "save"])
def test_no_file_is_in_use_when_it_is_moved(command, folder, export, tmp_path, monkeypatch):
    """Windows would refuse, and Wine lets some of it pass."""

    def sessions():
        return sum(type(each) is ort.InferenceSession for each in gc.get_objects())

    def save():
        modelfile.save(ortgdn.fuse(folder), folder)

    gc.collect()
    others, seen, replace = sessions(), [], Path.replace
    monkeypatch.setattr(
        Path, "replace", lambda *ends: (seen or seen.append(sessions()), replace(*ends))[1]
    )
    {
        "export": lambda: export(tmp_path / "new", check=True),
        "fuse": lambda: ortgdn.fuse(folder, folder),
        "save": save,
    }[command]()
    assert seen == [others]
    assert not list(tmp_path.rglob(".*"))


@needs_windows
@pytest.mark.parametrize("name", ["model.onnx", "model.onnx.data", "tokenizer.json"])
def test_a_file_that_another_program_holds_changes_nothing(name, folder, export, monkeypatch):
    monkeypatch.setattr(atomic, "_PAUSES_FOR_A_SCANNER", ())
    before = contents(folder)
    with (folder / name).open("rb"), pytest.raises(OrtgdnError, match="nothing was changed"):
        export(folder, quantize="int8")
    assert contents(folder) == before


@needs_windows
def test_a_file_that_is_held_for_a_moment_is_waited_for(folder, export, monkeypatch):
    with (folder / "model.onnx").open("rb") as held:
        monkeypatch.setattr(atomic, "time", SimpleNamespace(sleep=lambda _: held.close()))
        export(folder)
        assert held.closed


def test_read_only_files_are_replaced_without_a_trace(folder, export):
    for file in folder.iterdir():
        file.chmod(stat.S_IREAD)
    before = contents(folder)
    export(folder, quantize="int8")
    assert contents(folder).keys() == before.keys()
    assert contents(folder) != before
    assert not (folder / "model.onnx").stat().st_mode & stat.S_IWRITE


def test_a_model_is_not_saved_over_its_data_in_another_case(folder):
    shouted = folder / "MODEL.ONNX.DATA"
    if not shouted.exists():  # as near as this file system comes to one file under both names
        os.link(folder / "model.onnx.data", shouted)
    before = contents(folder)
    with pytest.raises(OrtgdnError, match="part of the model that was read"):
        ortgdn.fuse(folder / "model.onnx", shouted)
    assert contents(folder) == before


def test_a_target_in_another_case_leaves_a_whole_model(folder):
    expected = tokens(folder)
    ortgdn.fuse(folder, target := folder.with_name("MöDEL 模型"))
    ortgdn.fuse(folder / "model.onnx", target / "Model.onnx")
    assert tokens(folder) == tokens(target) == expected
    assert ortgdn.compare(folder, target / "Model.onnx").passed


@pytest.mark.parametrize("drive", ["same", pytest.param("another", marks=needs_windows)])
def test_rewritten_weights_leave_no_temporary_file(drive, folder, temporary, monkeypatch):
    expected = tokens(folder)
    if drive == "another":  # to Python and to the runtime, this spelling is a drive of its own
        monkeypatch.setattr("tempfile.tempdir", f"\\\\?\\{temporary}")
    monkeypatch.setattr(weight_files, "_LARGEST_INLINE_BYTES", 1024)
    generator = ortgdn.Generator(folder, threads=1, kv_tokens=512)
    assert not list(temporary.iterdir())
    assert generator.generate("abc", max_new_tokens=8, stop_tokens=()).results[0].tokens == expected
