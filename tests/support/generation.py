"""Exported models for the tests of the engine and of what stands on it."""

import pytest

import ortgdn
from support.checkpoints import random_checkpoint


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """A random target and a drafter that sometimes agrees with it, for the CPU."""
    root = tmp_path_factory.mktemp("small")
    source = random_checkpoint(root / "checkpoint")
    ortgdn.export(source, root / "target", device="cpu", draft_tokens=7)
    ortgdn.export(source, root / "drafter", device="cpu", quantize="int4", recipe="plain")
    return root


@pytest.fixture(scope="session")
def trained(test_data, device, tmp_path_factory):
    root = tmp_path_factory.mktemp("trained")
    for name, drafts in (("target", 7), ("draft", 0)):
        source = test_data / "checkpoints" / f"trained_{name}"
        ortgdn.export(source, root / name, device=device, dtype="fp32", draft_tokens=drafts)
    return root
