"""Choosing tokens from logits, and judging drafts so that the choice is distributed the same."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ortgdn.errors import OrtgdnError
from ortgdn.generate.device import Array


@dataclass(frozen=True)
class Draft:
    """Guesses at a sequence's next tokens."""

    tokens: list[int] = field(default_factory=list)
    distributions: list[Array] = field(default_factory=list)
    """What each token was sampled from. Empty if they were not chosen at random."""


@dataclass(frozen=True)
class Sampling:
    """Temperature 0 is greedy. `top_k` applies first, 0 meaning all, and then `top_p`."""

    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None

    def __post_init__(self) -> None:
        rules: Mapping[str, tuple[bool, str]] = {
            "temperature": (0 <= self.temperature < math.inf, "0 or more"),
            "top_k": (self.top_k >= 0, "0 or more"),
            "top_p": (0 < self.top_p <= 1, "above 0 and at most 1"),
            "seed": (self.seed is None or self.seed >= 0, "0 or more"),
        }
        for name, (holds, expected) in rules.items():
            if not holds:
                raise OrtgdnError(f"{name} is {getattr(self, name)}, but must be {expected}")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def distribution(self, logits: Array) -> Array:
        """The probability of each token."""
        if not np.isfinite(highest := logits.max()):
            raise OrtgdnError("the model's logits are not finite: export it with another --dtype")
        kept = np.arange(len(logits))
        if 0 < self.top_k < len(logits):
            kept = np.argpartition(logits, -self.top_k)[-self.top_k :]
        weights = np.exp((logits[kept].astype(np.float64) - highest) / self.temperature)
        if self.top_p < 1:
            order = np.argsort(-weights)
            sums = np.cumsum(weights[order])
            order = order[: np.searchsorted(sums, self.top_p * sums[-1]) + 1]
            kept, weights = kept[order], weights[order]
        probabilities = np.zeros(len(logits))
        probabilities[kept] = weights / weights.sum()
        return probabilities


def draw(weights: Array, random: np.random.Generator) -> int:
    """A token, with probability in proportion to its weight."""
    candidates = np.flatnonzero(weights > 0)
    return int(random.choice(candidates, p=weights[candidates] / weights[candidates].sum()))


def accept_greedily(draft: Draft, best: Sequence[int]) -> list[int]:
    """The target's `best` tokens, up to the first that the draft did not foresee."""
    agreed = next(
        (i for i, token in enumerate(draft.tokens) if token != best[i]), len(draft.tokens)
    )
    return list(best[: agreed + 1])


def accept_by_rejection(
    draft: Draft, logits: Array, sampling: Sampling, random: np.random.Generator
) -> list[int]:
    """The draft's accepted prefix and one more token, distributed as the target's own samples.

    A token that the drafter gave probability q and the target p stays with probability p / q. The
    first to go is replaced from the tokens that the target favours more than the drafter did.
    """
    for index, token in enumerate(draft.tokens):
        target = sampling.distribution(logits[index])
        if draft.distributions:
            proposal = draft.distributions[index]
        else:
            proposal = np.zeros_like(target)
            proposal[token] = 1
        if random.random() * proposal[token] >= target[token]:
            return [*draft.tokens[:index], draw(target - proposal, random)]
    return [*draft.tokens, draw(sampling.distribution(logits[len(draft.tokens)]), random)]
