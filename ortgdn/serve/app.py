"""The routes."""

import asyncio
import contextlib
import hashlib
import hmac
import time
from collections.abc import AsyncIterator

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ortgdn.chat.prompt import PromptTooLongError
from ortgdn.engine.engine import Engine
from ortgdn.errors import OrtgdnError
from ortgdn.serve.answer import Answer
from ortgdn.serve.errors import ApiError
from ortgdn.serve.intake import Intake, Order
from ortgdn.serve.metrics import Metrics
from ortgdn.serve.protocol import Body, ChatBody, CompletionBody
from ortgdn.serve.worker import Worker

QUEUE, MOST_BODY_BYTES = 256, 4 * 2**20
_SMALL_BODY = 8192
"""Up to here, and without a grammar, a body is read sooner than another thread could wake."""
_MAY_NEED_GRAMMAR = (b'"response_format"', b'"tools"')
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}


def create_app(
    engine: Engine,
    *,
    model_name: str | None = None,
    api_key: str | None = None,
    queue: int = QUEUE,
    max_body_bytes: int = MOST_BODY_BYTES,
) -> FastAPI:
    """The ASGI application. It steps `engine` for as long as its lifespan lasts.

    With a `model_name`, requests must ask for that model. `queue` requests may wait for a lane.
    """
    service = _Service(engine, model_name, api_key, queue, max_body_bytes)
    app = FastAPI(title="ortgdn", openapi_url=None, lifespan=service.lifespan)
    # Plain routes: FastAPI's own would read a body of any size, and before the key is checked.
    app.add_route("/v1/chat/completions", service.chat, ["POST"])
    app.add_route("/v1/completions", service.complete, ["POST"])
    app.add_route("/v1/models", service.models, ["GET"])
    app.add_route("/v1/models/{name:path}", service.model, ["GET"])
    app.add_route("/health", service.health, ["GET"])
    app.add_route("/metrics", service.report, ["GET"])
    for kind in (ApiError, OrtgdnError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, service.refuse)
    app.state.worker = service.worker
    return app


class _Service:
    def __init__(
        self, engine: Engine, name: str | None, api_key: str | None, queue: int, most_bytes: int
    ) -> None:
        if api_key is not None and not api_key.strip():
            raise OrtgdnError("the API key is empty: give one, or leave the option out")
        self._key = api_key and _digest(api_key.strip().encode())
        self._name, self._any_name = name or engine.folder.path.resolve().name, not name
        self._most_bytes = most_bytes
        self._intake, self._metrics = Intake(engine), Metrics(engine)
        self.worker = Worker(engine, queue, self._metrics)
        self._card = {
            "id": self._name,
            "object": "model",
            "created": int(time.time()),
            "owned_by": "ortgdn",
            "max_model_len": engine.context_length,
        }

    @contextlib.asynccontextmanager
    async def lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        self.worker.start()
        try:
            yield
        finally:
            self.worker.stop()

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, ChatBody)

    async def complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionBody)

    async def models(self, request: Request) -> Response:
        self._authorise(request)
        return JSONResponse({"object": "list", "data": [self._card]})

    async def model(self, request: Request) -> Response:
        self._authorise(request)
        self._require_model(request.path_params["name"])
        return JSONResponse(self._card)

    async def health(self, _: Request) -> Response:
        if not self.worker.healthy:
            raise ApiError(503, "the engine keeps failing: see the log")
        return JSONResponse({"status": "ok"})

    async def report(self, request: Request) -> Response:
        self._authorise(request)
        text = prometheus_client.generate_latest(self._metrics.registry)
        return Response(text, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def refuse(self, request: Request, cause: Exception) -> Response:
        error = _as_api_error(request, cause)
        self._metrics.errors.labels(error.status).inc()
        headers = cause.headers if isinstance(cause, HTTPException) else None
        return JSONResponse(error.body(), error.status, headers or _ERROR_HEADERS.get(error.status))

    async def _answer(self, request: Request, kind: type[Body]) -> Response:
        arrival = time.perf_counter()
        self._authorise(request)
        data = await self._read(request)
        self.worker.require_room(1)
        if len(data) > _SMALL_BODY or any(key in data for key in _MAY_NEED_GRAMMAR):
            order = await asyncio.to_thread(self._order, kind, data)
        else:
            order = self._order(kind, data)
        return Answer(order, self.worker, self._intake.vocabulary, self._name, arrival)

    def _order(self, kind: type[Body], data: bytes) -> Order:
        body = kind.parse(data)
        if body.model and not self._any_name:
            self._require_model(body.model)
        return self._intake.order(body)

    async def _read(self, request: Request) -> bytes:
        data, announced = bytearray(), int(request.headers.get("content-length", 0))
        if announced <= self._most_bytes:
            async for chunk in request.stream():
                data += chunk
                if len(data) > self._most_bytes:
                    break
            else:
                return bytes(data)
        raise ApiError(413, f"the body is over the limit of {self._most_bytes} bytes")

    def _authorise(self, request: Request) -> None:
        if not self._key:
            return
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        right = hmac.compare_digest(_digest(key.strip().encode("latin-1")), self._key)
        if not right or scheme.lower() != "bearer":
            raise ApiError(401, "the API key is wrong or missing", code="invalid_api_key")

    def _require_model(self, name: str) -> None:
        if name != self._name:
            problem = f"there is no model {name:.200}: this server has {self._name}"
            raise ApiError(404, problem, param="model", code="model_not_found")


def _digest(key: bytes) -> bytes:
    """Comparing digests hides the key's length too."""
    return hashlib.sha256(key).digest()


def _as_api_error(request: Request, error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case PromptTooLongError():
            return ApiError(400, str(error), code="context_length_exceeded")
        case OrtgdnError():
            return ApiError(400, str(error))
        case HTTPException():
            route = f"{request.method} {request.scope['path']:.200}"
            return ApiError(error.status_code, f"{error.detail}: {route}")
        case ClientDisconnect():
            return ApiError(499, "the client has left")
    return ApiError(500, "the server failed: see its log")
