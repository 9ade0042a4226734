"""The recorded cases give transformers' pixels, rows, positions, logits and tokens."""

import numpy as np
import pytest

from ortgdn.engine.scheduling import scheduler
from support.engines import assert_alternatives, finish
from support.serving import serve
from support.vision import ask, engine_on, recorded_cases, tower_inputs


def run(engine, cases, tolerance, *, together):
    requests = {}
    for name, case in cases.items():
        requests[name] = ask(engine, case["messages"], max_new_tokens=16, logprobs=20)
        if not together:
            finish(engine)
    finish(engine)
    for name, request in requests.items():
        case = cases[name]
        assert request.tokens == case["prompt_ids"] + case["tokens"], (name, request.error)
        assert_alternatives(request.logprobs[0], case["logits"].ravel(), tolerance)
    return requests


def test_pixels_rows_and_positions(recorded):
    folder, cases = recorded
    engine = engine_on(folder)
    for name, case in cases.items():
        engine.clear_cache()
        request = ask(engine, case["messages"], max_new_tokens=1)
        pictures = [*request.pictures.values()]
        assert request.position_shift + request.prompt_length == case["next_position"]
        if not pictures:
            continue
        np.testing.assert_array_equal(request.positions, case["position_ids"], name)
        pixels = [tower_inputs(picture.pixels, engine.sight.settings)[0] for picture in pictures]
        finish(engine)
        for found, keys, close in (
            (pixels, ("pixel_values", "pixel_values_videos"), 1e-6),
            ([picture.rows for picture in pictures], ("image_features", "video_features"), 1e-4),
        ):
            expected = np.concatenate([case[key] for key in keys if key in case])
            np.testing.assert_allclose(np.concatenate(found), expected, atol=close, err_msg=name)


@pytest.mark.parametrize("chunk", [None, 1, 5, 7])
def test_alone_whole_and_in_chunks(recorded, tolerance, chunk):
    folder, cases = recorded
    assert len(cases) == 19
    engine = engine_on(folder, lanes=1, prefill_chunk=chunk, prefix_cache=False)
    run(engine, cases, tolerance, together=False)


@pytest.mark.parametrize("chunk", [None, 7])
def test_in_one_batch_and_then_from_the_cache(recorded, tolerance, chunk, monkeypatch, tower_runs):
    """These prompts are too short for a checkpoint to pay, so they get one before their end."""
    monkeypatch.setattr(scheduler, "mark_prompt", lambda seat, *_: seat.marks.add(seat.length - 1))
    folder, cases = recorded
    engine = engine_on(folder, prefill_chunk=chunk, overlap=True, state_slots=99)
    run(engine, cases, tolerance, together=True)
    engine.sight.forget()
    runs = tower_runs(engine)
    monkeypatch.setattr(scheduler, "mark_prompt", lambda *_: None)
    for request in run(engine, cases, tolerance, together=True).values():
        assert request.cached_tokens == request.prompt_length - 1
    assert tower_runs(engine) == runs


def test_through_the_openai_package(recorded):
    folder, cases = recorded
    with serve(folder) as server:
        for name, case in cases.items():
            answer = server.chat(case["messages"], temperature=0, max_tokens=16)
            message = answer.choices[0].message
            assert (message.reasoning_content or "") + message.content == case["text"], name
            assert answer.usage.prompt_tokens == len(case["prompt_ids"])


def test_another_builders_three_models(test_data):
    """Two of them lie in subfolders."""
    _, cases = recorded_cases(test_data)
    engine = engine_on(test_data / "vision/exports/genai018_vision_fp32", prefill_chunk=7)
    run(engine, cases, 2e-4, together=True)
