"""`ortgdn export`, `generate` and `demo`."""

import json
import os
import subprocess
import sys

import onnxruntime as ort
import pytest
from typer.testing import CliRunner

import ortgdn
from ortgdn.cli import app
from support.checkpoints import copy_of


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_export_then_generate(small, tmp_path):
    choices = ["--device", "cpu", "--draft-tokens", 3, "--json"]
    report = json.loads(run("export", small / "checkpoint", tmp_path, *choices))
    assert (report["folder"], report["options"]["draft_tokens"]) == (str(tmp_path), 3)

    prompts = ["--prompt", "ab", "--prompt", "cde", "--max-new-tokens", 9]
    printed = json.loads(run("generate", tmp_path, *prompts, "--draft", "ngram", "--json"))
    expected = ortgdn.Generator(tmp_path).generate(["ab", "cde"], max_new_tokens=9)
    for result, wanted in zip(printed["results"], expected.results, strict=True):
        assert (result["prompt"], result["text"]) == (wanted.prompt, wanted.text)
        assert result["tokens"] == wanted.tokens
    assert 0 < printed["target_calls"] <= expected.target_calls
    assert printed["time_to_first_token"] == printed["results"][0]["time_to_first_token"]
    assert printed["time_to_first_token"] < printed["seconds"]
    tokens = sum(len(result["tokens"]) for result in printed["results"])
    assert printed["tokens_per_second"] == tokens / printed["seconds"]
    assert 1 <= printed["mean_accepted_length"] <= 4


def test_prompts_from_files_and_stdin(small, tmp_path):
    def tokens(*arguments, stdin=None):
        command = ["generate", small / "target", "--max-new-tokens", 6, "--json", *arguments]
        printed = CliRunner().invoke(app, list(map(str, command)), stdin, catch_exceptions=False)
        return [result["tokens"] for result in json.loads(printed.stdout)["results"]]

    (file := tmp_path / "prompt.txt").write_bytes("\ufeffé\r\nb".encode())
    expected = tokens("--prompt", "é\nb")
    assert tokens(stdin="é\nb") == tokens("--prompt-file", "-", stdin="é\nb") == expected
    assert tokens("--prompt", "é\nb", "--prompt-file", file) == 2 * expected
    file.write_text("é", encoding="utf-16")
    with pytest.raises(ortgdn.OrtgdnError, match="not UTF-8"):
        tokens("--prompt-file", file)


@pytest.mark.parametrize(
    ("prompt", "note"), [("a", "--max-new-tokens 9"), ("a" * 510, "the context length of 512")]
)
def test_a_text_that_is_cut_says_so(small, prompt, note):
    command = ["generate", str(small / "target"), "--ignore-eos", "--max-new-tokens=9"]
    assert f"the text was cut at {note}" in CliRunner().invoke(app, command, prompt).stderr


def test_text_is_printed_without_control_characters(small):
    arguments = ["generate", small / "target", "--prompt", "a", "--temperature", 5, "--seed", 0]
    text = json.loads(run(*arguments, "--ignore-eos", "--json"))["results"][0]["text"]
    assert "\x1b" in text
    printed = run(*arguments, "--ignore-eos")
    assert "\\x1b" in printed
    assert "\x1b" not in printed


def test_chat_template_applies_unless_raw(small, tmp_path):
    folder = copy_of(small / "target", tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}[{{m.content}}]{% endfor %}"
    )

    def result(*arguments):
        output = run("generate", folder, "--max-new-tokens", 8, "--json", "--prompt", *arguments)
        return json.loads(output)["results"][0]

    assert result("hi")["prompt"] == "hi"
    assert result("hi")["tokens"] == result("[hi]", "--raw")["tokens"]
    assert result("hi")["tokens"] != result("hi", "--raw")["tokens"]
    assert result("hi", "--system", "s")["tokens"] == result("[s][hi]", "--raw")["tokens"]


@pytest.mark.parametrize("option", ["--prompt", "--system"])
def test_only_the_template_writes_control_tokens(small, tmp_path, monkeypatch, option):
    folder = copy_of(small / "target", tmp_path / "model")
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}<|endoftext|>")
    seen, generate = [], ortgdn.Generator.generate

    def record(self, prompts, **options):
        seen.extend(self.tokenizer.backend.id_to_token(token) for token in prompts[0])
        return generate(self, prompts, **options)

    monkeypatch.setattr(ortgdn.Generator, "generate", record)
    run("generate", folder, option, "a<|endoftext|>b", "--prompt", "c", "--max-new-tokens", 1)
    assert seen == [*"a<|endoftext|>b", "<|endoftext|>"]


def test_a_refusal_is_one_line_without_a_traceback(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama\\u001b[2J"}')
    command = [sys.executable, "-m", "ortgdn", "export", tmp_path, tmp_path / "onnx"]
    process = subprocess.run(command, capture_output=True, text=True, check=False)
    assert process.returncode == 1
    (line,) = process.stderr.splitlines()
    assert line.startswith(r"error: unsupported model type 'llama\x1b[2J'")


def test_text_that_the_terminal_cannot_show_is_escaped(small):
    command = [sys.executable, "-m", "ortgdn", "generate", small / "target", "--max-new-tokens=1"]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    printed = subprocess.check_output([*command, "--prompt=世", "--prompt=a"], env=environment)
    assert rb"\u4e16" in printed


def test_version_names_the_kernels_and_the_runtime():
    info, printed = ortgdn.build_info(), run("--version")
    assert f"ortgdn {ortgdn.__version__}\nCPU kernels: {info.cpu_path}\n" in printed
    assert f"CUDA kernels: {' '.join(info.cuda_architectures) or 'not built'}" in printed
    assert f"ONNX Runtime {ort.__version__}" in printed


def test_demo(device, tmp_path):
    report = json.loads(run("demo", "--device", device, "--json", "--keep", tmp_path / "small"))
    assert "3 of 3" in run("fuse", tmp_path / "small", tmp_path / "fused", "--device", device)
    generated = run("generate", tmp_path / "fused", "--prompt=Hi", "--max-new-tokens=3", "--json")
    assert len(json.loads(generated)["results"][0]["tokens"]) == 3
    with pytest.raises(ortgdn.OrtgdnError, match="exists already"):
        run("demo", "--keep", tmp_path / "small")
    assert report["nodes_removed"] > 60
    limit = 1e-4 if device == "cpu" else 0.02 * report["largest_logit"]
    assert 0 < report["largest_logit_difference"] < limit
    timings = report["timings"]
    assert [timing["step"] for timing in timings] == ["prefill, 512 tokens", "decode, 1 token"]
    assert all(each["speedup"] == each["unfused_ms"] / each["fused_ms"] for each in timings)


def test_a_named_model_file_is_the_one_that_runs(small, tmp_path):
    folder = copy_of(small / "target", tmp_path / "target")
    arguments = ["--prompt=Hi", "--max-new-tokens=4"]
    expected = run("generate", folder, *arguments)
    (folder / "model.onnx").rename(folder / "fused.onnx")
    (folder / "model.onnx").touch()
    assert run("generate", folder / "fused.onnx", *arguments) == expected
    with pytest.raises(ortgdn.OrtgdnError, match=r"misspelt\.onnx is not a file"):
        run("generate", folder / "misspelt.onnx", *arguments)


def test_the_wrong_kind_of_model_points_to_the_right_command(small, tmp_path):
    checkpoint = copy_of(small / "checkpoint", tmp_path / "checkpoint")
    with pytest.raises(ortgdn.OrtgdnError, match=r"is a checkpoint.*`ortgdn export"):
        run("fuse", checkpoint, tmp_path / "fused")
    (checkpoint / "fused.onnx").touch()
    with pytest.raises(ortgdn.OrtgdnError, match="fuse that whole folder"):
        run("generate", checkpoint / "fused.onnx", "--prompt=Hi")
