"""What an export writes, and that it loses nothing when it fails."""

import json
import shutil
import subprocess
import sys
from unittest import mock

import pytest

import ortgdn
from ortgdn.export import check
from ortgdn.graph.streamed import StreamedTensor
from ortgdn.plain import decoder
from support.checkpoints import random_checkpoint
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
    monkeypatch.setattr(check, "free_memory", lambda: 1000)
    report = ortgdn.export(checkpoint, tmp_path / "a", device="cpu")
    assert report.check_error is None
    assert "memory" in report.notes[-1]


@pytest.mark.parametrize(
    "message", ["Failed to allocate memory for requested buffer", "CUDA failure 2: out of memory"]
)
def test_a_gpu_that_is_too_small_does_not_cost_the_export(
    message, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.setattr(check, "cuda_problem", lambda: None)
    monkeypatch.setattr(decoder, "create_session", mock.Mock(side_effect=RuntimeError(message)))
    report = ortgdn.export(checkpoint, tmp_path / "onnx", device="cuda")
    assert report.notes == [
        "skipped the self-check: the model does not fit in the GPU's free memory"
    ]
    assert (tmp_path / "onnx/model.onnx").exists()
    decoder.create_session.side_effect = RuntimeError("no kernel")
    with pytest.raises(ortgdn.OrtgdnError, match=r"no kernel.*--no-check"):
        ortgdn.export(checkpoint, tmp_path / "other", device="cuda")


@pytest.mark.parametrize(
    "name", ["tokenizer.json", "chat_template.jinja", "genai_config.json", "model.safetensors"]
)
def test_another_models_folder_is_left_alone(name, checkpoint, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / name).write_text("theirs")
    before = contents(tmp_path)
    with pytest.raises(ortgdn.OrtgdnError, match=f"holds another model's {name}"):
        ortgdn.export(checkpoint, tmp_path / "other")
    assert contents(tmp_path) == before


def test_a_checkpoint_with_its_own_export_is_left_alone(checkpoint, tmp_path):
    ortgdn.export(checkpoint, checkpoint, check=False)
    with pytest.raises(ortgdn.OrtgdnError, match="holds another model's"):
        ortgdn.export(random_checkpoint(tmp_path / "other"), checkpoint)


@pytest.mark.parametrize(("ops", "replays"), [("mixer", "1"), ("contrib", "0")])
def test_genai_gets_cuda_graphs_and_the_sampling_defaults(ops, replays, checkpoint, tmp_path):
    known = {"do_sample": True, "temperature": 0.6, "top_k": 20, "top_p": 0.95}
    (checkpoint / "generation_config.json").write_text(json.dumps(known | {"min_p": 0.1}))
    ortgdn.export(checkpoint, tmp_path / "onnx", device="cuda", ops=ops, check=False)
    genai = json.loads((tmp_path / "onnx/genai_config.json").read_text())
    assert genai["search"] == known | {"max_length": 512, "past_present_share_buffer": True}
    providers = genai["model"]["decoder"]["session_options"]["provider_options"]
    assert providers == [{"cuda": {"enable_cuda_graph": replays}}]


def test_exporting_does_not_import_the_generator(checkpoint, tmp_path):
    script = """
import sys, ortgdn
ortgdn.export(*sys.argv[1:])
assert not {"ortgdn.generate", "ortgdn.engine", "torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, checkpoint, tmp_path / "onnx"], check=True)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_weights_stream(tmp_path, quantize):
    small = random_checkpoint(tmp_path / "small", tie_word_embeddings=True)
    large = random_checkpoint(tmp_path / "large", tie_word_embeddings=True, vocab_size=2**20)
    script = f"""
import os, re, sys, ortgdn
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # each core holds a piece
for source in sys.argv[1:]:
    ortgdn.export(source, source + "-onnx", device="cpu", quantize={quantize!r}, check=False)
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    output = subprocess.check_output([sys.executable, "-c", script, small, large], text=True)
    before, after = (int(kib) * 1024 for kib in output.split())
    assert after - before < (large / "model.safetensors").stat().st_size / 2


@pytest.mark.parametrize(
    "name", ["SIGINT", "SIGTERM", "SIGBREAK" if sys.platform == "win32" else "SIGHUP"]
)
def test_a_signal_ends_the_command_without_a_trace(checkpoint, tmp_path, name):
    script = f"""
import signal, ortgdn.cli
from ortgdn.graph.streamed import StreamedTensor
signal.signal(signal.{name}, signal.SIG_DFL)  # a background job may start with it ignored
signal.signal(signal.SIGINT, signal.default_int_handler)
StreamedTensor.tofile = lambda *_: signal.raise_signal(signal.{name})
ortgdn.cli.main()
"""
    before = contents(tmp_path)
    command = [sys.executable, "-c", script, "export", checkpoint, tmp_path / "onnx"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stderr.strip()) == (130, "")
    assert contents(tmp_path) == before
