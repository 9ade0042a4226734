"""What the generator refuses, and how."""

from types import SimpleNamespace

import onnxruntime as ort
import pytest

import ortgdn
from ortgdn import runtime
from support.checkpoints import copy_of, edit_json, random_checkpoint


def truncate(name, size):
    return lambda folder: (folder / name).write_bytes((folder / name).read_bytes()[:size])


def remove(name):
    return lambda folder: (folder / name).unlink()


def rename_op(folder):
    file = folder / "model.onnx"
    file.write_bytes(file.read_bytes().replace(b"GatedAttention", b"GapedAttention"))


BROKEN = {
    "no config": (remove("genai_config.json"), "make one with `ortgdn export`"),
    "no model": (remove("model.onnx"), "model.onnx is not a file"),
    "no data": (remove("model.onnx.data"), "needs its data file"),
    "no tokenizer": (remove("tokenizer.json"), "tokenizer.json is missing"),
    "empty model": (truncate("model.onnx", 0), "is empty"),
    "short model": (truncate("model.onnx", 999), "truncated"),
    "short data": (truncate("model.onnx.data", 999), "ends before"),
    "short config": (truncate("genai_config.json", 99), "not valid JSON"),
    "unknown op": (rename_op, "the engine cannot run"),
    "newer format": (lambda folder: edit_json(folder / "ortgdn.json", format=2), "newer release"),
}


@pytest.mark.parametrize("fault", BROKEN)
def test_broken_folders(small, tmp_path, fault):
    spoil, message = BROKEN[fault]
    spoil(folder := copy_of(small / "target", tmp_path / "model"))
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        ortgdn.Generator(folder)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ('"filename": "model.onnx"', '"../model.onnx"', "a file in the folder"),
        ('"vocab_size": 264', "300", "disagrees"),
        ('"num_hidden_layers": 4', "2", "disagrees"),
        ('"context_length": 512', "4096", "disagrees"),
    ],
)
def test_config_that_disagrees_with_the_model(small, tmp_path, key, value, message):
    file = copy_of(small / "target", tmp_path / "model") / "genai_config.json"
    file.write_text(file.read_text().replace(key, f"{key.split()[0]} {value}"))
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        ortgdn.Generator(file.parent)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"prompts": ""}, "empty"),
        ({"prompts": []}, "prompts is 0"),
        ({"prompts": "\udcff"}, "not valid Unicode"),
        ({"prompts": ["a", "x" * 512]}, "512 tokens.*context length of 512"),
        ({"max_new_tokens": 0}, "max_new_tokens is 0"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": 10**400}, "a finite number"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": -1}, "top_k"),
        ({"seed": -1}, "seed"),
        ({"stop_tokens": ["\n"]}, "stop_tokens is .* token ids, not of str"),
        ({"stop_tokens": 5}, "stop_tokens is 5"),
        ({"stop": [5]}, "token ids go in stop_tokens"),
        ({"stop": ""}, "stop string is empty"),
        ({"prompts": b"a"}, "list of token ids"),
        ({"prompts": None}, "prompts is None"),
        ({"prompts": [[1, 264]]}, "token 264"),
        ({"prompts": [[1.5]]}, "not of float"),
        ({"prompts": [{"role": "user"}]}, "not of str"),
        ({"max_new_tokens": "5"}, "an integer"),
        ({"temperature": "1"}, "a finite number"),
        ({"top_k": 2.5}, "an integer"),
        ({"min_p": 2}, "min_p is 2"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"logit_bias": {5: float("nan")}}, "logit_bias"),
        ({"logprobs": 21}, "at most 20"),
        ({"token_mask": []}, "at least one token"),
        ({"on_text": "x"}, "a function"),
        ({"temprature": 1}, "no option temprature"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(small, arguments, message):
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        ortgdn.Generator(small / "target").generate(**{"prompts": "a", **arguments})


@pytest.mark.parametrize("name", ["tools", "chat_template_kwargs", "on_delta"])
def test_bad_arguments_of_a_chat(small, name):
    with pytest.raises(ortgdn.OrtgdnError, match=f"{name} is 5"):
        ortgdn.Generator(small / "target").chat([{"role": "user", "content": "a"}], **{name: 5})


def test_a_drafter_that_returns_nothing(small):
    drafter = SimpleNamespace(prepare=lambda *_: None, propose=lambda *_: None)
    generator = ortgdn.Generator(small / "target", draft=drafter, lanes=None)
    with pytest.raises(ortgdn.OrtgdnError, match="proposes is None"):
        generator.generate("a", stop_tokens=())


@pytest.mark.parametrize(
    "setting",
    [
        {"lanes": 0},
        {"threads": 0},
        {"threads": 2**40},
        {"kv_tokens": 0},
        {"lanes": "2"},
        {"draft": 5},
        {"device": "gpu"},
    ],
    ids=str,
)
def test_bad_settings(small, setting):
    with pytest.raises(ortgdn.OrtgdnError, match=f"{next(iter(setting))} is"):
        ortgdn.Generator(small / "target", **setting)


def test_path_that_the_runtime_cannot_take(small, tmp_path):
    with pytest.raises(ortgdn.OrtgdnError, match="not UTF-8"):
        ortgdn.Generator(copy_of(small / "target", tmp_path / "caf\udce9"))


def test_too_many_drafts(small):
    with pytest.raises(ortgdn.OrtgdnError, match="can verify 7"):
        ortgdn.Generator(small / "target", draft="ngram", draft_tokens=8)


@pytest.mark.parametrize("difference", ["size", "tokens"])
def test_drafter_with_another_vocabulary(small, tmp_path, difference):
    source = random_checkpoint(tmp_path / "other", vocab_size=300 if difference == "size" else 264)
    if difference == "tokens":
        file = source / "tokenizer.json"
        file.write_bytes(file.read_bytes().replace(b"<|endoftext|>", b"<|end|>"))
    ortgdn.export(source, tmp_path / "drafter", device="cpu")
    with pytest.raises(ortgdn.OrtgdnError, match="another vocabulary"):
        ortgdn.Generator(small / "target", draft=tmp_path / "drafter")


def test_no_silent_change_of_device(small, tmp_path):
    report = ortgdn.export(small / "checkpoint", tmp_path, device="cuda")
    with pytest.raises(ortgdn.OrtgdnError, match="exported for cuda"):
        ortgdn.Generator(tmp_path, device="cpu")
    if runtime.cuda_problem():
        assert "CUDA cannot run here" in report.notes[-1]
        for folder in (tmp_path, small / "target"):
            with pytest.raises(ortgdn.OrtgdnError, match="cannot use CUDA"):
                ortgdn.Generator(folder, device="cuda")


def test_old_runtime(small, tmp_path, monkeypatch):
    ortgdn.export(small / "checkpoint", tmp_path, device="cpu", ops="contrib", check=False)
    monkeypatch.setattr(ort, "__version__", "1.24.2")
    with pytest.raises(ortgdn.OrtgdnError, match=r"install 1\.32 or newer"):
        ortgdn.Generator(tmp_path)
    with pytest.raises(ortgdn.OrtgdnError, match=r"install 1\.32 or newer"):
        ortgdn.export(small / "checkpoint", tmp_path, device="cuda", check=False)
    monkeypatch.setattr(ort, "__version__", "1.23.2")
    with pytest.raises(ortgdn.OrtgdnError, match=r"install 1\.24 or newer"):
        ortgdn.Generator(small / "target")
    with pytest.raises(ortgdn.OrtgdnError, match=r"install 1\.24 or newer"):
        ortgdn.export(small / "checkpoint", tmp_path, device="cpu", check=False)
