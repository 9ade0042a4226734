"""Runs the application on uvicorn."""

import asyncio
import contextlib
import gc
import socket
import sys
import threading
from collections.abc import Iterator

import uvicorn
from fastapi import FastAPI

from ortgdn.errors import OrtgdnError
from ortgdn.serve.worker import Worker

_SECONDS_FOR_LAST_WORDS = 2
_SWITCH_SECONDS = 500e-6
"""The longest that the engine waits for the GIL. Python's 5 ms are several steps on a GPU."""


def listen(host: str, port: int) -> socket.socket:
    """Port 0 is any that is free."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        raise OrtgdnError(
            f"cannot listen on {host}, port {port} ({error.strerror}): choose another"
        ) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def tune_interpreter() -> None:
    """For a process that has loaded its model, and will only serve."""
    sys.setswitchinterval(_SWITCH_SECONDS)
    gc.collect()
    gc.freeze()


def run(app: FastAPI, listener: socket.socket, drain_seconds: int) -> None:
    """Until SIGTERM or Ctrl-C, and then until the running requests have ended."""
    with contextlib.suppress(KeyboardInterrupt):  # uvicorn raises the signal again when it is done
        _server(app, drain_seconds).run([listener])


@contextlib.contextmanager
def running(app: FastAPI) -> Iterator[str]:
    """Serve from another thread, on a free port of loopback. Gives the URL."""
    with listen("127.0.0.1", 0) as listener:
        server = _server(app, drain_seconds=1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield url_of(listener)
        finally:
            server.should_exit = True
            thread.join()


class _Server(uvicorn.Server):
    """When its drain expires, uvicorn would cut the connections without a word."""

    def __init__(self, config: uvicorn.Config, worker: Worker, drain_seconds: int) -> None:
        super().__init__(config)
        self._worker, self._drain_seconds = worker, drain_seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._drain_seconds, self._worker.expire)
        await super().shutdown(sockets)


def _server(app: FastAPI, drain_seconds: int) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        ws="none",
        timeout_keep_alive=75,  # longer than clients keep theirs, so that they close first
        timeout_graceful_shutdown=drain_seconds + _SECONDS_FOR_LAST_WORDS,
    )
    return _Server(config, app.state.worker, drain_seconds)
