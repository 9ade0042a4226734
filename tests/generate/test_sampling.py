"""Sampling draws from the target's distribution, with a drafter or without."""

import numpy as np
import pytest

import ortgdn
from ortgdn.generate.sampling import Draft
from ortgdn.reference.sampling import distribution
from support.decoders import BareDecoder
from support.statistics import assert_distributed_as


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"temperature": 1e-9}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"temperature": 1, "top_k": 99}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 1, "top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_distribution(settings, expected):
    actual = distribution(np.log([0.1, 0.4, 0.2, 0.3]), **settings)
    np.testing.assert_allclose(actual, expected, atol=1e-12)


class AlwaysGreedy:
    """Proposes the likeliest path, so that a sampler that accepts too readily shows."""

    def __init__(self, decoder):
        self.decoder, self.paths = decoder, {}

    def prepare(self, lanes, capacity):
        pass

    def propose(self, requests, counts):
        keys = {lane: (tuple(request.tokens), counts[lane]) for lane, request in requests.items()}
        for key in set(keys.values()) - self.paths.keys():
            self.paths[key] = self.decoder.greedy(*key)
        return {lane: Draft(self.paths[key]) for lane, key in keys.items()}


class Biased(AlwaysGreedy):
    """Samples the likeliest path or a token that the target never takes, and gives the odds."""

    def propose(self, requests, counts):
        drafts = super().propose(requests, counts)
        for lane, draft in drafts.items():
            odds = 0.8 * np.eye(264)[draft.tokens[0]] + 0.2 * np.eye(264)[263]
            drafts[lane] = Draft([int(requests[lane].random.choice(264, p=odds))], [odds])
        return drafts


@pytest.mark.parametrize("draft", [None, "fixed", "sampled", "drafter"])
def test_sequences_follow_the_target(small, draft):
    sampling, prompt, length = {"temperature": 0.1, "top_k": 2}, "abab", 4
    decoder = BareDecoder(small / "target", library=False)
    drafter = {
        "fixed": AlwaysGreedy(decoder),
        "sampled": Biased(decoder),
        "drafter": small / "drafter",
    }.get(draft)
    generator = ortgdn.Generator(
        small / "target", draft=drafter, lanes=32, threads=1, fixed_drafts=True
    )
    paths = {(): 1.0}
    for _ in range(length):
        paths = {
            (*path, token): probability * p
            for path, probability in paths.items()
            for logits in decoder.in_pieces([[*generator.tokenizer.encode(prompt), *path]], [])[0]
            for token, p in enumerate(distribution(logits, **sampling))
            if p
        }
    generation = generator.generate(
        [prompt] * 1000, max_new_tokens=length, seed=1, stop_tokens=(), **sampling
    )
    assert_distributed_as([tuple(result.tokens) for result in generation.results], paths)
    assert draft is None or 1.2 < generation.mean_accepted_length < 2.9


def test_a_drafting_model_shares_the_noise(small):
    generator = ortgdn.Generator(small / "target", draft=small / "target", fixed_drafts=True)
    options = {"temperature": 1, "presence_penalty": 1, "max_new_tokens": 25, "stop_tokens": ()}
    assert generator.generate(["a", "bc"], **options).mean_accepted_length == 8


@pytest.mark.parametrize("draft", [None, "ngram", "drafter"])
def test_a_seed_fixes_the_text_whatever_the_lanes_and_the_drafter(small, draft):
    def sample(seed, lanes, draft=draft):
        source = small / draft if draft == "drafter" else draft
        generator = ortgdn.Generator(small / "target", draft=source, lanes=lanes)
        generation = generator.generate(
            ["a", "a", "bcd"], max_new_tokens=12, temperature=1, seed=seed
        )
        return [result.tokens for result in generation.results]

    first = sample(5, 3)
    assert first == sample(5, 1) == sample(5, 3, None)
    assert first != sample(6, 3)
    assert first[0] != first[1]
