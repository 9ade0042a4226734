"""What the commands say of their installation."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ortgdn.installation import runtime_clash


def install(folder, name, file="onnxruntime/__init__.py"):
    """Only the record that pip keeps."""
    record = folder / f"{name.replace('-', '_')}-1.24.2.dist-info"
    record.mkdir(parents=True)
    (record / "METADATA").write_text(f"Name: {name}\nVersion: 1.24.2\n")
    (record / "RECORD").write_text(f"{file},,\n")


def version_with(folder):
    path = os.pathsep.join([str(folder), str(Path(__file__).parents[1])])
    command = [sys.executable, "-m", "ortgdn", "--version"]
    return subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path}
    )


def test_two_runtimes_in_one_folder_are_named(tmp_path):
    install(tmp_path, "onnxruntime")
    install(tmp_path, "onnxruntime-gpu")
    process = version_with(tmp_path)
    assert process.returncode == 0
    assert "`pip uninstall onnxruntime onnxruntime-gpu`" in process.stderr


@pytest.mark.parametrize("remains", ["raise ImportError", ""], ids=["nothing", "an empty module"])
def test_a_runtime_without_its_files_is_named(tmp_path, remains):
    install(tmp_path, "onnxruntime-gpu")
    (tmp_path / "onnxruntime.py").write_text(remains)  # hides the one that works
    last_line = version_with(tmp_path).stderr.splitlines()[-1]
    assert "--force-reinstall --no-deps onnxruntime-gpu==1.24.2" in last_line


def test_other_packages_and_hidden_runtimes_are_no_clash(tmp_path, monkeypatch):
    for name in ("onnxruntime", "onnxruntime-gpu"):
        install(tmp_path / "system", name)
    install(tmp_path / "own", "onnxruntime")
    install(tmp_path / "own", "onnxruntime-genai", "onnxruntime_genai/__init__.py")
    (tmp_path / "own/onnxruntime").mkdir()
    (tmp_path / "own/onnxruntime/__init__.py").touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path / "own"), str(tmp_path / "system")])
    assert runtime_clash() is None
