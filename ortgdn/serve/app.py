"""The routes."""

import asyncio
import contextlib
import datetime
import functools
import hashlib
import hmac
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

from ortgdn.chat.assistant import Assistant, TemplateRefusalError
from ortgdn.chat.prompt import HugePromptError
from ortgdn.engine.engine import Engine
from ortgdn.errors import ContextFull, OrtgdnError
from ortgdn.serve.answer import Answer
from ortgdn.serve.bodies import MOST_BODY_BYTES, BodyReader
from ortgdn.serve.dialects import messages, responses, tokens
from ortgdn.serve.dialects.body import Json
from ortgdn.serve.dialects.chat_completions import ChatCompletions
from ortgdn.serve.dialects.completions import Completions
from ortgdn.serve.dialects.dialect import Dialect, Site
from ortgdn.serve.errors import ApiError
from ortgdn.serve.metrics import Metrics
from ortgdn.serve.store import MOST_STORED_BYTES, Store
from ortgdn.serve.vocabulary import Vocabulary
from ortgdn.serve.worker import Worker
from ortgdn.vision.sources import Access

QUEUE = 256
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
_MAY_HAVE_MEDIA = re.compile(rb'"(?:input_)?(?:image|video)(?:_url)?"|\\u00[5-7]')
"""The escapes could spell those names too."""
_MEDIA_THREADS = 4
"""Bodies with images have their own, so that text never waits behind them."""
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_ORIGIN = re.compile(r"\*|[a-z][\w+.-]*://[^/\s]+")


def create_app(
    engine: Engine,
    *,
    model_name: str | None = None,
    api_key: str | None = None,
    queue: int = QUEUE,
    max_body_bytes: int | None = None,
    store_bytes: int = MOST_STORED_BYTES,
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
    route("GET", "/v1/responses/{key}", service.look_up, responses.retrieve)
    route("DELETE", "/v1/responses/{key}", service.look_up, responses.delete)
    route("GET", "/tokenizer_info", service.look_up, tokens.tokenizer_info)
    route("GET", "/v1/models", service.models)
    route("GET", "/v1/models/{name:path}", service.model)
    route("GET", "/metrics", service.report)
    app.add_route("/health", service.health, ["GET"])
    for kind in (ApiError, OrtgdnError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, service.refuse)
    if origins := _origins(cors_origins):
        app.add_middleware(
            CORSMiddleware, allow_origins=origins, allow_methods=["*"], allow_headers=["*"]
        )
    app.state.worker, app.state.name = service.worker, site.name
    return app


class _Service:
    def __init__(self, site: Site, api_key: str | None, queue: int, read: BodyReader) -> None:
        if api_key is not None and not api_key.strip():
            raise OrtgdnError("the API key is empty: give one, or leave the option out")
        self._key = _digest(api_key.strip().encode()) if api_key else None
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
            scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
            keys = (
                bearer if scheme.lower() == "bearer" else "",
                request.headers.get("x-api-key", ""),
            )
            if not any(
                hmac.compare_digest(_digest(k.strip().encode("latin-1")), self._key) for k in keys
            ):
                raise ApiError(401, "the API key is wrong or missing", code="invalid_api_key")
        return await handler(request, *given)

    async def answer(self, request: Request, dialect: Callable[[Site, bytes], Dialect]) -> Response:
        arrival = time.perf_counter()
        data = await self._read(request)
        self.worker.require_room(1)
        if len(data) > _SMALL_BODY or _MAY_TAKE_LONG.search(data) or self._has_media(data):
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
        error = _as_api_error(request, cause)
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
        threads = self._media_threads if self._has_media(data) else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def _has_media(self, data: bytes) -> bool:
        """It may err toward yes."""
        sees = self._site.engine.folder.tower is not None
        return sees and (len(data) > MOST_BODY_BYTES or bool(_MAY_HAVE_MEDIA.search(data)))


def _origins(given: Sequence[str]) -> list[str]:
    """As browsers send them."""
    origins = [
        origin.lower().removesuffix("/")
        for origin in ([given] if isinstance(given, str) else given)
    ]
    for origin in origins:
        if not _ORIGIN.fullmatch(origin):
            raise OrtgdnError(
                f"{origin} is no origin: give a scheme and a host, as in http://localhost:3000"
            )
    return origins


def _digest(key: bytes) -> bytes:
    """Comparing digests hides the key's length too."""
    return hashlib.sha256(key).digest()


def _as_api_error(request: Request, error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case ContextFull():  # clients that shorten their history go by the first words
            count = f"over {error.context}" if isinstance(error, HugePromptError) else error.tokens
            problem = (
                f"prompt is too long: {count} tokens > {error.context - 1} maximum, which leaves "
                f"no room in the context length of {error.context}: {error.remedy}"
            )
            return ApiError(400, problem, code="context_length_exceeded")
        case TemplateRefusalError():
            return ApiError(400, str(error), param="messages")
        case OrtgdnError():
            return ApiError(400, str(error))
        case HTTPException():
            route = f"{request.method} {request.scope['path']:.200}"
            return ApiError(error.status_code, f"{error.detail}: {route}")
        case ClientDisconnect():
            return ApiError(499, "the client has left")
    return ApiError(500, "the server failed: see its log")
