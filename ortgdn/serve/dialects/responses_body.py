"""OpenAI's Responses: the request."""

from dataclasses import dataclass
from typing import Any, Literal, Self, get_args

from pydantic import Field, model_validator

from ortgdn.chat.assistant import Chat
from ortgdn.chat.content import concatenated
from ortgdn.chat.effort import Effort
from ortgdn.chat.history import Message
from ortgdn.chat.schemas import Schema
from ortgdn.chat.tools import Tool, Toolbox
from ortgdn.serve.dialects.blocks import joined, unsealed
from ortgdn.serve.dialects.body import ChattingBody, Json, Object, Objects, unsupported
from ortgdn.serve.errors import ApiError

CUSTOM_INPUT = "input"
"""To the model, a custom tool is a function with this one parameter."""
_ToolType = Literal["function", "custom", "namespace"]


class _Format(Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    definition: Schema | None = Field(default=None, alias="schema")
    strict: bool | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if self.type == "json_schema" and self.definition is None:
            raise ValueError("schema is missing")
        return self


class _Text(Object):
    format: _Format = _Format()
    verbosity: Literal["medium"] = "medium"


class _Reasoning(Object):
    effort: Effort | None = None
    summary: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"


class _InputFormat(Object):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Tool(Object):
    type: _ToolType
    name: str
    description: str = ""
    format: _InputFormat = _InputFormat()
    tools: Objects | None = None

    @model_validator(mode="before")
    @classmethod
    def _of_the_client(cls, given: Any) -> Any:
        if (kind := given.get("type")) not in get_args(_ToolType):
            raise ValueError(f"the type {kind!s:.40} is not supported: offer a function")
        return given


class _MessageItem(Object):
    role: Literal["system", "developer", "user", "assistant"]
    content: str | Objects


class _Thought(Object):
    text: str


class _ReasoningItem(Object):
    content: list[_Thought] | None = Field(None, fail_fast=True)
    summary: list[_Thought] | None = Field(None, fail_fast=True)
    encrypted_content: str = ""


class _CallItem(Object):
    call_id: str
    name: str
    namespace: str | None = None
    arguments: str | Json = ""
    input: str = ""


class _OutputItem(Object):
    call_id: str
    output: str | Objects


@dataclass(frozen=True)
class Offer:
    """A tool, and how the client knows it."""

    tool: Tool
    name: str
    namespace: str | None
    custom: bool


class ResponsesBody(ChattingBody):
    input: str | Objects | None = None
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Objects | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] | None = Field(None, fail_fast=True)
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: Json | None = None

    def items(self) -> list[Json]:
        return (
            [{"role": "user", "content": self.input}]
            if isinstance(self.input, str)
            else self.input or []
        )

    def offers(self) -> list[Offer]:
        offers = []
        for index, given in enumerate(self.tools or ()):
            if (tool := _Tool.of(given, "tools", index)).type != "namespace":
                offers.append(_offer(tool, given, None))
            for place, inner in enumerate(tool.tools or ()):
                offers.append(_offer(_Tool.of(inner, "tools", index, "tools", place), inner, tool))
        return offers

    def chat(
        self, earlier: list[Message], items: list[Json], offers: list[Offer]
    ) -> tuple[Chat, list[Message]]:
        """Also gives the conversation as a later request continues it: without the instructions."""
        if "message.output_text.logprobs" in (self.include or ()):
            raise unsupported("include", "message.output_text.logprobs needs Chat Completions")
        if not (history := earlier + messages_of(items)):
            raise ApiError(400, "input is missing", param="input")
        opening = [{"role": "system", "content": self.instructions}] if self.instructions else []
        tools = Toolbox.chosen(
            [o.tool for o in offers],
            _qualified(self.tool_choice),
            parallel=self.parallel_tool_calls,
        )
        wanted, context = self.text.format, self.reasoning.context
        schema = {"text": None, "json_object": {"type": "object"}}.get(
            wanted.type, wanted.definition
        )
        variables: Json = {} if context == "auto" else {"preserve_thinking": context == "all_turns"}
        return self.neutral(
            opening + history, tools, schema, self.reasoning.effort, **variables
        ), history


def messages_of(items: list[Json]) -> list[Message]:
    """The reasoning, text and calls that follow one another are one message."""
    messages: list[Message] = []
    previous = None

    def turn(*, new: bool = False) -> Message:
        if new or not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    for index, item in enumerate(items):
        match kind := item.get("type") or "message":
            case "message":
                said = _MessageItem.of(item, "input", index)
                if said.role == "assistant":
                    message = turn(new=previous == "message")
                    message["content"] = concatenated([message["content"], joined(said.content)])
                else:
                    messages.append({"role": said.role, "content": joined(said.content)})
            case "reasoning":
                thought = _ReasoningItem.of(item, "input", index)
                text = "\n\n".join(each.text for each in thought.content or thought.summary or ())
                message = turn(new=previous != "reasoning")
                earlier = message.get("reasoning_content", "")
                message["reasoning_content"] = earlier + (
                    text or unsealed(thought.encrypted_content)
                )
            case "function_call" | "custom_tool_call":
                call = _CallItem.of(item, "input", index)
                arguments = (
                    call.arguments if kind == "function_call" else {CUSTOM_INPUT: call.input}
                )
                name = _full_name(call.namespace, call.name)
                turn().setdefault("tool_calls", []).append(
                    {"id": call.call_id, "name": name, "arguments": arguments}
                )
            case "function_call_output" | "custom_tool_call_output":
                result = _OutputItem.of(item, "input", index)
                messages.append(
                    {
                        "role": "tool",
                        "tool_call_id": result.call_id,
                        "content": joined(result.output),
                    }
                )
            case _:
                raise unsupported(f"input.{index}", f"no item can have the type {kind!s:.40}")
        previous = kind
    return messages


def _offer(tool: _Tool, given: Json, namespace: _Tool | None) -> Offer:
    space, lark = namespace.name if namespace else None, None
    texts = [namespace.description if namespace else "", tool.description]
    function = {key: given.get(key) for key in ("parameters", "strict")}
    if tool.type == "namespace":
        raise unsupported("tools", "a namespace cannot hold another")
    if tool.type == "custom":
        text, wanted = {"type": "string"}, tool.format
        if wanted.type == "grammar" and wanted.syntax == "regex":
            text["pattern"] = f"^(?:{wanted.definition.removeprefix('^').removesuffix('$')})$"
        elif wanted.type == "grammar":
            lark = wanted.definition
            texts.append(f"The input must follow this Lark grammar:\n{lark}")
        parameters = {
            "type": "object",
            "properties": {CUSTOM_INPUT: text},
            "required": [CUSTOM_INPUT],
        }
        function = {"parameters": parameters, "strict": wanted.type == "grammar" or None}
    function |= {
        "name": _full_name(space, tool.name),
        "description": "\n\n".join(filter(None, texts)) or None,
    }
    return Offer(Tool.of(function, lark), tool.name, space, tool.type == "custom")


def _full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def _qualified(choice: Any) -> Any:
    """A `tool_choice` that names tools as the model knows them."""
    if not isinstance(choice, dict):
        return choice
    if isinstance(choice.get("tools"), list):
        return choice | {"tools": [_qualified(tool) for tool in choice["tools"]]}
    if choice.get("type") in ("function", "custom") and "name" in choice:
        return {"name": _full_name(choice.get("namespace"), choice["name"])}
    return choice
