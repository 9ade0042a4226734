"""OpenAI's Chat Completions."""

from typing import Literal, Self

from pydantic import Field, model_validator

from ortgdn.chat.assistant import Chat
from ortgdn.chat.effort import Effort
from ortgdn.chat.parser import CallDelta, Delta
from ortgdn.chat.reply import Reply
from ortgdn.chat.tools import Tool, Toolbox
from ortgdn.engine.request import Logprob
from ortgdn.serve.dialects.body import ChattingBody, Json, Objects
from ortgdn.serve.dialects.choices import Alternatives, Choices, ChoicesBody
from ortgdn.serve.dialects.dialect import Site, new_id

_FIELDS = {"reasoning": "reasoning_content", "content": "content"}


class ChatBody(ChoicesBody, ChattingBody):
    messages: Objects = Field(min_length=1)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Objects | None = None
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    modalities: list[Literal["text"]] | None = Field(None, fail_fast=True)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ValueError("top_logprobs needs logprobs to be true")
        return self

    def chat(self) -> Chat:
        offered = [Tool.of(tool) for tool in self.tools or ()]
        tools = Toolbox.chosen(offered, self.tool_choice, parallel=self.parallel_tool_calls)
        return self.neutral(self.messages, tools, self.content_schema, self.reasoning_effort)


class ChatCompletions(Choices):
    def __init__(self, site: Site, data: bytes) -> None:
        body = site.parse(ChatBody, data)
        logprobs = body.top_logprobs if body.logprobs else None
        options = body.options(
            body.max_completion_tokens or body.max_tokens, stop=body.stop, logprobs=logprobs
        )
        replies = site.assistant.replies(body.chat(), body.n, **options)
        self._begin(site, body, replies, "chatcmpl-", "chat.completion" + ".chunk" * body.stream)

    def _fill(self, choice: Json, delta: Delta, *, first: bool) -> None:
        message: Json = {}
        for part in delta.parts:
            if isinstance(part, CallDelta):
                message.setdefault("tool_calls", []).append(self._call(part))
            else:
                name = _FIELDS[part.kind]
                message[name] = message.get(name, "") + part.text
        if first:
            message = {
                "role": "assistant",
                "content": None if "tool_calls" in message else "",
            } | message
        if self.stream:
            choice["delta"] = message
        else:
            choice["message"] = {"reasoning_content": None, "refusal": None} | message

    def _call(self, call: CallDelta) -> Json:
        fields: Json = {"index": call.index} if self.stream else {}
        if call.name is None:
            return fields | {"function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return fields | {"id": new_id("call_"), "type": "function", "function": function}

    def _logprobs(self, reply: Reply, logprobs: list[Logprob], *, first: bool) -> Json:
        return {"content": self._vocabulary.described(logprobs), "refusal": None}
