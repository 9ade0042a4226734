"""A run is killed before each of its file operations in turn, and nothing is lost."""

import itertools
import os
import shutil
import signal
import sys
import traceback

import onnxruntime as ort
import pytest

import ortgdn
from ortgdn import OrtgdnError, atomic, modelfile, scratch
from ortgdn.engine.execution import weight_files
from ortgdn.export import destination as export_destination
from ortgdn.folder import ModelFolder
from ortgdn.fusing import destination as fuse_destination
from support.folders import contents
from support.source_graphs import Source

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="forks"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
]

CHANGES = {"mkdir", "rename", "remove", "rmdir", "chmod", "chown", "utime", "symlink", "truncate"}


def die_at_operation(number, only=None):
    counter = itertools.count()

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        counts = event == only if only else writes or event.removeprefix("os.") in CHANGES
        if counts and next(counter) == number:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(hook)


def was_killed(child):
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def leave(action):
    """A child must not return into pytest."""
    try:
        action()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def killed(action, *moment):
    if child := os.fork():
        return was_killed(child)
    return leave(lambda: (die_at_operation(*moment), action()))


def link_tree(source, target):
    """The copy's files are the same files, as a model that was loaded from them requires."""
    shutil.rmtree(target, ignore_errors=True)
    shutil.copytree(source, target, copy_function=os.link)


def visible(root):
    """Without the hidden folders, and without those that are only empty."""
    found = contents(root).items()
    return {name: data for name, data in found if data is not True and "/." not in f"/{name}"}


@pytest.fixture
def kill_everywhere(tmp_path, monkeypatch):
    """Each child starts where the model is built and nothing is written yet."""
    monkeypatch.setattr(fuse_destination, "require_no_worse", lambda *_: None)  # only reads

    def run(action, root, target):
        before, states, parent = visible(root), [], os.getpid()
        link_tree(root, tmp_path / "start")

        def fork_and_stage(folder):
            for number in itertools.count():
                if not (child := os.fork()):
                    die_at_operation(number)
                    break
                if not was_killed(child):
                    link_tree(tmp_path / "start", root)
                    break
                left = visible(root)
                has_model = (target / "model.onnx").exists()
                if target.exists():
                    atomic.mend(target)
                states.append(visible(root))
                assert left == states[-1] or not has_model, "a model stood beside other files"
                with atomic.staging_for(target):
                    pass
                assert not list(root.rglob(".*"))
                link_tree(tmp_path / "start", root)
            return atomic.staging_for(folder)

        for module in (export_destination, fuse_destination):
            monkeypatch.setattr(module, "staging_for", fork_and_stage)
        try:
            action()
        finally:
            if os.getpid() != parent:
                os._exit(bool(sys.exception()))
        after = visible(root)
        assert after != before
        kept = states.count(before)
        assert states == [before] * kept + [after] * (len(states) - kept)
        assert 10 < kept < len(states)
        return before, after

    return run


@pytest.mark.parametrize("place", ["in place", "over an export", "new"])
def test_export(place, checkpoint, with_head, export, kill_everywhere, tmp_path):
    (root := tmp_path / "root").mkdir()
    source = checkpoint.rename(root / "checkpoint")
    target = source if place == "in place" else root / "models/out"
    if place == "over an export":  # with files to remove, to set aside and to leave
        export(target, with_head, quantize="int8")
        (target / "tokenizer_config.json").write_text('{"edited": true}')
        (target / "notes.txt").write_text("mine")
    before, after = kill_everywhere(lambda: export(target, source), root, target)
    users = [name for name in before if name.parts[0] == "checkpoint" or name.stem == "notes"]
    assert all(after[name] == before[name] for name in users)
    assert (b'{"edited": true}' in after.values()) == (place == "over an export")


@pytest.mark.parametrize("place", ["in place", "over a fused copy", "new"])
def test_fuse(place, export, kill_everywhere, tmp_path):
    source = export(tmp_path / "root/in", ops="contrib").folder
    target = source if place == "in place" else source.with_name("out")
    if place == "over a fused copy":
        ortgdn.fuse(source, target, products=False)
    kill_everywhere(lambda: ortgdn.fuse(source, target), source.parent, target)


@pytest.fixture
def torn(export, tmp_path):
    """A folder whose export was killed with the old model out and some new files in."""
    folder = export(tmp_path / "root/model", quantize="int8").folder
    before = contents(folder)
    assert killed(lambda: export(folder), len(before) + 4, "os.rename")
    assert not (folder / "model.onnx").exists()
    assert (folder / "model.onnx.data").exists()
    return folder, before


def test_mending_may_be_killed_too(torn, tmp_path):
    folder, before = torn
    link_tree(folder, tmp_path / "start")
    for number in itertools.count():
        if not killed(lambda: atomic.mend(folder), number):
            break
        with atomic.staging_for(folder):
            pass
        assert contents(folder) == before
        link_tree(tmp_path / "start", folder)
    assert number > len(before)


@pytest.mark.parametrize(
    "read",
    [ModelFolder.open, modelfile.load, lambda f: modelfile.load(f / "model.onnx"), ortgdn.fuse],
)
def test_any_reader_mends_the_folder_even_after_it_has_moved(read, torn):
    folder = torn[0].rename(torn[0].with_name("moved"))
    read(folder)
    assert contents(folder) == torn[1]


def test_mending_replaces_nothing_that_was_put_there_since(torn):
    folder, before = torn
    (folder / "model.onnx.data").write_bytes(b"restored by hand")
    with pytest.raises(OrtgdnError, match=r"model\.onnx\.data has changed.*\.ortgdn-.*old"):
        modelfile.load(folder)
    assert (folder / "model.onnx.data").read_bytes() == b"restored by hand"
    assert all(data in contents(folder).values() for data in before.values())


def test_a_model_that_another_user_left_is_pointed_out(torn, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: -1)
    with pytest.raises(OrtgdnError, match=r"may have left it in .*\.ortgdn-"):
        modelfile.load(torn[0])


@pytest.mark.parametrize("user", ["engine", "compare"])
def test_the_next_run_clears_the_temporary_folder(user, export, temporary, tmp_path, monkeypatch):
    folder = export(tmp_path / "model", ops="contrib").folder
    monkeypatch.setattr(weight_files, "_LARGEST_INLINE_BYTES", 1024)
    uses = {
        "engine": lambda: ortgdn.Engine(folder, threads=1),
        "compare": lambda: ortgdn.compare(Source().model(), Source().model()),
    }

    def has_weights():
        return any(file.is_file() and file.stat().st_size for file in temporary.rglob("*"))

    def dies_with_weights_there():
        make = ort.InferenceSession
        ort.InferenceSession = lambda *a, **k: (
            os.kill(os.getpid(), signal.SIGKILL) if has_weights() else make(*a, **k)
        )
        uses[user]()

    assert killed(dies_with_weights_there, -1)
    assert has_weights()
    with scratch.temporary_folder() as living:
        assert not has_weights()
        export(folder)
        assert living.is_dir()
    assert not list(temporary.iterdir())
