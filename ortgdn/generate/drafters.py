"""Cheap guesses at the next tokens, for the target model to verify."""

from collections.abc import Mapping
from typing import Protocol

import numpy as np

from ortgdn.generate.decoder import Decoder
from ortgdn.generate.lanes import Lanes, Logits, lanes_for
from ortgdn.generate.request import Request
from ortgdn.generate.sampling import Draft, draw


class Drafter(Protocol):
    def prepare(self, lanes: int, capacity: int) -> None:
        """Called before a run that has so many lanes, of at most `capacity` tokens."""

    def propose(
        self, requests: Mapping[int, Request], counts: Mapping[int, int]
    ) -> dict[int, Draft]:
        """By lane, at most `counts` tokens to follow each request's. No count is below 1."""


class NgramDrafter:
    """Finds where the last few tokens occurred before, and guesses that the same follows."""

    def __init__(self, shortest: int = 2, longest: int = 4) -> None:
        self._shortest, self._longest = shortest, longest

    def prepare(self, lanes: int, capacity: int) -> None:
        """There is nothing to allocate."""

    def propose(
        self, requests: Mapping[int, Request], counts: Mapping[int, int]
    ) -> dict[int, Draft]:
        return {lane: self._look_up(r.tokens, counts[lane]) for lane, r in requests.items()}

    def _look_up(self, history: list[int], count: int) -> Draft:
        tokens = np.array(history)
        ends, follows = np.arange(len(tokens) - 1), None
        for back in range(min(self._longest, len(tokens) - 1)):
            ends = ends[(ends >= back) & (tokens[ends - back] == tokens[-1 - back])]
            if len(ends) and back + 1 >= self._shortest:
                follows = ends[-1] + 1
        # Where the copy reaches the end, the text is in a loop: go round again.
        return Draft() if follows is None else Draft(np.resize(tokens[follows:], count).tolist())


class ModelDrafter:
    """Guesses with a smaller hybrid.

    Its state holds only tokens that the target has accepted. Guesses run on a copy, which is
    dropped, and the step that catches up with the target also gives the first new guess.
    """

    def __init__(self, decoder: Decoder) -> None:
        self._decoder = decoder
        self._lanes: Lanes | None = None
        self._seen: dict[int, tuple[Request, int]] = {}

    def prepare(self, lanes: int, capacity: int) -> None:
        self._lanes = lanes_for(self._decoder, lanes, capacity, reuse=self._lanes)
        self._seen = {}

    def propose(
        self, requests: Mapping[int, Request], counts: Mapping[int, int]
    ) -> dict[int, Draft]:
        lanes = self._lanes
        assert lanes is not None, "prepare() comes first"
        unseen = {}
        for lane, request in requests.items():
            owner, seen = self._seen.get(lane, (None, 0))
            if owner is not request:
                seen = len(request.tokens) - 1
                lanes.prefill(lane, request.tokens[:seen])
            unseen[lane] = request.tokens[seen:]
            self._seen[lane] = request, len(request.tokens)

        drafts = {lane: Draft() for lane in requests}
        logits = lanes.advance(unseen)
        while True:
            _extend(drafts, logits, requests)
            short = {i: d.tokens[-1:] for i, d in drafts.items() if len(d.tokens) < counts[i]}
            if not short:
                return drafts
            logits = lanes.peek(short)


def _extend(drafts: Mapping[int, Draft], logits: Logits, requests: Mapping[int, Request]) -> None:
    sampling = next(iter(requests.values())).sampling
    if sampling.greedy:
        for lane, best in logits.best().items():
            drafts[lane].tokens.append(int(best[-1]))
        return
    for lane, values in logits.values().items():
        distribution = sampling.distribution(values[-1])
        drafts[lane].distributions.append(distribution)
        drafts[lane].tokens.append(draw(distribution, requests[lane].random))
