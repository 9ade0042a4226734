"""Replicas on Ray Serve: `serve run ortgdn.serve.replicas:build folder=DIR replicas=2`."""

import os
from typing import Any

import ray
from fastapi import FastAPI
from pydantic import BaseModel, ConfigDict, Field, SecretStr
from ray import serve
from ray.serve.config import RequestRouterConfig

from ortgdn import machine
from ortgdn.engine.engine import Engine
from ortgdn.folder import ModelFolder
from ortgdn.runtime import Device
from ortgdn.serve.app import create_app
from ortgdn.serve.defaults import DRAIN_SECONDS, KEY_VARIABLE, QUEUE, STORE_BYTES
from ortgdn.serve.server import tune_interpreter

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
"""Sends all requests with one `x-session-id` header to one replica, whose prefix cache has them."""


class Arguments(BaseModel):
    """As the options of `ortgdn serve`."""

    model_config = ConfigDict(extra="forbid", protected_namespaces=(), hide_input_in_errors=True)

    folder: str
    """The same path on every node."""
    replicas: int = Field(1, ge=1)
    gpus: float | None = Field(None, ge=0)
    """For each replica. By default 1, or none for a folder that runs on the CPU."""
    api_key: SecretStr | None = None
    """By default the `ORTGDN_API_KEY` of the process that deploys, or else each replica's."""
    model_name: str | None = None
    queue: int = Field(QUEUE, ge=0)
    max_body_bytes: int | None = Field(None, ge=1)
    store_bytes: int = Field(STORE_BYTES, ge=0)
    cors_origins: str | list[str] = Field([])
    chat_template_kwargs: dict[str, Any] | None = None
    media_dir: str | None = None
    media_hosts: str | list[str] = Field([])
    drain_seconds: int = Field(DRAIN_SECONDS, ge=0)
    device: Device | None = None
    draft: str | None = None
    draft_tokens: int | None = None
    fixed_drafts: bool = False
    lanes: int = Field(32, ge=1)
    """Not by free memory: Ray must know how many requests a replica holds before it starts."""
    prefill_chunk: int | None = None
    threads: int | None = Field(None, ge=1)
    """For each replica, which asks Ray for as many CPUs. By default its share, or 1 on a GPU."""
    kv_tokens: int | None = None
    state_slots: int | None = None
    prefix_cache: bool = True
    max_pixels: int | None = None


class _Replica:
    def __init__(self, arguments: Arguments) -> None:
        own = {"model_name", "queue", "max_body_bytes", "store_bytes"}
        own |= {"cors_origins", "chat_template_kwargs", "media_dir", "media_hosts"}
        others = {"replicas", "gpus", "drain_seconds", "api_key"}
        options, key = arguments.model_dump(exclude=own | others), _key(arguments)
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
    # Ray gives a replica the environment of its node, and not that of this process.
    arguments.api_key = None if (key := _key(arguments)) is None else SecretStr(key)
    if (gpus := arguments.gpus) is None:
        folder = ModelFolder.open(arguments.folder)
        gpus = float((arguments.device or folder.device or folder.provider) == "cuda")
    arguments.threads = arguments.threads or (1 if gpus else _share_of_cores(arguments.replicas))
    deployment = serve.deployment(
        serve.ingress()(_Replica),
        name="ortgdn",
        num_replicas=arguments.replicas,
        ray_actor_options={"num_gpus": gpus, "num_cpus": arguments.threads},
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


def _key(arguments: Arguments) -> str | None:
    if arguments.api_key is None:
        return os.environ.get(KEY_VARIABLE)
    return arguments.api_key.get_secret_value()


def _share_of_cores(replicas: int) -> int:
    """Of this machine's, but no more than a cluster that is already running has."""
    count = machine.cores()
    if ray.is_initialized():
        count = min(count, int(ray.cluster_resources().get("CPU", 1)))
    return max(count // replicas, 1)
