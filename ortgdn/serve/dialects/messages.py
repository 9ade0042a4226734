"""Anthropic's Messages: the response and its events."""

from ortgdn.chat.arguments import whole_arguments
from ortgdn.chat.parser import CallDelta, Delta, ReplyPart
from ortgdn.chat.reply import Reply
from ortgdn.serve.dialects.blocks import Blocks, sealed
from ortgdn.serve.dialects.body import Json
from ortgdn.serve.dialects.dialect import Site, new_id
from ortgdn.serve.dialects.messages_body import MessagesBody
from ortgdn.serve.errors import ApiError

_ERRORS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


class Messages(Blocks):
    KEEP_ALIVE = b'event: ping\ndata: {"type":"ping"}\n\n'

    def __init__(self, site: Site, data: bytes) -> None:
        body = site.parse(MessagesBody, data)
        if body.max_tokens is None:
            raise ApiError(400, "max_tokens: Field required", param="max_tokens")
        options = body.options(body.max_tokens, stop=body.stop_sequences)
        super().__init__(site.assistant.replies(body.chat(), **options), stream=body.stream)
        self._head = {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": site.name,
        }
        self._most_tokens, self._begun = body.max_tokens, False
        self._shows_thinking = not body.thinking or body.thinking.display != "omitted"
        self._block: Json = {}

    def events(self, reply: Reply, delta: Delta) -> bytes:
        if not self._begun:  # only now is it known what the prefix cache spared
            self._begun = True
            nothing: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
            self._emit("message_start", message=self._head | nothing | {"usage": self._usage()})
        return super().events(reply, delta)

    def ending(self) -> bytes:
        self._emit("message_delta", delta=self._stop(), usage=self._usage())
        self._emit("message_stop")
        return self._flush()

    def failure(self, error: ApiError) -> bytes:
        self._emit("error", error=self.refusal(error)["error"])
        return self._flush()

    @staticmethod
    def refusal(error: ApiError) -> Json:
        kind = _ERRORS.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(error)}}

    def _begin_block(self, part: ReplyPart) -> None:
        if isinstance(part, CallDelta):
            self._block = {
                "type": "tool_use",
                "id": new_id("toolu_"),
                "name": part.name,
                "input": {},
            }
        elif part.kind == "reasoning":
            self._block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            self._block = {"type": "text", "text": ""}
        self._emit("content_block_start", index=len(self._blocks), content_block=self._block)

    def _grow_block(self, part: ReplyPart, text: str) -> None:
        if isinstance(part, CallDelta):
            self._delta(type="input_json_delta", partial_json=text)
        elif part.kind == "content":
            self._delta(type="text_delta", text=text)
        elif self._shows_thinking:
            self._delta(type="thinking_delta", thinking=text)

    def _end_block(self, part: ReplyPart, text: str) -> Json:
        if isinstance(part, CallDelta):
            self._block["input"] = whole_arguments(text) or {}
        elif part.kind == "content":
            self._block["text"] = text
        else:
            shown, hidden = (text, "") if self._shows_thinking else ("", text)
            self._block |= {"thinking": shown, "signature": sealed(hidden)}
            self._delta(type="signature_delta", signature=self._block["signature"])
        self._emit("content_block_stop", index=len(self._blocks))
        return self._block

    def _delta(self, **delta: str) -> None:
        self._emit("content_block_delta", index=len(self._blocks), delta=delta)

    def _response(self) -> Json:
        return self._head | {"content": self._blocks} | self._stop() | {"usage": self._usage()}

    def _stop(self) -> Json:
        reply = self._reply
        if reply.finish_reason == "length":
            reason = (
                "max_tokens"
                if reply.length >= self._most_tokens
                else "model_context_window_exceeded"
            )
        elif reply.finish_reason == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if reply.stop_string else "end_turn"
        return {
            "stop_reason": reason,
            "stop_sequence": reply.stop_string if reason == "stop_sequence" else None,
        }

    def _usage(self) -> Json:
        request = self._reply.request
        return {
            "input_tokens": request.prompt_length - request.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": request.cached_tokens,
            "output_tokens": self._reply.length,
        }


def count_tokens(site: Site, data: bytes) -> Json:
    return {"input_tokens": len(site.assistant.tokens(site.parse(MessagesBody, data).chat()))}
