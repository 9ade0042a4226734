"""The bodies of requests. A field that is null counts as absent, and unknown fields are ignored."""

import codecs
import functools
import json
from typing import Annotated, Any, Literal, Self

import pydantic
import pydantic_core
from pydantic import BaseModel, Field, StrictInt, field_validator, model_validator

from ortgdn.reference.sampling import MOST_ALTERNATIVES
from ortgdn.serve.errors import ApiError

MOST_CHOICES = 64
MOST_STOPS, LONGEST_STOP = 16, 256
MOST_BIASES = 1024
MOST_TOOLS = 512

_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Alternatives = Annotated[int, Field(ge=0, le=MOST_ALTERNATIVES)]
_Stop = Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]
_from_json = functools.partial(pydantic_core.from_json, allow_inf_nan=False, cache_strings=False)
_UNSUPPORTED = {
    "functions": "give them as tools",
    "function_call": "use tool_choice",
    "audio": "the model writes only text",
    "web_search_options": "offer a tool that searches",
    "suffix": "write the model's fill-in-the-middle tokens into the prompt",
    # Other servers' fields, without which the reply would not be the one that was asked for.
    "prompt_logprobs": "`ortgdn eval` scores a text",
    "stop_token_ids": "use stop",
    "continue_final_message": "put it in chat_template_kwargs",
    **dict.fromkeys(
        ("structured_outputs", "guided_json", "guided_regex", "guided_choice", "grammar"),
        "use response_format",
    ),
}


class _Object(BaseModel):
    model_config = pydantic.ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        return {key: value for key, value in given.items() if value is not None}


class _StreamOptions(_Object):
    include_usage: bool = False


class _JsonSchema(_Object):
    definition: dict[str, Any] = Field(alias="schema", default={"type": "object"})


class _ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.json_schema is None:
            raise ValueError("json_schema is missing")
        return self

    @property
    def definition(self) -> dict[str, Any] | None:
        return None if self.type == "text" else (self.json_schema or _JsonSchema()).definition


class Body(_Object):
    """What both endpoints take."""

    model: str = ""
    n: int = Field(1, ge=1, le=MOST_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    stop: list[_Stop] = Field([], max_length=MOST_STOPS)
    seed: int | None = None
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    presence_penalty: _Penalty | None = None
    frequency_penalty: _Penalty | None = None
    repetition_penalty: float | None = Field(None, gt=0)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=MOST_BIASES
    )
    response_format: _ResponseFormat = _ResponseFormat()
    ignore_eos: bool = False
    return_token_ids: bool = False

    @classmethod
    def parse(cls, data: bytes) -> Self:
        try:
            given = _from_json(data.removeprefix(codecs.BOM_UTF8))
        except ValueError as error:
            raise ApiError(400, f"the body is not JSON in UTF-8: {error}") from error
        for name, remedy in _UNSUPPORTED.items():
            if isinstance(given, dict) and given.get(name):
                raise ApiError(400, f"{name} is not supported: {remedy}", param=name)
        try:
            return cls.model_validate(given)
        except pydantic.ValidationError as error:
            first = error.errors(include_input=False)[0]
            param = ".".join(map(str, first["loc"])) or None
            problem = first["msg"].removeprefix("Value error, ")
            raise ApiError(400, f"{param or 'the body'}: {problem}", param=param) from error

    @field_validator("stop", mode="before")
    @classmethod
    def _as_list(cls, stop: Any) -> Any:
        return [stop] * bool(stop) if isinstance(stop, str) else stop

    def sampling(self) -> dict[str, Any]:
        """The fields of `Sampling` that the request sets."""
        settings = {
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
        return {name: value for name, value in settings.items() if value is not None}


class CompletionBody(Body):
    prompt: list[str | list[StrictInt]] = Field(min_length=1, max_length=MOST_CHOICES)
    logprobs: _Alternatives | None = None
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
            raise ValueError("best_of is not supported: ask for n choices with logprobs")
        if self.echo and self.logprobs is not None:
            raise ValueError("echo with logprobs is not supported: `ortgdn eval` scores a text")
        return self


class _CalledFunction(_Object):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _parsed(cls, arguments: Any) -> Any:
        if not isinstance(arguments, str):
            return arguments
        try:
            return _from_json(arguments.strip() or "{}")
        except ValueError as error:
            raise ValueError(f"must hold a JSON object ({error})") from error


class _ToolCall(_Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _CalledFunction


class _Message(_Object):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    name: str | None = None
    reasoning_content: str | None = Field(
        None, validation_alias=pydantic.AliasChoices("reasoning_content", "reasoning")
    )
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("content is missing")
        return self

    @field_validator("content", mode="before")
    @classmethod
    def _joined(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = []
        for part in content:
            kind = part.get("type", "text") if isinstance(part, dict) else None
            if kind not in ("text", "refusal") or not isinstance(part.get(kind), str):
                raise ValueError(
                    f"a part of type {json.dumps(kind):.40} has no text, and this server reads "
                    "no images, audio or files"
                )
            texts.append(part[kind])
        return "".join(texts)


class _Function(_Object):
    name: str = Field(pattern=r"^[^\s<>\"\\]{1,128}$")
    description: str | None = None
    parameters: dict[str, Any] = {}
    strict: bool = False


class _Tool(_Object):
    type: Literal["function"] = "function"
    function: _Function


class _ToolChoice(_Object):
    mode: Literal["none", "auto", "required"] = "auto"
    tools: list[_Tool] | None = None
    """Those that may be called, if not all."""
    single: bool = False


class ChatBody(Body):
    messages: list[_Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    tools: list[_Tool] = Field([], max_length=MOST_TOOLS)
    tool_choice: _ToolChoice = _ToolChoice()
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = (
        None
    )
    chat_template_kwargs: dict[str, Any] = {}
    modalities: list[Literal["text"]] = []

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _in_one_form(cls, choice: Any) -> Any:
        if not isinstance(choice, dict):
            return {"mode": choice}
        if choice.get("type") == "allowed_tools":
            return choice.get("allowed_tools")
        return {"mode": "required", "tools": [choice], "single": True}

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = [tool.function.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise ValueError("two tools have the same name")
        for tool in self.tool_choice.tools or ():
            if tool.function.name not in names:
                raise ValueError(f"tool_choice names {tool.function.name}, which is not in tools")
        if self.tool_choice.mode == "required" and not self.callable_functions():
            raise ValueError("tool_choice requires a call, but there are no tools")
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        for name in self.chat_template_kwargs.keys() & {"messages", "tools", "self"}:
            raise ValueError(f"chat_template_kwargs cannot set {name}")
        return self

    def callable_functions(self) -> list[_Function]:
        choice = self.tool_choice
        allowed = self.tools if choice.tools is None else choice.tools
        names = set() if choice.mode == "none" else {tool.function.name for tool in allowed}
        return [tool.function for tool in self.tools if tool.function.name in names]

    def template_messages(self) -> list[dict[str, Any]]:
        """The templates know no developer, and take one system message."""
        messages: list[dict[str, Any]] = []
        for message in self.messages:
            fields = message.model_dump(exclude_none=True)
            if message.role == "developer":
                fields["role"] = "system"
            if len(messages) == 1 and messages[0]["role"] == fields["role"] == "system":
                messages[0]["content"] += "\n\n" + message.content
            else:
                messages.append(fields)
        return messages

    def template_tools(self) -> list[dict[str, Any]]:
        return [
            {"type": "function", "function": tool.function.model_dump(exclude_unset=True)}
            for tool in self.tools
        ]
