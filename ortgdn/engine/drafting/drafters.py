"""Cheap guesses at the next tokens, for the target model to verify."""

import dataclasses
from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol, runtime_checkable

import numpy as np

from ortgdn.engine.request import Request
from ortgdn.generate.sampling import Draft

if TYPE_CHECKING:
    from ortgdn.engine.engine import Engine


@runtime_checkable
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
    """Guesses with a smaller hybrid, on an engine of its own.

    Each guess is a short request there, which that engine's prefix cache resumes from the one
    before. It shares the target's noise, so sampled guesses stand about as often as they can.
    """

    def __init__(self, engine: "Engine") -> None:
        self.engine = engine

    def prepare(self, lanes: int, capacity: int) -> None:
        """The engine has its pools."""

    def propose(
        self, requests: Mapping[int, Request], counts: Mapping[int, int]
    ) -> dict[int, Draft]:
        guesses = {
            lane: Request(
                request.index,
                list(request.tokens),
                limit,
                frozenset(),
                dataclasses.replace(request.sampling, logprobs=None),
                request.random,
                0,
                prompt_length=request.prompt_length,
                noise_seed=request.noise_seed,
            )
            for lane, request in requests.items()
            if (limit := len(request.tokens) + counts[lane]) <= self.engine.context_length
        }
        try:
            for guess in guesses.values():
                self.engine.submit(guess)
            while self.engine.busy:
                self.engine.step()
        finally:
            for guess in guesses.values():
                self.engine.abort(guess)
        return {lane: Draft(g.tokens[len(requests[lane].tokens) :]) for lane, g in guesses.items()}
