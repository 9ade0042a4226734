"""`generate`, `chat` and `serve` on a checkpoint, which is exported once into the user's cache."""

import json
import os
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from typer.testing import CliRunner

import ortgdn
from ortgdn.cli import app
from support.checkpoints import random_checkpoint
from support.systems import WINDOWS

OPTIONS = [
    "--prompt=ab",
    "--max-new-tokens=8",
    "--device=cpu",
    "--threads=1",
    "--kv-tokens=256",
    "--json",
]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    for name in ("XDG_CACHE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        monkeypatch.setenv(name, str(tmp_path / "cache"))
    return tmp_path / "cache/ortgdn" / ("Cache/exports" if WINDOWS else "exports")


def _generate(source):
    """The tokens, and whether it exported."""
    result = CliRunner().invoke(app, ["generate", str(source), *OPTIONS], catch_exceptions=False)
    return json.loads(result.stdout)["results"][0]["tokens"], "exporting" in result.stderr


def test_it_is_exported_once_and_again_when_it_changes(tmp_path, cache):
    source, other = (random_checkpoint(tmp_path / name, seed=len(name)) for name in ("a", "bc"))
    files = sorted(source.iterdir())
    tokens, exported = _generate(ortgdn.export(source, tmp_path / "plain", device="cpu").folder)
    assert not exported
    assert [_generate(source), _generate(source)] == [(tokens, True), (tokens, False)]
    assert sorted(source.iterdir()) == files
    assert WINDOWS or cache.stat().st_mode & 0o077 == 0
    running = ortgdn.Generator(next(cache.glob("*/*/a")), threads=1, kv_tokens=256)

    dates = (weights := source / "model.safetensors").stat()
    shutil.copyfile(other / weights.name, weights)
    os.utime(weights, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    changed, exported = _generate(source)
    assert exported
    assert changed != tokens
    assert len(list(cache.rglob("model.onnx"))) == 1
    assert running.generate("ab", max_new_tokens=8).results[0].tokens == tokens


def test_a_change_in_tokenizer_compat_counts(checkpoint):
    (compat := checkpoint / "tokenizer-compat").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (checkpoint / name).rename(compat / name)
    assert [_generate(checkpoint)[1] for _ in range(2)] == [True, False]
    (compat / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert _generate(checkpoint)[1]


def test_two_processes_share_one_export(tmp_path):
    command = [
        sys.executable,
        "-m",
        "ortgdn",
        "generate",
        random_checkpoint(tmp_path / "a"),
        *OPTIONS,
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    said = [process.communicate() for process in [subprocess.Popen(command, **pipes) for _ in "ab"]]
    first, second = (json.loads(out)["results"][0]["tokens"] for out, _ in said)
    assert first == second
    assert sum("exporting" in err for _, err in said) == 1


def test_a_hub_id_follows_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository, replies = tmp_path / "hub/models--some--model", []
    (repository / "refs").mkdir(parents=True)
    (repository / "snapshots").mkdir()
    for seed, commit in enumerate(("a" * 40, "b" * 40)):
        random_checkpoint(repository / "snapshots" / commit, seed=seed)
        (repository / "refs/main").write_text(commit)
        replies += [_generate("some/model"), _generate("some/model")]
    assert [exported for _, exported in replies] == [True, False, True, False]
    assert replies[0][0] == replies[1][0] != replies[2][0]
