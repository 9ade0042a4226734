"""Every example runs. Each asserts its own result."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

import ortgdn
from support.checkpoints import copy_of
from support.genai import needs_genai

ROOT = Path(__file__).parents[2]


def run(name, *arguments):
    command = [sys.executable, ROOT / "examples" / f"{name}.py", *arguments]
    path = os.pathsep.join([str(ROOT), *sys.path])
    return subprocess.check_output(command, text=True, env=os.environ | {"PYTHONPATH": path})


def test_every_example_has_a_test():
    tests = "".join(file.read_text() for file in ROOT.glob("tests/*/test_*.py"))
    assert all(example.stem in tests for example in ROOT.glob("examples/*.py"))


def test_ops_in_a_session():
    assert "agree" in run("ops_in_a_session")


def test_engine_loop(small):
    lines = run("engine_loop", small / "target").splitlines()
    assert [line.split(":")[0] for line in lines] == ["length", "length", "abort"]
    assert int(lines[1].split()[1]) > 150


def test_verify_and_commit(small):
    assert "Accepted 2 of 3" in run("verify_and_commit", small / "target")


@needs_genai
def test_speed_up_genai(small, tmp_path):
    ortgdn.export(small / "checkpoint", tmp_path, device="cpu", ops="contrib")
    config = json.loads((tmp_path / "genai_config.json").read_text())
    (tmp_path / config["model"]["decoder"].pop("session_options")["custom_ops_library"]).unlink()
    (tmp_path / "genai_config.json").write_text(json.dumps(config))
    assert "Both gave" in run("speed_up_genai", tmp_path)


@needs_genai
def test_speed_up_genai_on_its_builder_s_model(test_data, tmp_path):
    folder = copy_of(test_data / "exports/genai018_cpu_fp32", tmp_path / "model")
    assert "Both gave" in run("speed_up_genai", folder)


def test_verify_and_commit_names_the_option_that_it_needs(small, tmp_path, capfd):
    ortgdn.export(small / "checkpoint", tmp_path, device="cpu", draft_tokens=0, mtp=False)
    with pytest.raises(subprocess.CalledProcessError):
        run("verify_and_commit", tmp_path)
    assert "export it with --draft-tokens 7" in capfd.readouterr().err


@needs_genai
@pytest.mark.parametrize(
    "name", ["engine_loop", "fuse_genai_folder", "one_pass", "speed_up_genai", "verify_and_commit"]
)
def test_an_example_says_what_it_takes(name):
    assert run(name, "--help").startswith("usage:")
