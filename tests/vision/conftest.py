import collections

import pytest

import ortgdn
from ortgdn.engine.seeing.encoder import Encoder
from support.drafters import random_dflash
from support.vision import recorded_cases, seeing_checkpoint


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return seeing_checkpoint(tmp_path_factory.mktemp("seeing") / "checkpoint", mtp=True)


@pytest.fixture(scope="session")
def exports(checkpoint):
    """Gives its folder for a device, with both kinds of drafting head."""
    drafter = random_dflash(checkpoint.parent / "dflash", checkpoint, second=False)

    def folder(device):
        if not (out := checkpoint.parent / device).exists():
            ortgdn.export(checkpoint, out, device=device, dtype="fp32", drafter=drafter)
        return out

    return folder


@pytest.fixture(scope="session")
def folder(exports, device):
    return exports(device)


@pytest.fixture(scope="session")
def tolerance(device):
    """Of a log probability. CUDA's softmax attention keeps its cache in fp16."""
    return 2e-4 if device == "cpu" else 2e-2


@pytest.fixture(scope="session")
def recorded(test_data, device, tmp_path_factory):
    """An export of the recorded checkpoint, and its cases."""
    source, cases = recorded_cases(test_data)
    out = tmp_path_factory.mktemp("recorded")
    return ortgdn.export(source, out, device=device, dtype="fp32").folder, cases


@pytest.fixture
def tower_runs(monkeypatch):
    """Gives the number of pictures for which an engine's tower has made rows in this test."""
    counts, encode = collections.Counter(), Encoder._encode

    def counting(encoder, *given):
        rows = encode(encoder, *given)
        counts[encoder] += 1
        return rows

    monkeypatch.setattr(Encoder, "_encode", counting)
    return lambda engine: counts[engine.encoder]
