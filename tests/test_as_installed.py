"""A user's first hour, through the command and in processes of its own, on any system."""

import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

import pytest

import ortgdn
from ortgdn.folder import DIGESTS, GENAI_CONFIG, MANIFEST, digest
from ortgdn.fusing.relink import relink
from ortgdn.library import FILE_NAME
from support.checkpoints import copy_of, edit_json, random_checkpoint
from support.folders import contents
from support.genai import genai_tokens, needs_genai
from support.systems import WINDOWS

ORTGDN = [sys.executable, "-m", "ortgdn"]
SMALL = ["--threads", "1", "--kv-tokens", "512"]


def run(*arguments):
    return subprocess.check_output([*ORTGDN, *arguments], encoding="utf-8")


def move_to_another_system(folder):
    other = "libortgdn.so" if WINDOWS else "libortgdn.dll"
    (folder / FILE_NAME).unlink()
    (folder / other).write_bytes(b"of no use here")
    config = (folder / GENAI_CONFIG).read_bytes()
    (folder / GENAI_CONFIG).write_bytes(config.replace(FILE_NAME.encode(), other.encode()))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("in") / "chëckpoint 模型", mtp=False)


@pytest.fixture(scope="module")
def folder(checkpoint):
    return ortgdn.export(checkpoint, checkpoint.with_name("mödel 模型"), device="cpu").folder


@pytest.fixture(scope="module")
def expected(folder):
    return ortgdn.Generator(folder, threads=1).generate("hello", max_new_tokens=12).results[0]


def test_prompts_arrive_and_print_as_they_were_typed(folder):
    prompts = ["*", "~ $PATH %PATH% é 世"]
    printed = run(
        "generate", folder, "--max-new-tokens=1", *(x for p in prompts for x in ("--prompt", p))
    )
    assert re.findall(r"^--- \d: '(.*)'$", printed, re.MULTILINE) == prompts


def test_the_server_streams_a_reply(folder, expected):
    pytest.importorskip("fastapi")
    command = [*ORTGDN, "serve", folder, "--port", "0", *SMALL]
    body = {"model": "m", "prompt": "hello", "max_tokens": 12, "temperature": 0, "stream": True}
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8") as server:
        try:
            [url] = re.findall(r"^serving mödel 模型 at (\S+)", server.stderr.readline())
            headers = {"content-type": "application/json"}
            request = urllib.request.Request(
                f"{url}/completions", json.dumps(body).encode(), headers
            )
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request
            ) as reply:
                *events, last = (line[6:] for line in reply if line.startswith(b"data: "))
        finally:
            server.kill()
    assert last.strip() == b"[DONE]"
    assert len(events) > 1
    assert "".join(json.loads(each)["choices"][0]["text"] for each in events) == expected.text


@needs_genai
def test_a_fused_folder_from_another_system_runs_in_genai(checkpoint, expected, tmp_path):
    ortgdn.export(checkpoint, tmp_path / "plain", device="cpu", ops="contrib", check=False)
    run("fuse", tmp_path / "plain", fused := tmp_path / "füsed 模型")
    move_to_another_system(fused)
    printed = run("relink", fused)
    assert str(fused / FILE_NAME) in printed
    assert ("ASCII" in printed) == WINDOWS
    if WINDOWS:  # where onnxruntime-genai finds no library in such a folder
        fused = fused.rename(tmp_path / "fused")
    assert genai_tokens(fused, [["hello"]], 12) == [expected.tokens]


@needs_genai
def test_a_folder_that_linux_wrote_runs_in_the_engine_and_in_genai(test_data, tmp_path):
    released = test_data / "released/41de000"
    recorded = json.loads((released / "greedy.json").read_bytes())
    prompt, tokens = recorded["prompt"], recorded["tokens"]["int8_drafting"]
    (folder := copy_of(released / "int8_drafting", tmp_path / "model")).chmod(0o755)
    generator = ortgdn.Generator(folder, threads=1)
    assert generator.generate(prompt, max_new_tokens=len(tokens)).results[0].tokens == tokens
    relink(folder)
    assert genai_tokens(folder, [[prompt]], len(tokens)) == [tokens]


def test_relinking_changes_only_the_library_and_its_name(folder, tmp_path):
    move_to_another_system(moved := copy_of(folder, tmp_path / "moved"))
    digests = json.loads((moved / MANIFEST).read_bytes())[DIGESTS]
    digests[GENAI_CONFIG] = digest(moved / GENAI_CONFIG)  # as if that system had exported it
    edit_json(moved / MANIFEST, **{DIGESTS: digests})
    relink(moved)
    ours, theirs = contents(folder), contents(moved)
    manifests = [json.loads(files.pop(Path(MANIFEST))) for files in (ours, theirs)]
    assert manifests[0][DIGESTS] == manifests[1][DIGESTS]
    assert ours.items() < theirs.items()


def test_relinking_refuses_a_folder_without_our_library(folder, tmp_path):
    config = copy_of(folder, tmp_path / "theirs") / GENAI_CONFIG
    config.write_bytes(config.read_bytes().replace(b"libortgdn", b"libtheirs"))
    before = contents(tmp_path)
    with pytest.raises(ortgdn.OrtgdnError, match="run `ortgdn fuse` first"):
        relink(config.parent)
    with pytest.raises(ortgdn.OrtgdnError, match=r"genai_config\.json is missing"):
        relink(tmp_path / "nowhere")
    assert contents(tmp_path) == before
