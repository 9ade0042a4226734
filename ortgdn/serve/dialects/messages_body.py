"""Anthropic's Messages: the request."""

import json
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ortgdn.chat.assistant import Chat
from ortgdn.chat.content import concatenated
from ortgdn.chat.effort import Effort
from ortgdn.chat.history import Message
from ortgdn.chat.schemas import Schema
from ortgdn.chat.tools import Tool, Toolbox
from ortgdn.serve.dialects.blocks import joined, unsealed
from ortgdn.serve.dialects.body import (
    ChattingBody,
    Json,
    Object,
    Objects,
    Stops,
    unsupported,
)
from ortgdn.serve.dialects.foreign import FOREIGN

_BILLING = "x-anthropic-billing-header:"
"""Claude Code's first system block. It differs each time, which would defeat the prefix cache."""


class _Message(Object):
    role: Literal["user", "assistant", "system"]
    content: str | Objects


class _ThinkingBlock(Object):
    thinking: str = ""
    signature: str = ""


class _ToolUse(Object):
    id: str
    name: str
    input: Any = None


class _ToolResult(Object):
    tool_use_id: str
    content: str | Objects = ""
    is_error: bool = False


class _Tool(Object):
    name: str
    description: str | None = None
    input_schema: Schema
    input_examples: Objects | None = None
    strict: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _of_the_client(cls, given: Any) -> Any:
        if isinstance(given, dict) and (kind := given.get("type")) not in (None, "custom"):
            raise ValueError(
                f"the type {kind!s:.40} is not supported: describe the tool by an input_schema"
            )
        return given

    def neutral(self) -> Tool:
        text = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            text = f"{text or ''}\n\nExamples of input: {examples}".lstrip()
        return Tool.of(
            {
                "name": self.name,
                "description": text,
                "parameters": self.input_schema,
                "strict": self.strict,
            }
        )


class _ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Object):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)
    display: str = "summarized"


class _Format(Object):
    type: Literal["json_schema"]
    definition: Schema = Field(alias="schema")


class _OutputConfig(Object):
    effort: Effort | None = None
    format: _Format | None = None


class _ContextManagement(Object):
    edits: Objects | None = None


class MessagesBody(ChattingBody):
    messages: list[_Message] = Field(min_length=1, fail_fast=True)
    system: str | Objects = ""
    max_tokens: int | None = Field(None, ge=1)
    stop_sequences: Stops | None = None
    tools: list[_Tool] | None = Field(None, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    context_management: _ContextManagement | None = None

    @model_validator(mode="after")
    def _names_its_tool(self) -> Self:
        if self.tool_choice.type == "tool" and not self.tool_choice.name:
            raise ValueError("tool_choice has no name")
        return self

    def chat(self) -> Chat:
        messages, variables = self._history(), Json()
        if messages and messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls"):
            variables["continue_final_message"] = True
        if self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        for edit in (self.context_management and self.context_management.edits) or ():
            if not str(edit.get("type")).startswith("clear_thinking") or edit.get("keep") not in (
                "all",
                {"type": "all"},
            ):
                raise unsupported("context_management", FOREIGN["context_management"])
            variables["preserve_thinking"] = True
        wanted = self.output_config.format or self.output_format
        return self.neutral(
            messages,
            self._toolbox(),
            wanted.definition if wanted else None,
            self.output_config.effort,
            self.thinking.budget_tokens if self.thinking else None,
            **variables,
        )

    def _toolbox(self) -> Toolbox:
        choice, offered = self.tool_choice, [tool.neutral() for tool in self.tools or ()]
        if choice.type == "tool":
            return Toolbox(offered, "required", [choice.name], parallel=False)
        mode = "required" if choice.type == "any" else choice.type
        return Toolbox.chosen(offered, mode, parallel=not choice.disable_parallel_tool_use)

    def _history(self) -> list[Message]:
        """Messages of one role that follow one another are one turn."""
        system = [
            block
            for block in _blocks(self.system)
            if not str(block.get("text")).startswith(_BILLING)
        ]
        messages: list[Message] = [{"role": "system", "content": joined(system)}] if system else []
        turns: list[tuple[str, list[tuple[Json, str]]]] = []
        for index, message in enumerate(self.messages):
            if not turns or turns[-1][0] != message.role:
                turns.append((message.role, []))
            turns[-1][1].extend(
                (b, f"messages.{index}.content.{i}") for i, b in enumerate(_blocks(message.content))
            )
        return messages + [message for turn in turns for message in _turn(*turn)]


def _blocks(content: str | list[Json]) -> list[Json]:
    return (
        [{"type": "text", "text": content}] * bool(content) if isinstance(content, str) else content
    )


def _turn(role: str, blocks: list[tuple[Json, str]]) -> list[Message]:
    """`blocks` come with their places in the body."""
    texts, results = [], []
    message: Message = {"role": role}
    for block, place in blocks:
        match role, block.get("type"):
            case "assistant", "thinking" | "redacted_thinking":
                thought = _ThinkingBlock.of(block, place)
                reasoning = thought.thinking or unsealed(thought.signature)
                message["reasoning_content"] = message.get("reasoning_content", "") + reasoning
            case "assistant", "tool_use":
                use = _ToolUse.of(block, place)
                message.setdefault("tool_calls", []).append(
                    {"id": use.id, "name": use.name, "arguments": use.input}
                )
            case "user", "tool_result":
                result = _ToolResult.of(block, place)
                content = concatenated(["Error: " * result.is_error, joined(result.content)])
                results.append(
                    {"role": "tool", "tool_call_id": result.tool_use_id, "content": content}
                )
            case _:
                texts.append(block)
    return results + [message | {"content": joined(texts)}] * bool(texts or not results)
