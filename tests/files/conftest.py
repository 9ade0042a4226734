import importlib
import tempfile

import pytest

import ortgdn
from ortgdn.library import FILE_NAME
from support.checkpoints import random_checkpoint

LAYERS = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


@pytest.fixture(autouse=True)
def library_that_is_quick_to_copy(tmp_path_factory, monkeypatch):
    (library := tmp_path_factory.getbasetemp() / FILE_NAME).write_bytes(b"never loaded")
    for module in map(
        importlib.import_module, ("ortgdn.export.sidecars", "ortgdn.fusing.sidecars")
    ):
        monkeypatch.setattr(module, "library_path", lambda: str(library))


@pytest.fixture(scope="session")
def with_head(tmp_path_factory):
    return random_checkpoint(tmp_path_factory.mktemp("head"), mtp=True, **LAYERS)


@pytest.fixture
def checkpoint(tmp_path):
    """A dense checkpoint of two layers, without a drafting head."""
    return random_checkpoint(tmp_path / "checkpoint", mtp=False, **LAYERS)


@pytest.fixture
def export(checkpoint):
    def export(folder, source=checkpoint, **choices):
        return ortgdn.export(source, folder, **{"device": "cpu", "check": False} | choices)

    return export


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Stands in for the system's temporary folder."""
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder
