"""OpenAI's Completions: raw text, which `echo` with `logprobs` also scores."""

import itertools
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from ortgdn.chat.parser import Delta
from ortgdn.chat.reply import Reply
from ortgdn.engine.request import Logprob
from ortgdn.serve.dialects.body import Json, Tokens
from ortgdn.serve.dialects.choices import MOST_CHOICES, Alternatives, Choices, ChoicesBody
from ortgdn.serve.dialects.dialect import Site
from ortgdn.serve.dialects.foreign import FOREIGN
from ortgdn.serve.errors import ApiError
from ortgdn.serve.vocabulary import finite

MOST_SCORES = 2**20
"""The log probabilities of one call's prompts."""


class _Body(ChoicesBody):
    prompt: list[str | Tokens] = Field(min_length=1, max_length=MOST_CHOICES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=0)
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: int | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _as_prompts(cls, prompt: Any) -> Any:
        several = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
        return prompt if several else [prompt]

    @model_validator(mode="after")
    def _supported(self) -> Self:
        if self.best_of not in (None, 1, self.n):
            raise ValueError(f"best_of is not supported: {FOREIGN['best_of']}")
        if self.max_tokens == 0 and not self.echo:
            raise ValueError("max_tokens may be 0 only with echo")
        if (count := self.n * len(self.prompt)) > MOST_CHOICES:
            raise ValueError(f"{count} choices are over the limit of {MOST_CHOICES}")
        return self


class Completions(Choices):
    def __init__(self, site: Site, data: bytes) -> None:
        body = site.parse(_Body, data)
        self._scores = body.echo and body.logprobs is not None
        scored = (body.logprobs or 0) if self._scores or body.max_tokens == 0 else None
        options = body.options(
            body.max_tokens, stop=body.stop, logprobs=body.logprobs, prompt_logprobs=scored
        )
        replies = site.assistant.continuations(body.prompt, body.content_schema, body.n, **options)
        count = sum(reply.request.prompt_length for reply in replies) * (1 + (scored or 0))
        if self._scores and count > MOST_SCORES:
            problem = f"echo would give {count} log probabilities, and the limit is {MOST_SCORES}"
            raise ApiError(400, f"{problem}: send fewer prompts, or lower logprobs", param="echo")
        self._begin(site, body, replies, "cmpl-", "text_completion")
        self.slow |= self._scores
        texts = [p if isinstance(p, str) else site.engine.tokenizer.decode(p) for p in body.prompt]
        self._echoes = [text * body.echo for text in texts for _ in range(body.n)]
        self._offsets = [0 if self._scores else len(text) for text in texts for _ in range(body.n)]

    def _fill(self, choice: Json, delta: Delta, *, first: bool) -> None:
        choice["text"] = self._echoes[choice["index"]] + delta.content if first else delta.content

    def _logprobs(self, reply: Reply, logprobs: list[Logprob], *, first: bool) -> Json:
        request, vocabulary = reply.request, self._vocabulary
        unscored = request.tokens[:1] if first and self._scores else []
        if unscored:
            logprobs = [*request.prompt_logprobs, *logprobs]
        tokens, nothing = unscored + [each.token for each in logprobs], [None] * len(unscored)
        widths = map(vocabulary.characters, tokens)
        *offsets, self._offsets[request.index] = itertools.accumulate(
            widths, initial=self._offsets[request.index]
        )
        return {
            "tokens": [vocabulary.text(token) for token in tokens],
            "token_logprobs": [*nothing, *(finite(each.logprob) for each in logprobs)],
            "top_logprobs": [*nothing, *map(vocabulary.likeliest, logprobs)],
            "text_offset": offsets,
        }
