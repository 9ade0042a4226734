"""What an export writes, and that it loses nothing when it fails."""

import json
import shutil
import subprocess
import sys

import pytest

import ortgdn
from ortgdn.export import check
from ortgdn.export.matrix import StreamedTensor
from support.checkpoints import edit_json, random_checkpoint
from support.folders import contents


def test_exporting_again_replaces_only_the_export(checkpoint, tmp_path):
    folder = tmp_path / "modèle à exporter"
    (checkpoint / "chat_template.jinja").write_text("{{ messages[0].content }}")
    ortgdn.export(checkpoint, folder, device="cpu")
    (folder / "notes.txt").write_text("mine")
    first = contents(folder)
    ortgdn.export(checkpoint, folder, device="cpu")
    assert contents(folder) == first

    (checkpoint / "chat_template.jinja").unlink()
    ortgdn.export(checkpoint, folder, device="cpu", quantize="int4")
    assert ortgdn.Generator(folder / "model.onnx").tokenizer.template is None
    assert (folder / "notes.txt").read_text() == "mine"


def test_exporting_into_the_checkpoint_keeps_it(checkpoint):
    before = contents(checkpoint)
    for _ in range(2):
        ortgdn.export(checkpoint, checkpoint, device="cpu")
    assert before.items() < contents(checkpoint).items()


@pytest.mark.parametrize("earlier", [False, True])
def test_an_interrupt_leaves_what_was_there(checkpoint, tmp_path, earlier):
    def interrupt(written, total):
        if written > total / 2:
            raise KeyboardInterrupt

    if earlier:
        ortgdn.export(checkpoint, tmp_path / "onnx", device="cpu", quantize="int8")
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        ortgdn.export(checkpoint, tmp_path / "onnx", device="cpu", progress=interrupt)
    assert contents(tmp_path) == before


def test_a_disk_that_fills_leaves_what_was_there(checkpoint, tmp_path, monkeypatch):
    def fill(self, file):
        raise OSError(28, "No space left on device")

    ortgdn.export(checkpoint, tmp_path / "onnx", device="cpu")
    before = contents(tmp_path)
    monkeypatch.setattr(StreamedTensor, "tofile", fill)
    with pytest.raises(ortgdn.OrtgdnError, match="No space left"):
        ortgdn.export(checkpoint, tmp_path / "onnx", device="cpu", dtype="fp16")
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(ortgdn.OrtgdnError, match="make room"):
        ortgdn.export(checkpoint, tmp_path / "onnx", device="cpu")
    assert contents(tmp_path) == before


def test_a_file_is_not_exported_into(checkpoint):
    with pytest.raises(ortgdn.OrtgdnError, match="is a file"):
        ortgdn.export(checkpoint, checkpoint / "config.json", device="cpu")


def test_progress_ends_at_the_total(checkpoint, tmp_path):
    calls = []
    report = ortgdn.export(
        checkpoint, tmp_path / "onnx", device="cpu", progress=lambda *call: calls.append(call)
    )
    assert len(calls) > 10
    assert calls == sorted(calls)
    assert calls[-1] == (report.weight_bytes, report.weight_bytes)


def test_the_check_runs_unless_refused_or_too_large(checkpoint, tmp_path, monkeypatch):
    assert ortgdn.export(checkpoint, tmp_path / "a", device="cpu").check_error < 1e-4
    assert ortgdn.export(checkpoint, tmp_path / "a", device="cpu", check=False).check_error is None
    (tmp_path / "limit").write_text("1000\n")
    monkeypatch.setattr(check, "_CGROUP_LIMIT", tmp_path / "limit")
    report = ortgdn.export(checkpoint, tmp_path / "a", device="cpu")
    assert report.check_error is None
    assert "memory" in report.notes[-1]


def test_stop_tokens_come_from_all_three_files(checkpoint, tmp_path):
    edit_json(checkpoint / "config.json", eos_token_id=7)
    (checkpoint / "generation_config.json").write_text(json.dumps({"eos_token_id": [8, 9]}))
    ortgdn.export(checkpoint, tmp_path / "onnx", device="cpu")
    assert set(ortgdn.Generator(tmp_path / "onnx").stop_tokens) == {7, 8, 9, 256}


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_weights_stream_without_torch(tmp_path, quantize):
    small = random_checkpoint(tmp_path / "small", tie_word_embeddings=True)
    large = random_checkpoint(tmp_path / "large", tie_word_embeddings=True, vocab_size=2**20)
    script = f"""
import re, sys, ortgdn
for source in sys.argv[1:]:
    ortgdn.export(source, source + "-onnx", device="cpu", quantize={quantize!r}, check=False)
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    output = subprocess.check_output([sys.executable, "-c", script, small, large], text=True)
    before, after = (int(kib) * 1024 for kib in output.split())
    assert after - before < (large / "model.safetensors").stat().st_size / 2


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_a_signal_ends_the_command_without_a_trace(checkpoint, tmp_path, name):
    script = f"""
import signal, ortgdn.cli
from ortgdn.export.matrix import StreamedTensor
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
StreamedTensor.tofile = lambda *_: signal.raise_signal(signal.{name})
ortgdn.cli.main()
"""
    before = contents(tmp_path)
    command = [sys.executable, "-c", script, "export", checkpoint, tmp_path / "onnx"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr.strip()) == (130, "")
    assert contents(tmp_path) == before
