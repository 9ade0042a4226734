"""Sampling draws from the target's distribution, with a drafter or without."""

import collections

import numpy as np
import pytest

import ortgdn
from ortgdn.generate.sampling import Draft, Sampling, accept_by_rejection, draw
from support.decoders import BareDecoder


def assert_distributed_as(samples, probabilities):
    """Pearson's test, at a level that a right sampler fails about once in a million seeds."""
    counts = collections.Counter(samples)
    assert set(counts) <= {outcome for outcome, p in probabilities.items() if p > 0}
    expected = {outcome: p * len(samples) for outcome, p in probabilities.items() if p > 0}
    statistic = sum((counts[outcome] - mean) ** 2 / mean for outcome, mean in expected.items())
    spread = 2 / (9 * (len(expected) - 1))  # Wilson and Hilferty's normal approximation
    assert ((statistic / (len(expected) - 1)) ** (1 / 3) - (1 - spread)) / spread**0.5 < 4.75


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
    actual = Sampling(**settings).distribution(np.log([0.1, 0.4, 0.2, 0.3]))
    np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("sampled", [True, False], ids=["sampled draft", "fixed draft"])
def test_rejection_undoes_a_bad_drafter_s_bias(sampled):
    target, proposal = np.array([0.1, 0.4, 0.2, 0.3]), np.array([0.7, 0.0, 0.25, 0.05])
    random, samples = np.random.default_rng(0), []
    for _ in range(5000):
        draft = Draft([draw(proposal, random)], [proposal]) if sampled else Draft([0])
        samples.append(accept_by_rejection(draft, np.log([target] * 2), Sampling(1.0), random)[0])
    assert_distributed_as(samples, dict(enumerate(target)))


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


@pytest.mark.parametrize("draft", [None, "fixed", "drafter"])
def test_sequences_follow_the_target(small, draft):
    sampling, prompt, length = Sampling(temperature=0.1, top_k=2), "abab", 4
    decoder = BareDecoder(small / "target", library=False)
    drafter = {None: None, "fixed": AlwaysGreedy(decoder), "drafter": small / "drafter"}[draft]
    generator = ortgdn.Generator(small / "target", draft=drafter, lanes=32)
    paths = {(): 1.0}
    for _ in range(length):
        paths = {
            (*path, token): probability * p
            for path, probability in paths.items()
            for logits in decoder.in_pieces([[*generator.tokenizer.encode(prompt), *path]], [])[0]
            for token, p in enumerate(sampling.distribution(logits))
            if p
        }
    generation = generator.generate(
        [prompt] * 1000, max_new_tokens=length, temperature=0.1, top_k=2, seed=1, stop_tokens=()
    )
    assert_distributed_as([tuple(result.tokens) for result in generation.results], paths)
    assert draft is None or 1.2 < generation.mean_accepted_length < 2.9


@pytest.mark.parametrize("draft", [None, "drafter"])
def test_a_seed_fixes_the_text_whatever_the_lanes(small, draft):
    def sample(seed, lanes):
        generator = ortgdn.Generator(small / "target", draft=draft and small / draft, lanes=lanes)
        generation = generator.generate(
            ["a", "a", "bcd"], max_new_tokens=12, temperature=1, seed=seed
        )
        return [result.tokens for result in generation.results]

    first = sample(5, 3)
    assert first == sample(5, 1)
    assert first != sample(6, 3)
    assert first[0] != first[1]
