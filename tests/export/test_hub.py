"""Checkpoints named by a Hugging Face id."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
import urllib.parse

import huggingface_hub
import pytest

import ortgdn

COMMIT = "0123456789abcdef0123456789abcdef01234567"


def test_another_architecture_is_refused_before_its_weights_are_fetched(tmp_path):
    name = "distilbert/distilgpt2"
    try:
        huggingface_hub.hf_hub_download(name, "config.json", cache_dir=tmp_path / "probe")
    except Exception as error:
        pytest.skip(f"Hugging Face cannot be reached: {type(error).__name__}")
    with pytest.raises(ortgdn.OrtgdnError, match="unsupported model type 'gpt2'"):
        ortgdn.export(name, tmp_path / "onnx", revision="main", cache_dir=tmp_path / "cache")
    assert [file.name for file in tmp_path.glob("cache/*/snapshots/*/*")] == ["config.json"]


@pytest.fixture
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


@pytest.mark.usefixtures("offline")
def test_a_cached_revision_exports_offline(checkpoint, tmp_path):
    repository = tmp_path / "cache/models--someone--hybrid"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs/v2").write_text(COMMIT)
    (repository / "snapshots").mkdir()
    checkpoint.rename(repository / "snapshots" / COMMIT)
    choices = {"cache_dir": tmp_path / "cache", "device": "cpu"}
    report = ortgdn.export("someone/hybrid", tmp_path / "onnx", revision="v2", **choices)
    assert report.model_type == "qwen3_5_text"
    with pytest.raises(ortgdn.OrtgdnError, match="fetching it from Hugging Face failed"):
        ortgdn.export("someone/hybrid", tmp_path / "onnx", revision="v3", **choices)


@pytest.mark.usefixtures("offline")
def test_a_mistyped_folder_is_refused(tmp_path):
    with pytest.raises(ortgdn.OrtgdnError, match="neither a folder nor"):
        ortgdn.export(tmp_path / "no such folder", tmp_path / "onnx")


@pytest.fixture
def hub(checkpoint):
    """The address of a stand-in that serves the checkpoint, or the fault that a name stands for."""
    whole = {file.name: file.read_bytes() for file in checkpoint.iterdir()}
    weights, shard = whole.pop("model.safetensors"), "model[0]-of-1.safetensors"
    index = {"model.safetensors.index.json": json.dumps({"weight_map": {"x": shard}}).encode()}
    repositories = {
        "sharded": index | {shard: weights},
        "stale": index | {shard: b"older weights", "model.safetensors": weights},
        "unsharded": index | {"model.safetensors": weights},
        "pickled": {"pytorch_model.bin": b""},
        "converted": {"Q4/model.gguf": b""},
    }

    class Handler(http.server.BaseHTTPRequestHandler):
        def reply(self, status, body=b"", sent=None, **headers):
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key.replace("_", "-"), str(value))
            self.end_headers()
            self.wfile.write(body[: 0 if self.command == "HEAD" else sent])

        def do_GET(self):
            name = urllib.parse.unquote(self.path.rpartition("/")[2])
            own = (files for key, files in repositories.items() if f"/{key}" in self.path)
            files = whole | next(own, {"model.safetensors": weights})
            if "/missing" in self.path:
                self.reply(404, X_Error_Code="RepoNotFound")
            elif name == "v9":
                self.reply(404, X_Error_Code="RevisionNotFound")
            elif "/tree/" in self.path:
                tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
                self.reply(200, json.dumps(tree).encode())
            elif self.path.startswith("/api/"):
                info = {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]}
                self.reply(200, json.dumps(info).encode())
            elif "/gated/" in self.path:
                self.reply(403, X_Error_Code="GatedRepo")
            else:
                drops = "/dropping/" in self.path and name.endswith(".safetensors")
                tag = hashlib.sha1(files[name]).hexdigest()
                self.reply(200, files[name], 0 if drops else None, X_Repo_Commit=COMMIT, ETag=tag)

        do_HEAD = do_GET

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_downloads_and_their_failures(hub, tmp_path):
    script = """
import sys, time, ortgdn
time.sleep = lambda seconds: None  # between a download's attempts
for name, revision in (argument.split("@") for argument in sys.argv[1:]):
    try:
        print(ortgdn.export(name, "onnx", revision=revision, check=False).model_type)
    except ortgdn.OrtgdnError as error:
        print(error)
"""
    outcomes = {
        "someone/whole@main": "qwen3_5_text",
        "someone/sharded@main": "qwen3_5_text",
        "someone/stale@main": "qwen3_5_text",
        "someone/unsharded@main": "qwen3_5_text",
        "someone/pickled@main": "someone/pickled/pytorch_model.bin is a pickle",
        "someone/converted@main": "Q4/model.gguf is a GGUF file",
        "someone/gated@main": "someone/gated is gated: ask for access",
        "someone/missing@main": "was not found on Hugging Face",
        "someone/whole@v9": "has no revision v9",
        "someone/dropping@main": "check the connection",
    }
    settings = {"HF_ENDPOINT": hub, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "127.0.0.1"}
    others = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
    command = [sys.executable, "-c", script, *outcomes]
    lines = subprocess.check_output(command, cwd=tmp_path, env=others | settings, text=True)
    for line, expected in zip(lines.splitlines(), outcomes.values(), strict=True):
        assert expected in line
