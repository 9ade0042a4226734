import os
from pathlib import Path

import pytest

from ortgdn import runtime


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := runtime.cuda_problem()):
        pytest.skip(f"needs a GPU: {problem}")


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def test_data():
    """The folder of real exports and checkpoints."""
    folder = os.environ.get("ORTGDN_TEST_DATA")
    if not folder:
        pytest.skip("ORTGDN_TEST_DATA is not set")
    return Path(folder)
