"""Telling whether samples come from a distribution."""

import collections


def assert_distributed_as(samples, probabilities):
    """Pearson's test, at a level that a right sampler fails about once in a million seeds."""
    counts = collections.Counter(samples)
    assert set(counts) <= {outcome for outcome, p in probabilities.items() if p > 0}
    expected = {outcome: p * len(samples) for outcome, p in probabilities.items() if p > 0}
    statistic = sum((counts[outcome] - mean) ** 2 / mean for outcome, mean in expected.items())
    spread = 2 / (9 * (len(expected) - 1))  # Wilson and Hilferty's normal approximation
    assert ((statistic / (len(expected) - 1)) ** (1 / 3) - (1 - spread)) / spread**0.5 < 4.75
