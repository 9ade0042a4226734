"""What the bodies of all APIs share. A field that is null counts as absent."""

import codecs
from typing import Annotated, Any, Self

import pydantic
import pydantic_core
from pydantic import BaseModel, BeforeValidator, Field, StrictInt, model_validator

from ortgdn.chat.assistant import Chat
from ortgdn.chat.schemas import Schema
from ortgdn.chat.tools import Toolbox
from ortgdn.serve.dialects.foreign import FOREIGN, changes_the_answer
from ortgdn.serve.errors import ApiError
from ortgdn.tokenizer.template import Messages

MOST_STOPS, LONGEST_STOP = 16, 256
MOST_BIASES = 1024

Json = dict[str, Any]
Objects = Annotated[list[Json], Field(fail_fast=True)]
Tokens = Annotated[list[StrictInt], Field(fail_fast=True)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]],
    Field(max_length=MOST_STOPS, fail_fast=True),
    BeforeValidator(lambda stop: [stop] * bool(stop) if isinstance(stop, str) else stop),
]
_Penalty = Annotated[float, Field(ge=-2, le=2)]


class Object(BaseModel):
    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        return {key: value for key, value in given.items() if value is not None}

    @classmethod
    def of(cls, given: Any, *place: str | int) -> Self:
        """`place` is where in the body it stands."""
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, (*place, *first["loc"])))[:200] or None
            problem = first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'the body'}: {problem}", param=param) from error


class Body(Object):
    model: str = ""

    @classmethod
    def parse(cls, data: bytes) -> Self:
        data = data.removeprefix(codecs.BOM_UTF8)
        try:
            given = pydantic_core.from_json(data, allow_inf_nan=False, cache_strings=False)
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from error
        if isinstance(given, dict):
            for name in sorted(given.keys() - cls.model_fields.keys()):
                if changes_the_answer(name, given[name]):
                    raise unsupported(name, FOREIGN[name])
        return cls.of(given)


class GeneratingBody(Body):
    stream: bool = False
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(None, gt=0)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        None, max_length=MOST_BIASES
    )
    ignore_eos: bool = False
    min_tokens: int = Field(0, ge=0)
    cache_salt: str | None = Field(None, min_length=1)

    def options(self, max_tokens: int | None, **more: Any) -> Json:
        """Those of `Engine.add` that the request sets."""
        if max_tokens is not None and self.min_tokens > max_tokens:
            problem = f"min_tokens is {self.min_tokens}, but the limit on tokens is {max_tokens}"
            raise ApiError(400, problem, param="min_tokens")
        options = {
            "max_new_tokens": max_tokens,
            "min_new_tokens": self.min_tokens or None,
            "stop_tokens": () if self.ignore_eos else None,
            "cache_salt": self.cache_salt,
            "temperature": self.temperature,
            "top_p": None if self.top_p is None else max(self.top_p, 1e-30),
            "top_k": self.top_k and max(self.top_k, 0),
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repetition_penalty": self.repetition_penalty,
            "logit_bias": self.logit_bias or None,
            "seed": self.seed and self.seed % 2**64,
        }
        return {name: value for name, value in (options | more).items() if value is not None}


class ChattingBody(GeneratingBody):
    chat_template_kwargs: Json | None = None
    enable_thinking: bool | None = None
    continue_final_message: bool | None = None
    add_generation_prompt: bool | None = None
    thinking_budget: int | None = Field(None, ge=0)
    thinking_token_budget: int | None = Field(None, ge=0)

    def neutral(
        self,
        messages: Messages,
        tools: Toolbox,
        schema: Schema | None,
        effort: str | None,
        budget: int | None = None,
        **variables: Any,
    ) -> Chat:
        """The fields above go before the `variables` that an API's own fields stand for."""
        for name in ("enable_thinking", "continue_final_message", "add_generation_prompt"):
            if (value := getattr(self, name)) is not None:
                variables[name] = value
        variables |= self.chat_template_kwargs or {}
        budgets = [
            n for n in (budget, self.thinking_budget, self.thinking_token_budget) if n is not None
        ]
        return Chat(messages, tools, schema, variables, effort, min(budgets, default=None))


def unsupported(name: str, remedy: str) -> ApiError:
    return ApiError(400, f"{name} is not supported: {remedy}", param=name)
