"""Cheap guesses at the next tokens, for the target model to verify."""

from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from ortgdn.generate.sampling import Draft, Sampling

_SHORTEST_NGRAM, _LONGEST_NGRAM = 2, 4


class DraftedRequest(Protocol):
    """What a drafter may read of a request."""

    index: int
    tokens: list[int]
    """The prompt and what has been generated."""
    sampling: Sampling
    random: np.random.Generator
    """The request's own, so that its neighbours do not change what a drafter samples."""

    @property
    def remaining(self) -> int:
        """The most tokens that it may still get."""


@runtime_checkable
class Drafter(Protocol):
    def prepare(self, lanes: int, capacity: int) -> None:
        """Called before a run that has so many lanes, of at most `capacity` tokens."""

    def propose(
        self, requests: Mapping[int, DraftedRequest], counts: Mapping[int, int]
    ) -> dict[int, Draft]:
        """By lane, at most `counts` tokens to follow each request's. No count is below 1."""


class NgramDrafter:
    """Finds where the last few tokens occurred before, and guesses that the same follows."""

    def prepare(self, lanes: int, capacity: int) -> None:
        """There is nothing to allocate."""

    def propose(
        self, requests: Mapping[int, DraftedRequest], counts: Mapping[int, int]
    ) -> dict[int, Draft]:
        return {lane: self._look_up(r.tokens, counts[lane]) for lane, r in requests.items()}

    def _look_up(self, history: list[int], count: int) -> Draft:
        tokens = np.array(history)
        ends, follows = np.arange(len(tokens) - 1), None
        for back in range(min(_LONGEST_NGRAM, len(tokens) - 1)):
            ends = ends[(ends >= back) & (tokens[ends - back] == tokens[-1 - back])]
            if len(ends) and back + 1 >= _SHORTEST_NGRAM:
                follows = ends[-1] + 1
        # Where the copy reaches the end, the text is in a loop: go round again.
        return Draft() if follows is None else Draft(np.resize(tokens[follows:], count).tolist())
