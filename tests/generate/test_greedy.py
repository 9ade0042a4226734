"""Lanes and drafters never change what greedy decoding gives."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ortgdn
from ortgdn.engine.scheduling.scheduler import Scheduler
from ortgdn.generate.drafters import NgramDrafter
from support.checkpoints import greedy_cases
from support.decoders import BareDecoder
from support.engines import RightUpToAPoint

PROMPTS = ["a", "abcabcabcabc", "The quick brown fox " * 3, "xyz", "0123456789"]


@pytest.mark.parametrize("draft", [None, "ngram", "draft"])
def test_trained_model_gives_transformers_tokens(trained, test_data, draft):
    cases = greedy_cases(test_data)
    count = len(cases[0]["tokens"])
    drafter = trained / draft if draft == "draft" else draft
    generator = ortgdn.Generator(trained / "target", draft=drafter, lanes=2, fixed_drafts=True)
    together = generator.generate([case["prompt"] for case in cases], max_new_tokens=count)
    assert [result.tokens for result in together.results] == [case["tokens"] for case in cases]
    for case in cases:
        alone = generator.generate(case["prompt"], max_new_tokens=count)
        assert alone.results[0].tokens == case["tokens"]
        assert alone.target_calls < 0.8 * count if draft else alone.target_calls == count


@pytest.fixture(scope="module")
def expected(small):
    """Each prompt's continuation, one token at a time on stock kernels."""
    decoder = BareDecoder(small / "target", library=False)
    encode = ortgdn.Generator(small / "target").tokenizer.encode
    return [decoder.greedy(encode(prompt), 40) for prompt in PROMPTS]


@pytest.mark.parametrize("lanes", [1, 2, 8])
@pytest.mark.parametrize("draft", [None, "ngram", "drafter"])
def test_lanes_finish_at_their_own_stop_tokens(small, expected, draft, lanes):
    stops = {expected[0][5], expected[2][21]}
    wanted = [
        tokens[: next((i + 1 for i, token in enumerate(tokens) if token in stops), None)]
        for tokens in expected
    ]
    assert len({len(tokens) for tokens in wanted}) > 2
    drafter = small / draft if draft == "drafter" else draft
    generator = ortgdn.Generator(small / "target", draft=drafter, lanes=lanes, prefill_chunk=7)
    results = generator.generate(PROMPTS, max_new_tokens=40, stop_tokens=stops).results
    assert [result.tokens for result in results] == wanted
    for result in results:
        stopped = result.tokens[-1] in stops
        assert result.finish_reason == ("stop" if stopped else "length")
        assert result.text == generator.tokenizer.decode(result.tokens[: -1 if stopped else None])


def test_lanes_share_each_step(small):
    generation = ortgdn.Generator(small / "target").generate(
        PROMPTS, max_new_tokens=10, stop_tokens=()
    )
    assert generation.target_calls == 10
    assert generation.mean_accepted_length == 1


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
@pytest.mark.parametrize("logits", ["last", "all"])
def test_lanes_accept_different_counts(small, expected, tmp_path, logits, ops):
    choices = {"device": "cpu", "draft_tokens": 4, "logits": logits, "ops": ops}
    ortgdn.export(small / "checkpoint", tmp_path, **choices)
    drafter = RightUpToAPoint(lambda r: expected[r.index], lambda r: r.index)
    generator = ortgdn.Generator(tmp_path, draft=drafter)
    generation = generator.generate(PROMPTS, max_new_tokens=40, stop_tokens=())
    assert [result.tokens for result in generation.results] == expected
    steps = sum(-(-39 // (index + 1)) for index in range(5))
    assert generation.mean_accepted_length == pytest.approx(5 * 39 / steps)


def test_a_model_that_drafts_for_itself_is_always_right(small, expected):
    generator = ortgdn.Generator(
        small / "target", draft=small / "target", lanes=2, fixed_drafts=True
    )
    generation = generator.generate(PROMPTS, max_new_tokens=33, stop_tokens=())
    assert [result.tokens for result in generation.results] == [t[:33] for t in expected]
    assert generation.mean_accepted_length == 8


@pytest.mark.parametrize("draft", [None, "drafter", "custom"])
def test_overlapping_calls_each_get_their_own_text(small, expected, draft):
    source = {"drafter": small / "drafter", "custom": NgramDrafter()}.get(draft)
    generator = ortgdn.Generator(small / "target", draft=source, lanes=3)

    def call(prompt):
        pieces = []
        options = {"max_new_tokens": 40, "on_text": lambda _, text: pieces.append(text)}
        [result] = generator.generate(prompt, stop_tokens=(), **options).results
        assert "".join(pieces) == result.text
        return result.tokens

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(call, PROMPTS * 3)) == expected * 3


def test_prompts_may_be_token_ids(small, expected):
    generator = ortgdn.Generator(small / "target")
    ids, options = generator.tokenizer.encode(PROMPTS[1]), {"max_new_tokens": 40}
    for prompts in (ids, [ids], np.array([ids]), [tuple(ids), PROMPTS[0]]):
        result = generator.generate(prompts, stop_tokens=iter(()), **options).results[0]
        assert (result.prompt, result.tokens) == (PROMPTS[1], expected[1])


def test_an_interrupted_call_does_not_affect_the_next(small, expected, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    generator = ortgdn.Generator(small / "target", draft=small / "drafter")
    with monkeypatch.context() as patch:
        patch.setattr(Scheduler, "collected", interrupt)
        with pytest.raises(KeyboardInterrupt):
            generator.generate(PROMPTS)
    generation = generator.generate(PROMPTS[3], max_new_tokens=40, stop_tokens=())
    assert generation.results[0].tokens == expected[3]


@pytest.mark.parametrize("draft", [None, "drafter"])
def test_generation_ends_at_the_context_length(small, draft):
    generator = ortgdn.Generator(small / "target", draft=draft and small / draft)
    short, long = generator.generate(["ab", "x" * 500], max_new_tokens=30, stop_tokens=()).results
    assert (len(short.tokens), len(long.tokens), long.finish_reason) == (30, 12, "length")
    prompt = generator.tokenizer.encode("x" * 500)
    assert long.tokens == BareDecoder(small / "target").greedy(prompt, 12)
