"""One prompt on its way to a completion."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from ortgdn.arrays import Array
from ortgdn.engine.keys import ENTRY, Key, PromptKey, key_of
from ortgdn.engine.reply_text import ReplyText
from ortgdn.generate.sampling import Sampling
from ortgdn.vision.pictures import Picture

FinishReason = Literal["stop", "length", "abort", "error"]
TokenMask = Callable[[list[int]], Array]
"""From the reply so far to int32 words, in which bit `t % 32` of word `t // 32` allows token t."""


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


@dataclass(frozen=True, eq=False)
class FixedMask:
    """A `TokenMask` that does not depend on the reply, so that no step has to wait for it."""

    words: Array

    @classmethod
    def of(cls, tokens: Sequence[int], vocab_size: int) -> "FixedMask":
        allowed = np.zeros(vocab_size + -vocab_size % 32, bool)
        allowed[list(tokens)] = True
        return cls(np.packbits(allowed, bitorder="little").view(np.int32))

    def __call__(self, reply: list[int]) -> Array:
        return self.words


@dataclass(frozen=True, slots=True)
class Logprob:
    """Of the model's own distribution, before any setting changes it."""

    token: int
    logprob: float
    alternatives: list[tuple[int, float]]
    """The likeliest tokens and their log probabilities, in order."""


@dataclass(eq=False, kw_only=True)
class Request:
    tokens: list[int]
    """The prompt and what has been generated."""
    prompt_length: int
    prompt_key: PromptKey
    limit: int
    """The most that `tokens` may grow to."""
    least: int = 0
    """No stop token or stop string ends it until `tokens` is longer than this."""
    index: int = 0
    """Which of one call's prompts it is. Each gets its own random stream from the seed."""
    stop_tokens: Set[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    random: np.random.Generator = field(default_factory=np.random.default_rng)
    """For a drafter: the request's own, so that its neighbours do not change what it samples."""
    noise_seed: int = 0
    token_mask: TokenMask | None = None
    embeddings: Mapping[int, Array] = field(default_factory=dict)
    """Float `[n, H]` rows in the place of `n` prompt tokens' embeddings, by the first's index."""
    pictures: Mapping[int, Picture] = field(default_factory=dict)
    """The same for images and videos, whose rows may be yet to come."""
    positions: Array | None = None
    """`[3, prompt_length]`: rotary positions. Later tokens count on from the highest."""
    prompt_alternatives: int | None = None
    """For each of `prompt_logprobs`. None if those are not wanted."""
    reply: ReplyText | None = None
    """None where nobody reads the text."""

    finish_reason: FinishReason | None = None
    error: str | None = None
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)
    """Of each prompt token but the first."""
    cached_tokens: int = 0
    """Prompt tokens that the prefix cache spared."""

    @property
    def remaining(self) -> int:
        return self.limit - len(self.tokens)

    @property
    def new_tokens(self) -> list[int]:
        """With the stop token."""
        return self.tokens[self.prompt_length :]

    @property
    def text(self) -> str:
        """What is certain so far. It never holds a stop token or a stop string."""
        return self.reply.text if self.reply else ""

    @functools.cached_property
    def plain(self) -> bool:
        """Whether its token is simply the likeliest, and nothing more is asked."""
        s = self.sampling
        altered = s.penalises or s.logit_bias or self.token_mask or self.least
        return s.greedy and s.logprobs is None and not altered

    @functools.cached_property
    def reads_reply(self) -> bool:
        """Whether the host needs each of its tokens before the next can be chosen."""
        return self.token_mask is not None and not isinstance(self.token_mask, FixedMask)

    @functools.cached_property
    def position_shift(self) -> int:
        """A new token's rotary position, less its index."""
        return 0 if self.positions is None else int(self.positions.max()) + 1 - self.prompt_length

    @property
    def scoring(self) -> bool:
        wanted = 0 if self.prompt_alternatives is None else self.prompt_length - 1
        return len(self.prompt_logprobs) < wanted

    @property
    def skippable(self) -> int:
        """How many leading tokens need no logits, and so may come from the prefix cache."""
        return len(self.prompt_logprobs) if self.scoring else len(self.tokens) - 1

    def awaited(self, computed: int) -> dict[int, Picture]:
        """The pictures whose rows it lacks, and needs after so many tokens."""
        pictures = self.pictures.items()
        return {at: p for at, p in pictures if p.rows is None and at + p.tokens > computed}

    def given_rows(self) -> Iterator[tuple[int, Array]]:
        """All that replace embeddings, with the first's index."""
        yield from self.embeddings.items()
        yield from ((at, p.rows) for at, p in self.pictures.items() if p.rows is not None)

    def key(self, length: int) -> Key:
        """Of the state after so many of its tokens."""
        prompt = self.prompt_key.key
        return prompt[: length * ENTRY] + key_of(self.tokens[len(prompt) // ENTRY : length])

    def extend(self, tokens: Sequence[int]) -> int:
        """Append `tokens` until the request finishes. Returns how many it took."""
        for count, token in enumerate(tokens, 1):
            self.tokens.append(token)
            may_stop = len(self.tokens) > self.least
            if token in self.stop_tokens or (self.reply and self.reply.add(token, may_stop)):
                self.finish("stop")
            elif len(self.tokens) == self.limit:
                self.finish("length")
            if self.finish_reason:
                return count
        return len(tokens)

    def finish(self, reason: FinishReason, error: str | None = None) -> None:
        stopped = self.reply is not None and self.reply.close(len(self.tokens) > self.least)
        self.finish_reason = "stop" if stopped and reason == "length" else reason
        self.error = error

    def update_since(self, told: int) -> "Update":
        """`told` counts the tokens that the prompt and earlier updates hold."""
        logprobs, text = (
            self.logprobs[told - self.prompt_length :],
            self.reply and self.reply.news(),
        )
        return Update(self, self.tokens[told:], text or "", logprobs, self.finish_reason)


@dataclass(frozen=True, slots=True)
class Update:
    """What one step added to a request. The last one has a `finish_reason`."""

    request: Request
    tokens: list[int]
    text: str
    logprobs: list[Logprob]
    finish_reason: FinishReason | None
