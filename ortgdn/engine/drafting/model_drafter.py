"""Drafting with a smaller hybrid, on an engine of its own."""

import dataclasses
from collections.abc import Mapping
from typing import Protocol

from ortgdn.engine.request import Request
from ortgdn.errors import OrtgdnError
from ortgdn.folder import ModelFolder
from ortgdn.generate.drafters import DraftedRequest
from ortgdn.generate.sampling import Draft
from ortgdn.tokenizer import Tokenizer


class Stepper(Protocol):
    """What is needed of that engine."""

    context_length: int

    @property
    def busy(self) -> bool: ...

    def submit(self, request: Request) -> object: ...

    def abort(self, request: Request) -> None: ...

    def step(self) -> object: ...


class ModelDrafter:
    """Each guess is a short request, which the prefix cache resumes from the one before. It shares
    the target's noise, so sampled guesses stand about as often as they can."""

    def __init__(self, engine: Stepper) -> None:
        self.engine = engine

    def prepare(self, lanes: int, capacity: int) -> None:
        """The engine has its pools."""

    def propose(
        self, requests: Mapping[int, DraftedRequest], counts: Mapping[int, int]
    ) -> dict[int, Draft]:
        guesses = {
            lane: _continuation(request, limit)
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


def _continuation(request: DraftedRequest, limit: int) -> Request:
    """Without the request's own embeddings, pictures and positions, which are the target's."""
    assert isinstance(request, Request)
    return Request(
        tokens=list(request.tokens),
        prompt_length=request.prompt_length,
        prompt_key=request.prompt_key,
        limit=limit,
        sampling=dataclasses.replace(request.sampling, logprobs=None),
        random=request.random,
        noise_seed=request.noise_seed,
    )


def require_same_tokens(drafter: ModelFolder, target: ModelFolder, tokenizer: Tokenizer) -> None:
    """A later release of a family may add tokens, in rows that the earlier one left unused."""
    vocabularies = Tokenizer(drafter.path).vocabulary(), tokenizer.vocabulary()
    smaller, larger = sorted(vocabularies, key=len)
    if not smaller.items() <= larger.items() or drafter.vocab_size != target.vocab_size:
        raise OrtgdnError(
            f"the drafter {drafter.path} has another vocabulary than {target.path}: "
            "use a model with the same tokenizer, or the ngram drafter"
        )
