"""Updates as the `choices` of a response. A whole response is the stream's text in one piece."""

import secrets
from typing import Any

from ortgdn.chat.parser import CallDelta, ReplyParser
from ortgdn.engine.request import Logprob, Request, Update
from ortgdn.serve.intake import Order
from ortgdn.serve.protocol import CompletionBody
from ortgdn.serve.vocabulary import Vocabulary

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


class Choice:
    ID_PREFIX: str
    WHOLE: str
    CHUNK: str

    def __init__(self, order: Order, request: Request, vocabulary: Vocabulary) -> None:
        self._order, self._request, self._bytes = order, request, vocabulary.tokens
        self._begun = False

    def add(self, updates: list[Update]) -> Json | None:
        """None if they hold nothing to tell yet."""
        text = "".join([update.text for update in updates])
        finish = updates[-1].finish_reason
        choice: Json = {"index": self._request.index, "logprobs": None, "finish_reason": finish}
        news = self._fill(choice, text) or not self._begun
        self._begun = True
        if self._request.sampling.logprobs is not None:
            choice["logprobs"] = self._logprobs([p for u in updates for p in u.logprobs])
        if self._order.body.return_token_ids:
            choice["token_ids"] = [token for update in updates for token in update.tokens]
        return choice if news or finish or choice["logprobs"] or "token_ids" in choice else None

    def close(self) -> None:
        """Nothing more will be added."""

    def _fill(self, choice: Json, text: str) -> bool:
        raise NotImplementedError

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        raise NotImplementedError

    def _text(self, token: int) -> str:
        """A token that is part of a character is spelled as OpenAI does."""
        try:
            return self._bytes[token].decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in self._bytes[token])


class TextChoice(Choice):
    ID_PREFIX, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, order: Order, request: Request, vocabulary: Vocabulary) -> None:
        super().__init__(order, request, vocabulary)
        body = order.body
        assert isinstance(body, CompletionBody)
        prompt = body.prompt[request.index // body.n]
        if not isinstance(prompt, str):
            prompt = b"".join([self._bytes[token] for token in prompt]).decode(errors="replace")
        self._echo, self._offset = prompt if body.echo else "", len(prompt)

    def _fill(self, choice: Json, text: str) -> bool:
        choice["text"] = text if self._begun else self._echo + text
        return bool(text)

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        offsets = []
        for each in logprobs:
            offsets.append(self._offset)
            self._offset += sum(byte >> 6 != 2 for byte in self._bytes[each.token])  # characters
        return {
            "tokens": [self._text(each.token) for each in logprobs],
            "token_logprobs": [max(each.logprob, _LEAST_LOGPROB) for each in logprobs],
            "top_logprobs": [
                {
                    self._text(token): max(logprob, _LEAST_LOGPROB)
                    for token, logprob in (*each.alternatives, (each.token, each.logprob))
                }
                for each in logprobs
            ],
            "text_offset": offsets,
        }


class ChatChoice(Choice):
    ID_PREFIX, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, order: Order, request: Request, vocabulary: Vocabulary) -> None:
        super().__init__(order, request, vocabulary)
        self._parser = ReplyParser(order.form)

    def close(self) -> None:
        self._parser.close()

    def _fill(self, choice: Json, text: str) -> bool:
        delta, stream = self._parser.feed(text, choice["finish_reason"]), self._order.body.stream
        message: Json = {}
        if not self._begun:
            message = {"role": "assistant", "content": None if delta.calls else ""}
        if delta.reasoning:
            message["reasoning_content"] = delta.reasoning
        if delta.content:
            message["content"] = delta.content
        if delta.calls:
            message["tool_calls"] = [_call(call, stream) for call in delta.calls]
        if self._parser.calls and choice["finish_reason"] == "stop":
            choice["finish_reason"] = "tool_calls"
        if stream:
            choice["delta"] = message
        else:
            choice["message"] = {"reasoning_content": None, "refusal": None} | message
        return bool(message)

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        content = [
            self._described(each.token, each.logprob)
            | {"top_logprobs": [self._described(*other) for other in each.alternatives]}
            for each in logprobs
        ]
        return {"content": content, "refusal": None}

    def _described(self, token: int, logprob: float) -> Json:
        logprob = max(logprob, _LEAST_LOGPROB)
        return {"token": self._text(token), "logprob": logprob, "bytes": list(self._bytes[token])}


def _call(call: CallDelta, stream: bool) -> Json:
    fields: Json = {"index": call.index} if stream else {}
    if call.name is None:
        return fields | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return fields | {
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": function,
    }
