"""What earlier releases wrote keeps working."""

import json

import pytest

import ortgdn
from ortgdn import compare
from ortgdn.runtime import create_session
from support.fusing import assert_gives_the_recorded_outputs


@pytest.fixture
def released(test_data):
    return test_data / "released/41de000"


@pytest.mark.parametrize("again", [None, "mixer", "contrib"])
def test_fused_model(test_data, released, tmp_path, again):
    file = released / "fused/model.onnx"
    if again:
        file = ortgdn.fuse(file.parent, tmp_path / "out", ops=again).written
    for library in (False, True):
        session = create_session(file, library=library)
        assert_gives_the_recorded_outputs(session, test_data / "exports/genai018_cpu_fp32")


@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("name", ["int8_drafting", "bf16_contrib"])
def test_exported_folder(released, tmp_path, name, again):
    folder, recorded = released / name, json.loads((released / "greedy.json").read_text())
    if again:
        folder = ortgdn.fuse(folder, tmp_path / "out").written.parent
        assert compare(released / name, folder).passed
    tokens = recorded["tokens"][name]
    generator = ortgdn.Generator(folder, threads=1)
    (result,) = generator.generate(recorded["prompt"], max_new_tokens=len(tokens)).results
    assert list(result.tokens) == tokens
