"""What `Engine` does with one request's options, and when something goes wrong."""

import gc

import numpy as np
import pytest
import safetensors.numpy

import ortgdn
from ortgdn.engine import sizing
from ortgdn.engine.execution.device import Cpu
from support.checkpoints import random_checkpoint
from support.decoders import BareDecoder
from support.engines import alone, assert_no_leak, finish, forcing, log_softmax
from support.memory import needs_proc, resident_bytes


@pytest.fixture(scope="module")
def engine(small):
    return ortgdn.Engine(small / "target", draft=small / "target", fixed_drafts=True, threads=1)


def run(engine, prompt, **options):
    request = engine.add(prompt, **{"stop_tokens": (), "max_new_tokens": 30} | options)
    updates = finish(engine)
    assert "".join(update.text for update in updates) == request.text
    assert [each for update in updates for each in update.logprobs] == request.logprobs
    assert [update.finish_reason for update in updates[-1:]] == [request.finish_reason]
    return request


def test_logprobs_are_the_model_s(engine, small):
    request = run(engine, "abc", temperature=0.7, top_k=9, seed=0, logprobs=3, max_new_tokens=12)
    logits = BareDecoder(small / "target").in_pieces([request.tokens], [3, *[1] * 11])[0]
    expected = log_softmax(logits)
    assert [each.token for each in request.logprobs] == request.new_tokens
    for each, row in zip(request.logprobs, expected[-13:], strict=False):
        assert each.logprob == pytest.approx(row[each.token], abs=1e-4)
        assert [token for token, _ in each.alternatives] == np.argsort(-row)[:3].tolist()


def test_penalties_count_the_prompt_and_the_reply(engine, small):
    bias = dict.fromkeys(range(97, 103), 5.0)
    options = {"presence_penalty": 0.2, "frequency_penalty": 0.3, "repetition_penalty": 1.3}
    decoder, reply = BareDecoder(small / "target"), []
    prompt = engine.tokenizer.encode("abab")
    for _ in range(30):
        x = decoder.in_pieces([prompt + reply], [])[0, -1]
        seen, counts = list({*prompt, *reply}), np.bincount(reply, minlength=len(x))
        x[seen] = np.where(x[seen] > 0, x[seen] / 1.3, x[seen] * 1.3)
        x[list(bias)] += 5
        reply.append(int((x - 0.2 * (counts > 0) - 0.3 * counts).argmax()))
    assert run(engine, prompt, logit_bias=bias, **options).new_tokens == reply


def test_a_mask_sees_the_reply_so_far(engine):
    def counting(reply):
        return np.eye(9, dtype=np.int32)[0] << len(reply)

    assert run(engine, "a", token_mask=counting, temperature=1).new_tokens == list(range(30))
    assert set(run(engine, "a", token_mask=[5, 263], temperature=9).new_tokens) == {5, 263}


@pytest.mark.parametrize(
    ("stop", "text", "tokens"),
    [
        ("c", "ab", 3),
        (["cdé", "zz"], "ab", 6),
        (["bcdéf", "d"], "abc", 4),
        (["gX"], "abcdéfg", 8),
        ("fg", "abcdé", 8),
    ],
)
def test_stop_strings(engine, stop, text, tokens):
    script = engine.tokenizer.encode("abcdéfg")
    request = run(
        engine, "a", token_mask=forcing(script, 264), stop=stop, max_new_tokens=len(script)
    )
    assert (request.text, len(request.new_tokens)) == (text, tokens)
    assert request.finish_reason == ("length" if text.endswith("g") else "stop")


def test_a_stop_string_cuts_accepted_drafts(engine):
    letters = {"logit_bias": dict.fromkeys(engine.tokenizer.encode("abcdefghijklmnop"), 50.0)}
    whole = run(engine, "xy", temperature=1, seed=1, **letters).text
    stopped = run(engine, "xy", temperature=1, seed=1, stop=whole[3:6], **letters)
    assert (stopped.text, len(stopped.new_tokens)) == (whole[:3], 6)


def test_a_mask_that_fails_ends_only_its_request(engine):
    requests = [
        engine.add("a", max_new_tokens=4, token_mask=mask) for mask in (lambda _: 1 / 0, None)
    ]
    finish(engine)
    assert [request.finish_reason for request in requests] == ["error", "length"]
    assert "division by zero" in requests[0].error


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_fail_one_request(tmp_path, device, temperature):
    source = random_checkpoint(tmp_path / "checkpoint")
    [file] = source.glob("*.safetensors")
    tensors = safetensors.numpy.load_file(file)
    next(x for name, x in tensors.items() if "embed_tokens" in name)[260] = np.nan
    safetensors.numpy.save_file(tensors, file)
    ortgdn.export(source, tmp_path / "model", device=device, dtype="fp32", check=False)
    options = {"max_new_tokens": 8, "temperature": temperature, "seed": 0, "logit_bias": {260: -99}}
    if not temperature:
        options = {"max_new_tokens": 1}
    good, bad = [1, 2, 3] * 9, [1, 260, 3] * 30
    generator = ortgdn.Generator(tmp_path / "model", state_slots=2, kv_tokens=192)
    with pytest.warns(RuntimeWarning, match="prompt 1 failed.*not finite"):
        results = generator.generate([good, bad, good[:5]], **options).results
    assert [result.finish_reason for result in results] == ["length", "error", "length"]
    expected = alone(tmp_path / "model")
    assert results[0].tokens == expected(good, **options)
    assert results[2].tokens == expected(good[:5], index=2, **options)
    with pytest.raises(ortgdn.OrtgdnError, match="not finite"):
        generator.generate(bad, **options)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("part", ["launch", "collect"])
def test_a_step_that_breaks_off_loses_nothing(small, monkeypatch, part, overlap):
    engine = ortgdn.Engine(small / "target", overlap=overlap)
    request, run_step = engine.add("abc" * 9, max_new_tokens=9), getattr(engine.runner, part)
    updates = engine.step() + engine.step()
    with monkeypatch.context() as patch:
        patch.setattr(engine.runner, part, lambda *step: (run_step(*step), 1 / 0))
        with pytest.raises(ZeroDivisionError):
            engine.step()
    told = [token for update in updates + finish(engine) for token in update.tokens]
    assert told == request.new_tokens == alone(small / "target")("abc" * 9, max_new_tokens=9)
    assert_no_leak(engine.scheduler)


def test_a_step_is_launched_before_the_one_before_is_collected(small, monkeypatch):
    engine, calls = ortgdn.Engine(small / "target", overlap=True), []
    for name in ("launch", "collect"):
        method = getattr(engine.runner, name)
        monkeypatch.setattr(
            engine.runner, name, lambda x, name=name, method=method: calls.append(name) or method(x)
        )
    options = {"max_new_tokens": 3, "presence_penalty": 1.5, "stop": "never", "temperature": 1}
    assert len(run(engine, "abc", token_mask=range(99), **options).new_tokens) == 3
    assert calls == ["launch", "launch", "collect", "launch", "collect", "collect"]


def test_no_stop_ends_a_reply_before_its_least_length(engine):
    [a, b] = engine.tokenizer.encode("ab")
    options = {"logit_bias": {a: 90.0, b: 50.0}, "min_new_tokens": 5}
    assert run(engine, "x", stop_tokens=[a], **options).new_tokens == [b] * 5 + [a]
    stopped = run(engine, "x", stop="aa", **options)
    assert (stopped.text, len(stopped.new_tokens)) == ("aaaa", 6)


def test_a_request_that_fails_leaves_no_checkpoint(engine):
    engine.clear_cache()
    failing = run(engine, "abc" * 60, token_mask=lambda reply: forcing([1, 2], 264)(reply))
    assert (failing.new_tokens, failing.finish_reason) == ([1, 2], "error")
    assert engine.statistics().checkpoints == 0


def test_a_small_cache_shortens_the_context(small):
    engine = ortgdn.Engine(small / "target", kv_tokens=64)
    assert len(run(engine, "x" * 60).new_tokens) == 4
    with pytest.raises(ortgdn.OrtgdnError, match="raise kv_tokens"):
        engine.add("x" * 64)


@needs_proc
def test_memory_is_flat_over_ten_thousand_requests(small):
    engine, rng = (
        ortgdn.Engine(small / "target", state_slots=40, threads=1),
        np.random.default_rng(0),
    )

    def serve(count):
        for _ in range(count // 50):
            for index in range(50):
                prompt = rng.integers(256, size=rng.integers(1, 20))
                request = engine.add(prompt, max_new_tokens=2, temperature=index % 2)
                if index % 10 == 0:
                    engine.abort(request)
            finish(engine)
        gc.collect()
        return len(gc.get_objects()), resident_bytes()

    (objects, size), (more_objects, later_size) = serve(2000), serve(8000)
    assert more_objects - objects < 500
    assert later_size - size < 8e6
    assert_no_leak(engine.scheduler)


@pytest.mark.parametrize(("states", "lanes"), [(0, 1), (12, 8), (10**6, 32)])
def test_lanes_are_chosen_by_memory(small, monkeypatch, states, lanes):
    slot_bytes = ortgdn.Engine(small / "target", threads=1).runner._spec.row_bytes("slots")
    monkeypatch.setattr(sizing, "_TOKENS_A_LANE", 1)
    monkeypatch.setattr(Cpu, "free_bytes", lambda self: 4 * states * slot_bytes)
    chosen = ortgdn.Engine(small / "target", lanes=None, threads=1)
    assert chosen.lanes == lanes <= chosen.statistics().slots
