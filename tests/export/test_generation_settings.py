"""Sampling defaults mean what they mean in transformers and onnxruntime-genai."""

import json

import pytest

import ortgdn
from ortgdn.chat.defaults import sampling_defaults
from support.checkpoints import edit_json

GREEDY = {"temperature": 0}


@pytest.mark.parametrize(
    ("settings", "defaults", "note"),
    [
        ({"do_sample": True, "temperature": 0.7}, {"temperature": 0.7, "top_k": 50}, None),
        ({"do_sample": True, "top_k": -1}, {"temperature": 1, "top_k": 0}, None),
        ({"do_sample": False, "repetition_penalty": 2}, GREEDY | {"repetition_penalty": 2}, None),
        ({"temperature": 0.7, "top_p": 0.8}, GREEDY, "temperature, top_p but not do_sample"),
        ({"num_beams": 1, "suppress_tokens": [], "min_length": 0, "use_cache": True}, GREEDY, None),
        ({"suppress_tokens": [5], "num_beams": 2}, GREEDY, "num_beams, suppress_tokens, which"),
        ({"forced_eos_token_id": 0}, GREEDY, "forced_eos_token_id"),
    ],
)
@pytest.mark.parametrize("name", ["generation_config.json", "config.json"])
def test_an_export_keeps_their_meaning_or_has_a_note(name, settings, defaults, note, checkpoint):
    (checkpoint / name).exists() or (checkpoint / name).write_text("{}")
    edit_json(checkpoint / name, **{"do_sample": None} | settings)
    report = ortgdn.export(checkpoint, checkpoint.with_name("onnx"), device="cpu", check=False)
    assert [note in each for each in report.notes if name in each] == [True] * bool(note)
    if name != "config.json":
        assert sampling_defaults(report.folder) == defaults
        (report.folder / name).unlink()
    if settings.keys() & {"do_sample", "temperature"}:
        assert {"top_p": 1} | sampling_defaults(report.folder) == {"top_p": 1} | defaults


@pytest.mark.parametrize(
    ("search", "defaults"),
    [
        ({"top_p": 0, "max_length": 99}, {"temperature": 1, "top_k": 50}),
        ({"top_k": 0}, {"temperature": 0, "top_k": 0}),
        ({"top_k": 0, "top_p": 0.9}, {"temperature": 1, "top_k": 0, "top_p": 0.9}),
    ],
)
def test_another_builders_folder(search, defaults, tmp_path):
    search = search | {"do_sample": True, "no_repeat_ngram_size": 3}
    (tmp_path / "genai_config.json").write_text(json.dumps({"search": search}))
    with pytest.warns(UserWarning, match="sets no_repeat_ngram_size, which"):
        assert sampling_defaults(tmp_path) == defaults
