"""`ortgdn export`, `generate` and `demo`, and the whole-model benchmark."""

import json
import os
import subprocess
import sys

import onnxruntime as ort
import pytest
from typer.testing import CliRunner

import ortgdn
from ortgdn.bench.model import time_lanes, time_steps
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
    for figure in ("time_to_first_token", "tokens_per_second", "mean_accepted_length"):
        assert printed[figure] > 0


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


def test_demo(device):
    report = json.loads(run("demo", "--device", device, "--json"))
    assert report["nodes_removed"] > 60
    limit = 1e-4 if device == "cpu" else 0.02 * report["largest_logit"]
    assert 0 < report["largest_logit_difference"] < limit
    assert [timing["speedup"] > 0 for timing in report["timings"]] == [True, True]


def test_benchmark_rows(small):
    steps = time_steps(small / "target", "cpu", prompts=[2048, 10], prefills=1, steps=1)
    assert [(row.step, row.tokens, row.past) for row in steps] == [
        ("prefill", 10, 0),
        ("prefill", 511, 0),
        ("decode", 1, 10),
        ("verify and commit", 8, 10),
    ]
    rows = time_lanes(small / "target", drafters=[None], lanes=[1, 8], new_tokens=4, repeats=1)
    assert [(row.lanes, row.target_calls) for row in rows] == [(1, 32), (8, 4)]


def test_benchmark_takes_another_builder_s_folder(test_data):
    folder = test_data / "exports/genai018_cpu_fp32"
    steps = time_steps(folder, "cpu", library=False, prompts=[20], prefills=1, steps=1)
    assert [row.step for row in steps] == ["prefill", "decode"]
