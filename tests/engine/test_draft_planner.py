"""The planner on a clock of its own, so that nothing here is timed."""

import numpy as np
import pytest

from ortgdn.engine.drafting.planner import DraftPlanner


def seconds_a_token(cost, acceptance):
    """`acceptance` gives each round's chance that a draft stands."""
    planner, rng, seconds, tokens = DraftPlanner(7), np.random.default_rng(0), 0, 0
    for index in range(3000):
        length = planner.choose(1)
        accepted = min(rng.geometric(1 - acceptance(index)) - 1, length)
        spent = cost(length) * rng.uniform(1, 1.04)
        planner.record_round(1, length, spent)
        if length:
            planner.record_draft(length, accepted)
        seconds, tokens = seconds + spent / 1.02, tokens + accepted + 1
    return seconds / tokens


def best(cost, acceptance):
    return min(cost(k) / sum(acceptance**i for i in range(k + 1)) for k in range(8))


COSTS = {
    "cheap": lambda k: 1 + 0.05 * k,
    "dear": lambda k: 1 + 0.6 * k,
    "block": lambda k: 1.5 if k else 1,
}


@pytest.mark.parametrize("cost", COSTS)
@pytest.mark.parametrize("acceptance", [0, 0.2, 0.5, 0.7, 0.95])
def test_it_comes_near_the_best_length_and_never_loses_much(cost, acceptance):
    found = seconds_a_token(COSTS[cost], lambda _: acceptance)
    assert found < min(1.08 * best(COSTS[cost], acceptance), 1.05)


@pytest.mark.parametrize("cost", COSTS)
def test_it_drafts_again_when_the_text_becomes_easy(cost):
    found = seconds_a_token(COSTS[cost], lambda index: 0.95 * (index >= 500))
    assert found < 1.25 * best(COSTS[cost], 0.95)
