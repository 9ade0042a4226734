"""Replicas on Ray Serve: `serve run ortgdn.serve.replicas:build folder=DIR replicas=2`."""

import os
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field
from ray import serve
from ray.serve.config import RequestRouterConfig

from ortgdn.engine.engine import Engine
from ortgdn.folder import ModelFolder
from ortgdn.runtime import Device
from ortgdn.serve.app import MOST_BODY_BYTES, QUEUE, create_app
from ortgdn.serve.server import tune_interpreter

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
"""Sends all requests with one `x-session-id` header to one replica, whose prefix cache has them."""


class Arguments(BaseModel):
    """As the options of `ortgdn serve`. The key comes from each replica's `ORTGDN_API_KEY`."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=())

    folder: str
    """The same path on every node."""
    replicas: int = Field(1, ge=1)
    gpus: float | None = Field(None, ge=0)
    """For each replica. By default 1, or none for a folder that runs on the CPU."""
    model_name: str | None = None
    queue: int = Field(QUEUE, ge=0)
    max_body_bytes: int = Field(MOST_BODY_BYTES, ge=1)
    drain_seconds: int = Field(60, ge=0)
    device: Device | None = None
    draft: str | None = None
    draft_tokens: int | None = None
    fixed_drafts: bool = False
    lanes: int = Field(32, ge=1)
    prefill_chunk: int | None = None
    threads: int | None = None
    kv_tokens: int | None = None
    state_slots: int | None = None
    prefix_cache: bool = True


class _Replica:
    def __init__(self, arguments: Arguments) -> None:
        own = {"model_name", "queue", "max_body_bytes"}
        options = arguments.model_dump(exclude=own | {"replicas", "gpus", "drain_seconds"})
        key = os.environ.get("ORTGDN_API_KEY")
        self._app = create_app(Engine(**options), api_key=key, **arguments.model_dump(include=own))
        tune_interpreter()

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if not self._app.state.worker.healthy:
            raise RuntimeError("the engine keeps failing")


def build(given: dict[str, Any]) -> serve.Application:
    """`given` are the fields of `Arguments`."""
    arguments = Arguments(**given)
    arguments.folder = os.path.abspath(arguments.folder)  # noqa: PTH100 (nodes' links may differ)
    if (gpus := arguments.gpus) is None:
        folder = ModelFolder.open(arguments.folder)
        gpus = float((arguments.device or folder.device or folder.provider) == "cuda")
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="ortgdn",
        num_replicas=arguments.replicas,
        ray_actor_options={"num_gpus": gpus, "num_cpus": arguments.threads or 1},
        # More than a replica holds, so that the excess gets its 429, and not Ray's queue.
        max_ongoing_requests=2 * (arguments.lanes + arguments.queue),
        graceful_shutdown_timeout_s=arguments.drain_seconds,
        request_router_config=RequestRouterConfig(
            request_router_class=_ROUTER,
            # With fallbacks, a replica that is slow to answer a probe loses its conversations.
            request_router_kwargs={"num_fallback_replicas": 0},
        ),
    )
    return deployment.bind(arguments)
