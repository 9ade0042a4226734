"""Checkpoints named by a Hugging Face id."""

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
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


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
