"""Runs a call, and sends its result whole or as server-sent events."""

import asyncio
import contextlib

from pydantic_core import to_json
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ortgdn.chat.parser import Delta
from ortgdn.chat.reply import Reply
from ortgdn.serve.dialects.dialect import Dialect
from ortgdn.serve.errors import ApiError
from ortgdn.serve.worker import Worker

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
_TICK_SECONDS = 10.0
"""No stream is silent for longer."""
_TICKS_OF_A_STALLED_READER = 30
_BYTES_A_WRITE = 2**16
"""The server takes a write of any size, and makes only the next one wait for the reader."""


class Answer(Response):
    def __init__(self, call: Dialect, worker: Worker, arrival: float) -> None:
        super().__init__()
        self._call, self._worker, self._arrival = call, worker, arrival
        self._keep_alive_due = False
        self._ticks_in_send: int | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._job, self._send = self._worker.submit(self._call.replies, self._arrival), send
        watcher = asyncio.create_task(self._watch(receive))
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as self._deadline:
                    await (self._stream() if self._call.stream else self._whole())
        finally:
            watcher.cancel()
            self._timer.cancel()
            self._worker.release(self._job)
            for reply in self._call.replies:
                reply.close()

    async def _watch(self, receive: Receive) -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        self._worker.abandon(self._job)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._tick)
        self._keep_alive_due = True
        self._job.changed.set()
        if self._ticks_in_send is not None:
            self._ticks_in_send += 1
            if self._ticks_in_send >= _TICKS_OF_A_STALLED_READER and not self._deadline.expired():
                self._deadline.reschedule(0)

    async def _read(self) -> list[tuple[Reply, Delta]]:
        job, news = self._job, []
        for index, updates in (await job.read()).items():
            if (reply := job.replies[index]).finish_reason or job.abandoned or job.failure:
                continue
            news.append((reply, reply.add(updates)))
            if reply.error:
                job.failure = ApiError(500, reply.error)
            elif reply.stop_string:
                self._worker.stop_early(reply)
        return news

    async def _whole(self) -> None:
        job, call = self._job, self._call
        while job.awaited:
            await self._read()
        if job.failure:
            raise job.failure
        body = b""
        if not job.abandoned:
            body = (
                await asyncio.to_thread(lambda: to_json(call.whole()))
                if call.slow
                else to_json(call.whole())
            )
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await self._send(
            {"type": "http.response.start", "status": 200 if body else 499, "headers": headers}
        )
        await self._write(body, more=False)

    async def _stream(self) -> None:
        """While a write waits for a slow reader, updates pile up, and then share frames."""
        job, call = self._job, self._call
        await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        if opening := call.opening():
            await self._write(opening, more=True)
        more = True
        while more:
            news = await self._read()
            if job.abandoned:
                return
            if job.failure:
                self._worker.count_error(job.failure)
                await self._write(call.failure(job.failure), more=False)
                return
            body = await asyncio.to_thread(self._events, news) if call.slow else self._events(news)
            if not (more := job.awaited):
                body += call.failure(job.failure) if job.failure else call.ending()
            if body or self._keep_alive_due:
                self._keep_alive_due = False
                await self._write(body or call.KEEP_ALIVE, more=more)

    def _events(self, news: list[tuple[Reply, Delta]]) -> bytes:
        return b"".join([self._call.events(reply, delta) for reply, delta in news])

    async def _write(self, body: bytes, *, more: bool) -> None:
        """In pieces, which in a stream are whole events."""
        end = 0
        while True:
            start, end, self._ticks_in_send = end, end + _BYTES_A_WRITE, 0
            if end < len(body) and self._call.stream:
                end = body.index(b"\n\n", end - 1) + 2
            piece = {"body": body[start:end], "more_body": more or end < len(body)}
            await self._send({"type": "http.response.body", **piece})
            if end >= len(body):
                break
        self._ticks_in_send = None
