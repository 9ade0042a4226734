"""What happens to a running engine when its files change."""

import gc
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import ortgdn
from ortgdn import OrtgdnError, modelfile
from ortgdn.engine.execution import session
from ortgdn.modelfile import in_use
from ortgdn.modelfile.in_use import room_beside_weights
from support.systems import WINDOWS, needs_posix, needs_windows

PROMPT = list(range(100))


@pytest.fixture
def data(export, tmp_path):
    return export(tmp_path / "model").folder / "model.onnx.data"


def tokens(generator):
    return generator.generate(PROMPT, max_new_tokens=8, stop_tokens=()).results[0].tokens


def overwrite(file):
    np.negative(np.fromfile(file, "f")).tofile(file)


def overwrite_and_keep_the_time(file):
    before = file.stat()
    overwrite(file)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def overwrite_under_another_name(file):
    overwrite(file.rename(file.with_name("moved")))


@needs_posix
@pytest.mark.parametrize(
    "change",
    [
        overwrite,
        overwrite_and_keep_the_time,
        overwrite_under_another_name,
        lambda file: os.truncate(file, 0),
    ],
)
def test_overwritten_weights_are_an_error(change, data):
    generator = ortgdn.Generator(data.parent, threads=1)
    tokens(generator)
    change(data)
    for _ in range(2):
        with pytest.raises(OrtgdnError, match=r"model\.onnx\.data was overwritten"):
            tokens(generator)
    assert generator.engine.statistics().checkpoints == 0


@needs_windows
@pytest.mark.parametrize(
    "change", [overwrite, overwrite_under_another_name, lambda f: f.write_bytes(b"")]
)
def test_windows_refuses_the_writer(change, data):
    generator = ortgdn.Generator(data.parent, threads=1, prefix_cache=False)
    expected = tokens(generator)
    with pytest.raises(PermissionError):
        change(data)
    assert tokens(generator) == expected


@needs_posix
def test_a_step_during_which_they_change_gives_no_token(data, monkeypatch):
    monkeypatch.setattr(in_use._WatchedFile, "hold_writers", lambda _: None)  # as without leases
    engine = ortgdn.Engine(data.parent, threads=1)
    request, run = engine.add(PROMPT), session.ort.InferenceSession.run_with_iobinding
    monkeypatch.setattr(
        session.ort.InferenceSession, "run_with_iobinding", lambda *a: (overwrite(data), run(*a))
    )
    with pytest.raises(OrtgdnError, match="was overwritten"):
        engine.step()
    assert not request.new_tokens
    assert engine.statistics().checkpoints == 0


@pytest.mark.skipif(sys.platform != "linux", reason="needs file leases")
def test_a_copy_that_starts_during_a_step_does_not_kill_the_process(data):
    script = """
import os, sys, threading, onnxruntime as ort, ortgdn
generator, run = ortgdn.Generator(sys.argv[1], threads=1), ort.InferenceSession.run_with_iobinding
writer = threading.Thread(target=lambda: open(sys.argv[2], "wb").close())
def run_beside_a_writer(*arguments):
    if not writer.ident:
        writer.start()
        writer.join(0.2)
    run(*arguments)
ort.InferenceSession.run_with_iobinding = run_beside_a_writer
try:
    generator.generate("a", stop_tokens=())
except ortgdn.OrtgdnError as error:
    print(error)
"""
    said = subprocess.check_output([sys.executable, "-c", script, data.parent, data], text=True)
    assert "was overwritten" in said


def test_new_files_in_their_place_are_harmless(data, export):
    generator = ortgdn.Generator(data.parent, threads=1, prefix_cache=False)
    expected = tokens(generator)
    for change in (
        lambda: data.chmod(0o600),
        lambda: os.link(data, data.parent.with_name("link")),
        lambda: export(data.parent, quantize="int4"),
        lambda: overwrite(data),
        lambda: shutil.rmtree(data.parent, ignore_errors=WINDOWS),
    ):
        change()
        assert tokens(generator) == expected


def test_replaced_weights_go_once_nobody_uses_them(data, export):
    generator = ortgdn.Generator(data.parent, threads=1)
    export(data.parent, quantize="int4")
    del generator
    gc.collect()
    ortgdn.Engine(data.parent, threads=1)
    assert not list(data.parent.glob(".*"))


def test_an_export_that_ends_while_the_engine_loads_is_an_error(data, export, monkeypatch):
    load = modelfile.load

    def load_and_replace(path):
        monkeypatch.setattr(modelfile, "load", load)
        model = load(path)
        export(data.parent, dtype="fp16")
        return model

    monkeypatch.setattr(modelfile, "load", load_and_replace)
    with pytest.raises(OrtgdnError, match="has changed since"):
        ortgdn.Engine(data.parent, threads=1)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_pools_leave_room_for_the_mapped_weights(data, monkeypatch):
    monkeypatch.setattr(in_use, "_watched", in_use.weakref.WeakSet())  # other tests' engines
    size, sizes = data.stat().st_size, []
    for free in (20 * size, 2 * size, size):
        monkeypatch.setattr(in_use, "free_memory", lambda free=free: free)
        engine = ortgdn.Engine(data.parent, threads=1)
        sizes.append(engine.statistics().blocks)
        assert free // 8 <= room_beside_weights() < free - 0.8 * size
    assert sizes[0] > sizes[1] > sizes[2]
