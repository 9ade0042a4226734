"""The manual's links lead somewhere, and its commands and snippets run, on stand-ins."""

import contextlib
import itertools
import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import ortgdn
from ortgdn.cli import app
from ortgdn.export.options import ExportOptions
from ortgdn.export.unfused import export_unfused
from ortgdn.serve import server
from ortgdn.serve.app import create_app
from ortgdn.serve.server import listen, running
from support.checkpoints import random_checkpoint, write_adapter
from support.drafters import add_random_mtp, random_dflash
from support.media import noise, video_file
from support.vision import seeing_checkpoint

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
NOT_FOR_USERS = {"CHANGELOG", "architecture", "cpu", "cuda", "performance"}
RUN_ELSEWHERE = re.compile(
    r"(\w+=\w+ )?(pip|pytest|tools/|\.ci/)"  # by .ci/run and .ci/packages
    r"|micromamba|g\+\+|\./generate"  # by .ci/cpp
    r"|lm_eval|serve run"  # by tests/serve
    r"|ortgdn demo$"
)
ADDRESS = "http://127.0.0.1:8000"
HUB_IDS = ("Qwen/Qwen3.5-0.8B", "Qwen/Qwen3.5-4B")
CODE = re.compile(r"^```(\w*)\n(.*?)^```$", re.DOTALL | re.MULTILINE)


def prose(page):
    return CODE.sub("", page.read_text(encoding="utf-8"))


def snippets(page):
    found = CODE.findall(page.read_text(encoding="utf-8"))
    return [(language, code) for language, code in found if language in ("sh", "python")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", prose(page)):
        target = page.parent / (path or page.name)
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """What the pages take for granted. A folder at a hub id's path is taken in its place."""
    root = tmp_path_factory.mktemp("docs")
    checkpoint = add_random_mtp(seeing_checkpoint(root / HUB_IDS[0]))
    stops = {"eos_token_id": [*range(100, 257, 4)]}  # so that replies end soon
    (checkpoint / "generation_config.json").write_text(json.dumps(stops))
    shutil.copytree(checkpoint, root / HUB_IDS[1])
    random_dflash(root / "path/to/its-dflash", checkpoint, second=True)
    write_adapter(root / "my-adapter", base_model_name_or_path=HUB_IDS[0])
    ortgdn.export(checkpoint, root / "qwen", device="cpu")
    plain = random_checkpoint(root / "plain", linear_num_value_heads=4)
    export_unfused(plain, root / "in_dir", ExportOptions(device="cpu"))
    for file in root.glob("in_dir/model.onnx*"):
        shutil.copy(file, root)
    for name in ("prompt.txt", "sample.txt"):
        (root / name).write_text("The sky is blue because")
    (root / "chats.txt").write_text(prose(ROOT / "docs/glossary.md"), encoding="utf-8")
    noise(0).save(root / "photo.jpg")
    (root / "clip.mp4").write_bytes(video_file([noise(0)] * 4, 4, "mp4", "mpeg4", "yuv420p"))
    return root


def commands(script):
    lines = script.replace("\\\n", "").splitlines()
    parts = (re.sub(r"\s+#\s.*", "", line).split(" && ") for line in lines)
    return [x for x in itertools.chain(*parts) if x and not RUN_ELSEWHERE.match(x)]


def run(command):
    program, *arguments = shlex.split(command)
    if program == "python":
        subprocess.run([sys.executable, *arguments], check=True)
        return
    assert program == "ortgdn", f"nothing runs `{command}`"
    typed = "Hi\n"
    if "<" in arguments:
        *arguments, _, file = arguments
        typed = Path(file).read_text()
    result = CliRunner().invoke(app, arguments, input=typed, catch_exceptions=False)
    assert result.exit_code == 0, f"{command}\n{result.output}"


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.stem not in NOT_FOR_USERS and snippets(page)],
    ids=lambda page: page.stem,
)
def test_commands_and_snippets(page, stand_ins, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(stand_ins, tmp_path / "work"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    served, names = [], {}
    monkeypatch.setattr(server, "listen", lambda host, _: listen(host, 0))
    monkeypatch.setattr(server, "tune_interpreter", lambda: None)
    monkeypatch.setattr(server, "run", lambda application, *_: served.append(application))
    with contextlib.ExitStack() as stack:
        for language, code in snippets(page):
            if language == "sh":
                for command in commands(code):
                    run(command)
                continue
            if ADDRESS in code:
                application = served.pop() if served else create_app(ortgdn.Engine("qwen"))
                code = code.replace(ADDRESS, stack.enter_context(running(application)))
            if "onnxruntime_genai" in code:
                pytest.importorskip("onnxruntime_genai")
            exec(compile(code, page.name, "exec"), names)
