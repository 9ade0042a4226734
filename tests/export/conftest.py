import pytest

from support.checkpoints import random_checkpoint


@pytest.fixture
def checkpoint(tmp_path):
    """A small dense checkpoint that the test may spoil."""
    return random_checkpoint(tmp_path / "checkpoint")
