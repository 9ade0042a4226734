"""Which of its schemes each unit gets."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_MOST_READ = 1.03
"""Times the bits that the searched recipe reads for a token, which set the speed of decoding."""


@dataclass(frozen=True)
class Offer:
    """One unit's schemes, from the smallest on."""

    bits: Sequence[int]
    losses: Sequence[float]
    searched: int
    """The index of the one that the searched recipe gives it."""
    share_read: float = 1


def choose(offers: Sequence[Offer]) -> list[int]:
    """An index for each: in no more bits than the searched recipe's, and with no more loss.

    All start from their smallest scheme. Then the change that gains most for its bits is made, for
    as long as one fits.
    """
    costs = [np.outer(offer.bits, [1, offer.share_read]) for offer in offers]  # stored, and read
    searched, chosen = [offer.searched for offer in offers], [0] * len(offers)
    limits = np.sum([cost[i] for cost, i in zip(costs, searched, strict=True)], 0) * [1, _MOST_READ]
    spare = limits - np.sum([cost[0] for cost in costs], axis=0)
    while changes := [
        (gain / (extra / limits).sum(), unit, index)
        for unit, (offer, now) in enumerate(zip(offers, chosen, strict=True))
        for index in range(now + 1, len(offer.bits))
        if (gain := offer.losses[now] - offer.losses[index]) > 0
        and ((extra := costs[unit][index] - costs[unit][now]) <= spare).all()
    ]:
        _, unit, index = max(changes)
        spare -= costs[unit][index] - costs[unit][chosen[unit]]
        chosen[unit] = index

    def loss(indices: Sequence[int]) -> float:
        return sum(offer.losses[index] for offer, index in zip(offers, indices, strict=True))

    return chosen if loss(chosen) < loss(searched) else searched
