import re

import pytest

from support.op_runner import CPU, CUDA, PORTABLE_CUDA, Runner


def pytest_make_parametrize_id(val):
    """Name cases by their values, not by their positions. An address would differ by worker."""
    return None if callable(val) else re.sub(r" at 0x\w+|[\s']", "", str(val))[:90]


@pytest.fixture(scope="session")
def runner(device):
    return Runner(device)


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(CPU, id="cpu"),
        pytest.param(CUDA, id="cuda", marks=pytest.mark.gpu),
        pytest.param(PORTABLE_CUDA, id="cuda_sm80", marks=pytest.mark.gpu),
    ],
)
def each_path(request):
    """As `runner`, and once more on the CUDA kernels that every GPU can run."""
    return request.param
