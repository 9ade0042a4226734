from pathlib import Path

import pytest

from support.generation import trained  # noqa: F401
from support.serving import chat_model, serve


def pytest_collection_modifyitems(items):
    """The `openai` package warns of /v1/completions."""
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning"))


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    template = Path(__file__).with_name("chat_template.jinja").read_text()
    return chat_model(tmp_path_factory.mktemp("chat"), template)


@pytest.fixture(scope="session")
def _shared_server(folder):
    with serve(folder) as server:
        yield server


@pytest.fixture
def server(_shared_server):
    _shared_server.script = None
    return _shared_server
