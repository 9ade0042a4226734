"""Runs an order, and sends its result whole or as server-sent events."""

import asyncio
import secrets
import time

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ortgdn.engine.request import Update
from ortgdn.serve.choices import ChatChoice, Json, TextChoice
from ortgdn.serve.intake import Order
from ortgdn.serve.protocol import ChatBody
from ortgdn.serve.vocabulary import Vocabulary
from ortgdn.serve.worker import Job, Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_LONG_REPLY = 256
"""The log probabilities of more tokens than this take too long to spell on the event loop."""


class Answer(Response):
    def __init__(
        self, order: Order, worker: Worker, vocabulary: Vocabulary, model: str, arrival: float
    ) -> None:
        super().__init__()
        self._order, self._worker, self._arrival = order, worker, arrival
        kind = ChatChoice if isinstance(order.body, ChatBody) else TextChoice
        self._choices = [kind(order, request, vocabulary) for request in order.requests]
        self._head = {
            "id": f"{kind.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": kind.CHUNK if order.body.stream else kind.WHOLE,
            "created": int(time.time()),
            "model": model,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = self._worker.submit(self._order.requests, self._arrival)
        watcher = asyncio.create_task(self._watch(job, receive))
        try:
            if self._order.body.stream:
                await self._stream(job, send)
            else:
                await (await self._whole(job))(scope, receive, send)
        finally:
            watcher.cancel()
            self._worker.abandon(job)
            for choice in self._choices:
                choice.close()

    async def _watch(self, job: Job, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._worker.abandon(job)

    async def _whole(self, job: Job) -> Response:
        while job.unfinished and not job.abandoned and not job.failure:
            await job.changed.wait()
            job.changed.clear()
        if job.failure:
            raise job.failure
        if job.abandoned:
            return Response(status_code=499)
        if sum(len(request.logprobs) for request in job.requests) > _LONG_REPLY:
            body = await asyncio.to_thread(self._body, job.unread)
        else:
            body = self._body(job.unread)
        return Response(body, media_type="application/json")

    def _body(self, updates: dict[int, list[Update]]) -> bytes:
        choices = [choice.add(updates[index]) for index, choice in enumerate(self._choices)]
        return to_json(self._head | {"choices": choices, "usage": self._usage()})

    async def _stream(self, job: Job, send: Send) -> None:
        """While `send` waits for a slow reader, updates pile up, and then share frames."""
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        counts = self._order.body.stream_options.include_usage
        head = self._head | {"usage": None} if counts else self._head
        frame = b'data: %b,"choices":[%%b]}\n\n' % to_json(head)[:-1].replace(b"%", b"%%")
        more = True
        while more:
            news = await job.read()
            if job.abandoned:
                return
            more = bool(job.unfinished or job.unread) and not job.failure
            if job.failure:
                frames = [_event(job.failure.body())]
            else:
                choices = [self._choices[index].add(updates) for index, updates in news.items()]
                frames = [frame % to_json(choice) for choice in choices if choice]
                if counts and not more:
                    frames.append(_event(head | {"choices": [], "usage": self._usage()}))
            if not more:
                frames.append(b"data: [DONE]\n\n")
            if frames:
                body = b"".join(frames)
                await send({"type": "http.response.body", "body": body, "more_body": more})

    def _usage(self) -> Json:
        requests = self._order.requests
        prompts = requests[:: self._order.body.n]
        given = sum(request.prompt_length for request in prompts)
        made = sum(len(request.tokens) - request.prompt_length for request in requests)
        return {
            "prompt_tokens": given,
            "completion_tokens": made,
            "total_tokens": given + made,
            "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in prompts)},
        }


def _event(value: Json) -> bytes:
    return b"data: %b\n\n" % to_json(value)
