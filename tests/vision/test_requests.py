"""Requests with images among others: the cache, pre-emption, drafters and the tower's thread."""

import contextlib
import subprocess
import sys
import threading

import numpy as np
import pytest

import ortgdn
from ortgdn.engine.engine import _LONG_PROMPT
from ortgdn.errors import ContextFull
from ortgdn.vision.tower import Tower
from support.checkpoints import copy_of
from support.drafters import drafts_of
from support.engines import assert_no_leak, finish, forcing
from support.media import VIDEO, encoded, noise
from support.vision import IMAGE_PAD, answered, ask, assert_same, engine_on, user

LONG = "Some words that fill more than a block of the cache, and so are worth a checkpoint. "
SHOWN = "<|vision_start|><|image_pad|><|vision_end|>"
CHATS = [
    [user(noise(0, 256, 192), "What?")],
    [user("Only text")],
    [user(noise(1, 256, 192), "What?")],
    [user(noise(0, 192, 256), "What?")],
    [user(LONG, noise(2), " and ", VIDEO, noise(2), noise(2))],
]


@pytest.fixture(scope="module")
def plain(folder):
    """With nothing cached and nothing beside it."""
    return engine_on(folder, lanes=1, prefix_cache=False)


@pytest.fixture(scope="module")
def expected(plain):
    return [answered(plain, chat, max_new_tokens=24) for chat in CHATS]


@pytest.fixture
def held(monkeypatch):
    """The tower starts a picture only when this is set."""
    gate, run = threading.Event(), Tower.__call__
    monkeypatch.setattr(Tower, "__call__", lambda *given: gate.wait(60) and run(*given))
    yield gate
    gate.set()


def test_equal_tokens_with_other_pixels_have_other_answers(expected):
    first, _, other, turned, _ = expected
    for request in (other, turned):
        assert request.tokens[: request.prompt_length] == first.tokens[: first.prompt_length]
        assert abs(request.logprobs[0].logprob - first.logprobs[0].logprob) > 0.03


@pytest.mark.parametrize(
    "options",
    [
        {"lanes": 1},
        {"prefill_chunk": 5, "overlap": True},
        {"draft": "ngram"},
        {"draft": "mtp", "prefill_chunk": 7},
        {"draft": "mtp", "overlap": True, "draft_tokens": 3},
        {"draft": "dflash", "prefill_chunk": 7},
        {"draft": "itself", "draft_tokens": 3},
    ],
    ids=str,
)
def test_lanes_chunks_the_cache_and_drafters_change_nothing(
    folder, expected, tolerance, options, monkeypatch, tower_runs
):
    monkeypatch.setitem(_LONG_PROMPT, "cuda", _LONG_PROMPT["cpu"])
    options = {name: folder if value == "itself" else value for name, value in options.items()}
    engine = engine_on(folder, fixed_drafts=True, **options)
    engine.runner.writer.pads |= engine.overlap
    for _ in range(2):
        requests = [ask(engine, chat, max_new_tokens=24) for chat in CHATS]
        finish(engine)
        for request, alone in zip(requests, expected, strict=True):
            assert_same(request, alone, tolerance)
    assert requests[-1].cached_tokens > len(LONG)
    assert tower_runs(engine) == 6
    assert_no_leak(engine.scheduler)


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_preempted_request_resumes_at_its_own_positions(
    folder, expected, tolerance, prefix_cache, tower_runs
):
    engine = engine_on(folder, prefill_chunk=16, prefix_cache=prefix_cache)
    requests = [ask(engine, chat, max_new_tokens=24) for chat in CHATS]
    for points in ((20, 60), (85, 95)):  # within the image, and within the reply
        while getattr(engine.scheduler.running.get(requests[0]), "computed", 0) < points[0]:
            engine.step()
        assert engine.scheduler.running[requests[0]].computed < points[1]
        for request in list(engine.scheduler.running):
            engine.scheduler.preempt(request)
    finish(engine)
    for request, alone in zip(requests, expected, strict=True):
        assert_same(request, alone, tolerance)
    assert tower_runs(engine) == 6


def test_later_turns_reuse_the_state_and_never_run_the_tower_again(
    folder, plain, tolerance, tower_runs
):
    engine, chat = engine_on(folder), [user(LONG)]
    spared = answered(engine, chat).prompt_length
    for message, runs in ((user(encoded(noise(0)), "?"), 1), (user("?"), 1), (user(noise(1)), 2)):
        chat += [{"role": "assistant", "content": "Yes."}, message]
        engine.sight.forget()  # as when other images have taken the room of these
        assert_same(request := answered(engine, chat), answered(plain, chat), tolerance)
        assert (request.cached_tokens, tower_runs(engine)) == (spared, runs)
        spared = request.prompt_length


def test_rows_are_shared_by_content_and_within_a_salt(folder, tower_runs):
    engine, image = engine_on(folder), noise(0)
    for text, source in enumerate((image, encoded(image), encoded(image, "BMP"), np.array(image))):
        answered(engine, [user(str(text), source)])
    assert tower_runs(engine) == 1
    answered(engine, [user(image)], cache_salt="another user")
    assert tower_runs(engine) == 2


def test_no_placeholder_is_drafted(folder):
    engine = engine_on(folder, draft="ngram", fixed_drafts=True)
    [letter] = engine.tokenizer.encode("a")
    options = {"images": [noise(0)], "max_new_tokens": 9, "logit_bias": {letter: 100}}
    [(_, drafts)] = drafts_of(engine, [f"baab{SHOWN}ba"], **options)
    assert drafts[1] == engine.tokenizer.encode("b<|vision_start|>")


def test_a_placeholder_that_is_typed_or_sampled_stays_text(plain):
    typed = "<|vision_start|><|image_pad|><|video_pad|><|image_"
    reply = [IMAGE_PAD, IMAGE_PAD, 5]
    chat = [user(typed), {"role": "assistant", "content": typed}, user(typed, "pad|>", noise(0))]
    request = answered(plain, chat, token_mask=forcing(reply, 264), max_new_tokens=3)
    assert (request.new_tokens, request.finish_reason) == (reply, "length")
    assert request.tokens[: request.prompt_length].count(IMAGE_PAD) == 6
    assert plain.tokenizer.decode(request.tokens).count(typed) == 3


def test_others_get_tokens_while_an_image_is_encoded(folder, plain, held, tolerance):
    """The second shares its opening with the first, and must not wait for that."""
    engine, system = engine_on(folder), {"role": "system", "content": 2 * LONG}
    engine.runner.writer.pads = True
    chats = [system, user(noise(0))], [system, user("Text")]
    pictured, text = (ask(engine, chat) for chat in chats)
    for _ in range(200):
        engine.step()
    assert (pictured.new_tokens, text.finish_reason) == ([], "length")
    held.set()
    finish(engine)
    assert_same(pictured, answered(plain, chats[0]), tolerance)


def test_no_graph_is_recorded_beside_the_tower(folder, held, monkeypatch):
    engine, recorded = engine_on(folder), []
    engine.runner.writer.pads = True
    device, record = engine.runner._device, engine.runner._device.record
    monkeypatch.setattr(device, "record", lambda work: recorded.append(1) or record(work))
    ask(engine, [user(noise(0))], max_new_tokens=1)
    while not device.quiet.locked():
        engine.step()
    text = ask(engine, [user("Text")], max_new_tokens=999)
    while len(text.new_tokens) < 6:
        engine.step()
    assert not recorded
    held.set()
    while not recorded:
        assert engine.busy
        engine.step()


def test_an_aborted_request_costs_no_more_of_the_tower(folder, held, tower_runs):
    engine = engine_on(folder)
    request = ask(engine, [user(VIDEO, noise(7))])
    engine.step()
    engine.abort(request)
    finish(engine)
    held.set()
    assert answered(engine, [user(noise(8))]).finish_reason == "length"
    assert (request.finish_reason, tower_runs(engine)) == ("abort", 1)
    assert_no_leak(engine.scheduler)


def test_a_tower_that_fails_ends_only_its_own_request(folder, expected, monkeypatch, tolerance):
    engine, run = engine_on(folder), Tower.__call__
    monkeypatch.setattr(Tower, "__call__", lambda *given: run(*given) * np.inf)
    pictured, text = (ask(engine, chat, max_new_tokens=24) for chat in CHATS[:2])
    finish(engine)
    assert (pictured.finish_reason, "not finite" in pictured.error) == ("error", True)
    assert_same(text, expected[1], tolerance)
    monkeypatch.undo()
    assert_same(answered(engine, CHATS[0], max_new_tokens=24), expected[0], tolerance)


def test_the_tower_loads_at_the_first_image_unless_it_was_replaced(exports, tmp_path, monkeypatch):
    folder = copy_of(exports("cpu"), tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    early, late = engine_on("model"), engine_on("model")
    assert (answered(early, CHATS[1]).error, early.encoder.tower) == (None, None)
    with contextlib.chdir(folder):
        request = early.add(SHOWN, images=[noise(0)], max_new_tokens=1)
        finish(early)
    assert request.finish_reason == "length"
    (folder / "new").write_bytes((folder / "vision.onnx").read_bytes())
    (folder / "new").replace(folder / "vision.onnx")
    assert answered(early, CHATS[2]).error is None
    with pytest.raises(ortgdn.OrtgdnError, match="has changed since the model was loaded"):
        ask(late, CHATS[0])


def test_python_may_end_while_the_tower_runs(exports):
    script = """
import sys, numpy, ortgdn
engine = ortgdn.Engine(sys.argv[1], threads=1, kv_tokens=4096)
assert "PIL.Image" not in sys.modules
frames = numpy.random.default_rng(0).integers(256, size=(8, 512, 512, 3), dtype="u1")
engine.add("<|video_pad|>", videos=[frames])
while not engine.encoder.tower:
    engine.step()
"""
    done = subprocess.run([sys.executable, "-c", script, exports("cpu")], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")


def test_an_image_counts_against_the_context_before_it_is_decoded(exports):
    engine, cut = engine_on(exports("cpu"), kv_tokens=64), encoded(noise(0, 320, 320))[:200]
    with pytest.raises(ContextFull, match=r"has 102 tokens.*fewer or smaller images"):
        engine.add(SHOWN, images=[cut])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("a", {"images": [noise(0)]}, r"has 0 of <\|image_pad\|> for 1 images"),
        (2 * SHOWN, {"images": [noise(0)]}, "has 2 of"),
        (SHOWN, {"videos": [[noise(0)]]}, r"has 0 of <\|video_pad"),
        (SHOWN, {"images": "a.png"}, "must be a list"),
        (SHOWN, {"images": [5]}, "of type int"),
        (SHOWN, {"images": ["no such.png"]}, "cannot read no such.png"),
        (SHOWN, {"images": [np.zeros((64, 64, 3))]}, "must be uint8"),
        (SHOWN, {"images": [noise(0)], "positions": [[0] * 3] * 3}, "cannot be combined"),
    ],
)
def test_bad_options_are_named(plain, prompt, options, message):
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        plain.add(prompt, **options)
