"""OpenAI's Responses: the response and its events."""

import itertools
import json
import time
from typing import Any

from ortgdn.chat.arguments import whole_arguments
from ortgdn.chat.parser import CallDelta, ReplyPart
from ortgdn.errors import ContextFull
from ortgdn.serve.dialects.blocks import Blocks, sealed
from ortgdn.serve.dialects.body import Json
from ortgdn.serve.dialects.dialect import Site, new_id
from ortgdn.serve.dialects.responses_body import CUSTOM_INPUT, ResponsesBody, messages_of
from ortgdn.serve.dialects.responses_store import history_of, keep, resolved
from ortgdn.serve.errors import ApiError

_REPEATED = {
    *("instructions", "previous_response_id", "store", "max_output_tokens", "tool_choice"),
    *("parallel_tool_calls", "truncation", "metadata"),
}
"""The request's fields that the response holds as they are."""


class Responses(Blocks):
    def __init__(self, site: Site, data: bytes) -> None:
        body = site.parse(ResponsesBody, data)
        offers, previous = body.offers(), body.previous_response_id
        earlier = history_of(site.store, previous) if previous else []
        chat, self._history = body.chat(earlier, resolved(body.items(), site.store), offers)
        try:
            replies = site.assistant.replies(chat, **body.options(body.max_output_tokens))
        except ContextFull as error:
            if body.truncation == "auto":
                error.remedy += ", since truncation is not supported"
            raise
        super().__init__(replies, stream=body.stream)
        self._site, self._stores = site, body.store
        self._offers = {offer.tool.name: offer for offer in offers}
        self._summarises = body.reasoning.summary is not None
        self._seals = "reasoning.encrypted_content" in (body.include or ())
        self._numbers = itertools.count()
        self._item: Json = {}
        self._place: Json = {}
        """The fields by which events point to the open item, and to its text."""
        sampling = self._reply.request.sampling
        self._head = body.model_dump(include=_REPEATED) | {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": site.name,
            "tools": body.tools or [],
            "text": body.text.model_dump(by_alias=True, exclude_none=True),
            "reasoning": body.reasoning.model_dump(include={"effort", "summary"}),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "status": "in_progress",
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
        }

    def opening(self) -> bytes:
        self._emit("response.created", response=self._head)
        self._emit("response.in_progress", response=self._head)
        return self._flush()

    def ending(self) -> bytes:
        response = self._response()
        self._emit(f"response.{response['status']}", response=response)
        return self._flush()

    def failure(self, error: ApiError) -> bytes:
        """Some clients raise only for the first event, and some read only the second."""
        self._emit(
            "error", code=error.code, message=str(error), param=error.param, **self.refusal(error)
        )
        cause = {
            "code": "server_error" if error.status >= 500 else "invalid_prompt",
            "message": str(error),
        }
        self._emit(
            "response.failed",
            response=self._head | {"status": "failed", "output": self._blocks, "error": cause},
        )
        return self._flush()

    def _emit(self, kind: str, /, **fields: Any) -> None:
        super()._emit(kind, sequence_number=next(self._numbers), **fields)

    def _begin_block(self, part: ReplyPart) -> None:
        if isinstance(part, CallDelta):
            item = self._call_item(str(part.name))
        elif part.kind == "reasoning":
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
        else:
            item = {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}
        self._item, self._place = item, {"item_id": item["id"], "output_index": len(self._blocks)}
        self._emit(
            "response.output_item.added",
            output_index=len(self._blocks),
            item=item | {"status": "in_progress"},
        )
        if not isinstance(part, CallDelta):
            field, part_event, _, piece = self._text_form()
            self._place[f"{field}_index"] = 0
            self._emit(f"response.{part_event}.added", part=piece | {"text": ""}, **self._place)

    def _grow_block(self, part: ReplyPart, text: str) -> None:
        match self._item["type"]:
            case "message":
                self._emit("response.output_text.delta", delta=text, logprobs=[], **self._place)
            case "reasoning":
                self._emit(f"response.{self._text_form()[2]}.delta", delta=text, **self._place)
            case "function_call":
                self._emit("response.function_call_arguments.delta", delta=text, **self._place)

    def _end_block(self, part: ReplyPart, text: str) -> Json:
        item, place = self._item, self._place
        if isinstance(part, CallDelta):
            whole = self._end_call(text)
        else:
            field, part_event, text_event, piece = self._text_form()
            item[field] = [piece | {"text": text}]
            if self._seals and part.kind == "reasoning":
                item["encrypted_content"] = sealed(text)
            logprobs: Json = {"logprobs": []} if part.kind == "content" else {}
            self._emit(f"response.{text_event}.done", text=text, **logprobs, **place)
            self._emit(f"response.{part_event}.done", part=item[field][0], **place)
            whole = self._reply.finish_reason != "length" or len(self._blocks) + 1 < len(
                self._reply.whole().parts
            )
        item["status"] = "completed" if whole else "incomplete"
        self._emit("response.output_item.done", output_index=len(self._blocks), item=item)
        return item

    def _text_form(self) -> tuple[str, str, str, Json]:
        """The open item's list of parts, the events of a part and of its text, and a part."""
        if self._item["type"] == "message":
            return (
                "content",
                "content_part",
                "output_text",
                {"type": "output_text", "annotations": [], "logprobs": []},
            )
        if self._summarises:
            return (
                "summary",
                "reasoning_summary_part",
                "reasoning_summary_text",
                {"type": "summary_text"},
            )
        return "content", "content_part", "reasoning_text", {"type": "reasoning_text"}

    def _call_item(self, name: str) -> Json:
        offer = self._offers.get(name)
        item = {"call_id": new_id("call_"), "name": offer.name if offer else name}
        if offer and offer.namespace:
            item["namespace"] = offer.namespace
        if offer and offer.custom:
            return {"id": new_id("ctc_"), "type": "custom_tool_call", **item, "input": ""}
        return {"id": new_id("fc_"), "type": "function_call", **item, "arguments": ""}

    def _end_call(self, text: str) -> bool:
        """Whether it is whole. A custom call that is not has no input, which nobody can run."""
        arguments, item = whole_arguments(text), self._item
        if item["type"] == "function_call":
            item["arguments"] = text
            self._emit(
                "response.function_call_arguments.done",
                name=item["name"],
                arguments=text,
                **self._place,
            )
        else:
            given = (arguments or {}).get(CUSTOM_INPUT, next(iter((arguments or {}).values()), ""))
            item["input"] = (
                given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
            )
            self._emit("response.custom_tool_call_input.delta", delta=item["input"], **self._place)
            self._emit("response.custom_tool_call_input.done", input=item["input"], **self._place)
        return arguments is not None

    def _response(self) -> Json:
        response = self._head | {
            "status": "completed",
            "output": self._blocks,
            "usage": self._usage(),
        }
        if self._reply.finish_reason == "length":
            response |= {
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
            }
        if self._stores:
            keep(self._site.store, response, self._history + messages_of(self._blocks))
        return response

    def _usage(self) -> Json:
        request, made = self._reply.request, self._reply.length
        return {
            "input_tokens": request.prompt_length,
            "input_tokens_details": {
                "cached_tokens": request.cached_tokens,
                "cache_write_tokens": 0,
            },
            "output_tokens": made,
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": request.prompt_length + made,
        }

    def _reasoning_tokens(self) -> int:
        """Those that spell its text."""
        left = len(self._reply.whole().reasoning.encode())
        for count, token in enumerate(self._reply.request.new_tokens):
            if left <= 0:
                return count
            left -= len(self._site.vocabulary.tokens[token])
        return self._reply.length
