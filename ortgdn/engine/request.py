"""One prompt on its way to a completion."""

import functools
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ortgdn.engine.reply import Reply
from ortgdn.generate.sampling import Sampling
from ortgdn.reference.elementwise import Array

FinishReason = Literal["stop", "length", "abort", "error"]
TokenMask = Callable[[list[int]], Array]
"""From the reply so far to int32 words, in which bit `t % 32` of word `t // 32` allows token t."""


@dataclass(frozen=True)
class Logprob:
    """Of the model's own distribution, before any setting changes it."""

    token: int
    logprob: float
    alternatives: list[tuple[int, float]]
    """The likeliest tokens and their log probabilities, in order."""


@dataclass(eq=False)
class Request:
    index: int
    """Which of one call's prompts it is. Each gets its own random stream from the seed."""
    tokens: list[int]
    """The prompt and what has been generated."""
    limit: int
    """The most that `tokens` may grow to."""
    stop_tokens: Set[int]
    sampling: Sampling
    random: np.random.Generator
    """For a drafter: the request's own, so that its neighbours do not change what it samples."""
    draft_tokens: int
    """The most tokens to draft for its next step."""
    finish_reason: FinishReason | None = None
    prompt_length: int = 0
    noise_seed: int = 0
    token_mask: TokenMask | None = None
    reply: Reply | None = None
    """None where nobody reads the text."""
    logprobs: list[Logprob] = field(default_factory=list)
    cached_tokens: int = 0
    """Prompt tokens that the prefix cache spared."""
    error: str | None = None

    @property
    def remaining(self) -> int:
        return self.limit - len(self.tokens)

    @functools.cached_property
    def plain(self) -> bool:
        """Whether its token is simply the likeliest, and nothing more is asked."""
        s = self.sampling
        return (
            s.greedy and s.logprobs is None and not (s.penalises or s.logit_bias or self.token_mask)
        )

    @property
    def new_tokens(self) -> list[int]:
        """With the stop token."""
        return self.tokens[self.prompt_length :]

    @property
    def text(self) -> str:
        """What is certain so far. It never holds a stop token or a stop string."""
        return self.reply.text if self.reply else ""

    def extend(self, tokens: Sequence[int]) -> list[int]:
        """Append `tokens` until the request finishes. Returns those that it took."""
        start = len(self.tokens)
        for token in tokens:
            self.tokens.append(token)
            if token in self.stop_tokens or (self.reply and self.reply.add(token)):
                self.finish("stop")
            elif len(self.tokens) == self.limit:
                self.finish("length")
            if self.finish_reason:
                break
        return self.tokens[start:]

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        stopped = self.reply is not None and self.reply.close()
        self.finish_reason = "stop" if stopped and reason == "length" else reason
        self.error = error


@dataclass(frozen=True, slots=True)
class Update:
    """What one step added to a request. The last one has a `finish_reason`."""

    request: Request
    tokens: list[int]
    text: str
    logprobs: list[Logprob]
    finish_reason: FinishReason | None
