"""The routes."""

import asyncio
import contextlib
import datetime
import functools
import logging
import os
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from ortgdn.arguments import require_integer
from ortgdn.chat.assistant import Assistant
from ortgdn.engine.engine import Engine
from ortgdn.errors import OrtgdnError
from ortgdn.serve.admission import ApiKey, origins_of
from ortgdn.serve.answer import Answer
from ortgdn.serve.bodies import BodyReader
from ortgdn.serve.defaults import QUEUE, STORE_BYTES
from ortgdn.serve.dialects import messages, responses, responses_store, tokens
from ortgdn.serve.dialects.body import Json
from ortgdn.serve.dialects.chat_completions import ChatCompletions
from ortgdn.serve.dialects.completions import Completions
from ortgdn.serve.dialects.dialect import Dialect, Site
from ortgdn.serve.errors import ApiError, as_api_error
from ortgdn.serve.metrics import Metrics
from ortgdn.serve.store import Store
from ortgdn.serve.vocabulary import Vocabulary
from ortgdn.serve.worker import Worker
from ortgdn.vision.sources import Access

_T = TypeVar("_T")
_log = logging.getLogger("ortgdn.serve")
_DIALECTS: dict[str, Callable[[Site, bytes], Dialect]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": responses.Responses,
    "/v1/messages": messages.Messages,
}
_QUESTIONS = {
    "/v1/messages/count_tokens": messages.count_tokens,
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
}
_SMALL_BODY = 8192
"""Up to here, a body is read sooner than another thread could wake."""
_MAY_TAKE_LONG = re.compile(rb'format"|"tools"|"previous_response_id"|"id"')
"""Unless it needs a grammar, or something stored."""
_MEDIA_THREADS = 4
"""Bodies with images have their own, so that text never waits behind them."""
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def create_app(
    engine: Engine,
    *,
    model_name: str | None = None,
    api_key: str | None = None,
    queue: int = QUEUE,
    max_body_bytes: int | None = None,
    store_bytes: int = STORE_BYTES,
    cors_origins: Sequence[str] = (),
    chat_template_kwargs: Mapping[str, Any] | None = None,
    media_dir: str | os.PathLike[str] | None = None,
    media_hosts: Sequence[str] = (),
) -> FastAPI:
    """The ASGI application. It steps `engine` for as long as its lifespan lasts.

    With a `model_name`, requests must ask for that model. `queue` requests may wait for a lane.
    `store_bytes` are kept for `previous_response_id`. Pages of `cors_origins` may read responses.
    `chat_template_kwargs` hold for every request that sets no others. Images come as data URLs,
    from files under `media_dir`, or from `media_hosts`.
    """
    require_integer("queue", queue, 0)
    require_integer("store_bytes", store_bytes, 0)
    if max_body_bytes is not None:
        require_integer("max_body_bytes", max_body_bytes, 1)
    read = BodyReader(max_body_bytes, sees=engine.folder.tower is not None)
    vocabulary = Vocabulary(engine.tokenizer, engine.folder)
    site = Site(
        engine,
        Assistant(
            engine, chat_template_kwargs, vocabulary, Access.of(media_dir, media_hosts, read.most)
        ),
        vocabulary,
        Store(store_bytes),
        name=model_name or engine.folder.path.resolve().name,
        any_name=not model_name,
    )
    service = _Service(site, api_key, queue, read)
    app = FastAPI(title="ortgdn", openapi_url=None, lifespan=service.lifespan)

    def route(
        method: str, path: str, handler: Callable[..., Awaitable[Response]], *given: Any
    ) -> None:
        """Plain: FastAPI's own would read a body of any size, and before the key is checked."""
        app.add_route(path, functools.partial(service.authorised, handler, given), [method], path)

    for path, dialect in _DIALECTS.items():
        route("POST", path, service.answer, dialect)
    for path, question in _QUESTIONS.items():
        route("POST", path, service.work_out, question)
    route("GET", "/v1/responses/{key}", service.look_up, responses_store.retrieve)
    route("DELETE", "/v1/responses/{key}", service.look_up, responses_store.delete)
    route("GET", "/tokenizer_info", service.look_up, tokens.tokenizer_info)
    route("GET", "/v1/models", service.models)
    route("GET", "/v1/models/{name:path}", service.model)
    route("GET", "/metrics", service.report)
    app.add_route("/health", service.health, ["GET"])
    for kind in (ApiError, OrtgdnError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, service.refuse)
    if origins := origins_of(cors_origins):
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.state.worker, app.state.name = service.worker, site.name
    return app


class _Service:
    def __init__(self, site: Site, api_key: str | None, queue: int, read: BodyReader) -> None:
        self._key = None if api_key is None else ApiKey(api_key)
        self._site, self._read, self._metrics = site, read, Metrics(site.engine)
        self._media_threads = ThreadPoolExecutor(_MEDIA_THREADS, "media")
        self.worker = Worker(site.engine, queue, self._metrics)
        now = datetime.datetime.now(datetime.UTC).replace(microsecond=0)
        self._card = {
            "id": site.name,
            "object": "model",
            "created": int(now.timestamp()),
            "owned_by": "ortgdn",
            "max_model_len": site.engine.context_length,
            # As Anthropic has it.
            "type": "model",
            "display_name": site.name,
            "created_at": now.isoformat(),
            "lifecycle": "active",
        }

    @contextlib.asynccontextmanager
    async def lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        self.worker.start()
        try:
            yield
        finally:
            self.worker.stop()

    async def authorised(
        self, handler: Callable[..., Awaitable[Response]], given: tuple[Any, ...], request: Request
    ) -> Response:
        if self._key:
            self._key.require(request.headers)
        return await handler(request, *given)

    async def answer(self, request: Request, dialect: Callable[[Site, bytes], Dialect]) -> Response:
        arrival = time.perf_counter()
        data = await self._read(request)
        self.worker.require_room(1)
        if len(data) > _SMALL_BODY or _MAY_TAKE_LONG.search(data) or self._read.has_media(data):
            call = await self._aside(data, lambda: dialect(self._site, data))
            return Answer(call, self.worker, arrival)
        return Answer(dialect(self._site, data), self.worker, arrival)

    async def work_out(self, request: Request, question: Callable[[Site, bytes], Json]) -> Response:
        data = await self._read(request)
        body = await self._aside(data, lambda: to_json(question(self._site, data)))
        return Response(body, media_type="application/json")

    async def look_up(self, request: Request, find: Callable[..., Json]) -> Response:
        return JSONResponse(find(self._site, **request.path_params))

    async def models(self, _: Request) -> Response:
        page = {"has_more": False, "first_id": self._site.name, "last_id": self._site.name}
        return JSONResponse({"object": "list", "data": [self._card], **page})

    async def model(self, request: Request) -> Response:
        self._site.require_model(request.path_params["name"])
        return JSONResponse(self._card)

    async def health(self, _: Request) -> Response:
        if not self.worker.healthy:
            raise ApiError(503, "the engine keeps failing: see the log")
        return JSONResponse({"status": "ok"})

    async def report(self, _: Request) -> Response:
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def refuse(self, request: Request, cause: Exception) -> Response:
        error = as_api_error(request, cause)
        self.worker.count_error(error)
        if error.status != 499:  # the message may quote the request, so only its field is named
            field = (error.param or "").partition(".")[0]
            route = f"{request.method} {request.scope['path']!a:.100}"
            _log.warning(
                "refused %s: %s",
                route,
                " ".join(filter(None, (str(error.status), error.code, field))),
            )
        anthropic = (
            "/v1/messages" in request.scope["path"] or "anthropic-version" in request.headers
        )
        body = (messages.Messages if anthropic else Dialect).refusal(error)
        headers = cause.headers if isinstance(cause, HTTPException) else None
        return JSONResponse(body, error.status, headers or _ERROR_HEADERS.get(error.status))

    async def _aside(self, data: bytes, work: Callable[[], _T]) -> _T:
        """On another thread than the event loop's."""
        threads = self._media_threads if self._read.has_media(data) else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)
