"""What Completions and Chat Completions share: a response of `choices`, or chunks of them."""

import time
from abc import abstractmethod
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator
from pydantic_core import to_json

from ortgdn.chat.parser import Delta
from ortgdn.chat.reply import Reply
from ortgdn.chat.schemas import Schema
from ortgdn.engine.request import Logprob
from ortgdn.schemas import MOST_ALTERNATIVES
from ortgdn.serve.dialects.body import GeneratingBody, Json, Object, Stops
from ortgdn.serve.dialects.dialect import Dialect, Site, new_id
from ortgdn.serve.errors import ApiError

MOST_CHOICES = 64
Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
_DONE = b"data: [DONE]\n\n"


class _StreamOptions(Object):
    include_usage: bool = False


class _JsonSchema(Object):
    definition: Schema = Field(alias="schema", default={"type": "object"})


class _ResponseFormat(Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    definition: Schema | None = Field(None, alias="schema")
    """Where some servers take it."""

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None and self.definition is None:
            raise ValueError("json_schema is missing")
        return self


class ChoicesBody(GeneratingBody):
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    stop: Stops | None = None
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    return_token_ids: bool = False

    @property
    def content_schema(self) -> Schema | None:
        if (wanted := self.response_format) is None or wanted.type == "text":
            return None
        return wanted.definition or (wanted.json_schema or _JsonSchema()).definition


class Choices(Dialect):
    def _begin(
        self, site: Site, body: ChoicesBody, replies: list[Reply], id_prefix: str, kind: str
    ) -> None:
        self.replies, self.stream = replies, body.stream
        self._vocabulary, self._count = site.vocabulary, body.n
        self._with_ids = body.return_token_ids
        self._with_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._with_logprobs = replies[0].request.sampling.logprobs is not None
        self.slow = self._with_logprobs and not body.stream
        self._told: list[int | None] = [None] * len(replies)
        """How many tokens each choice has had, once it has begun."""
        self._head = {
            "id": new_id(id_prefix),
            "object": kind,
            "created": int(time.time()),
            "model": site.name,
        }
        head = to_json(self._head | {"usage": None} if self._with_usage else self._head)
        self._frame = b'data: %b,"choices":[%%b]}\n\n' % head[:-1].replace(b"%", b"%%")

    def whole(self) -> Json:
        choices = [self._choice(reply, reply.whole()) for reply in self.replies]
        return self._head | {"choices": choices, "usage": self._usage()}

    def events(self, reply: Reply, delta: Delta) -> bytes:
        begun = self._told[reply.request.index] is not None
        if begun and not (
            delta.parts or reply.finish_reason or self._with_logprobs or self._with_ids
        ):
            return b""
        return self._frame % to_json(self._choice(reply, delta))

    def ending(self) -> bytes:
        if not self._with_usage:
            return _DONE
        return _event(self._head | {"choices": [], "usage": self._usage()}) + _DONE

    def failure(self, error: ApiError) -> bytes:
        return _event(self.refusal(error)) + _DONE

    def _choice(self, reply: Reply, delta: Delta) -> Json:
        request = reply.request
        told, self._told[request.index] = self._told[request.index], reply.length
        choice: Json = {
            "index": request.index,
            "logprobs": None,
            "finish_reason": reply.finish_reason,
        }
        self._fill(choice, delta, first=told is None)
        if self._with_logprobs:
            choice["logprobs"] = self._logprobs(
                reply, request.logprobs[told : reply.length], first=told is None
            )
        if self._with_ids:
            start = request.prompt_length
            choice["token_ids"] = request.tokens[start + (told or 0) : start + reply.length]
        return choice

    @abstractmethod
    def _fill(self, choice: Json, delta: Delta, *, first: bool) -> None: ...

    @abstractmethod
    def _logprobs(self, reply: Reply, logprobs: list[Logprob], *, first: bool) -> Json: ...

    def _usage(self) -> Json:
        prompts = [reply.request for reply in self.replies[:: self._count]]
        given = sum(request.prompt_length for request in prompts)
        made = sum(reply.length for reply in self.replies)
        return {
            "prompt_tokens": given,
            "completion_tokens": made,
            "total_tokens": given + made,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in prompts)},
        }


def _event(value: Json) -> bytes:
    return b"data: %b\n\n" % to_json(value)
