"""The streaming clients of the load benchmark, which run in processes of their own."""

import contextlib
import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ortgdn.errors import OrtgdnError


class Timing(NamedTuple):
    """By `time.perf_counter`, which all processes share."""

    sent: float
    first: float
    last: float
    tokens: int


def run_clients(url: str, clients: list[list[dict[str, Any]]], start: float) -> list[Timing]:
    """From `start` on, each client posts its bodies one after another."""
    with ThreadPoolExecutor(len(clients)) as pool:
        timings = pool.map(lambda bodies: _client(url, bodies, start), clients)
        return [timing for each in timings for timing in each]


def _client(url: str, bodies: list[dict[str, Any]], start: float) -> list[Timing]:
    address, timings = urlsplit(url), []
    with contextlib.closing(http.client.HTTPConnection(address.netloc)) as connection:
        connection.connect()
        time.sleep(max(start - time.perf_counter(), 0))
        for body in bodies:
            sent = time.perf_counter()
            connection.request("POST", address.path, json.dumps(body).encode())
            response = connection.getresponse()
            events = [
                (time.perf_counter(), line) for line in response if line.startswith(b"data: {")
            ]
            usage = json.loads(events[-1][1][6:]).get("usage") if events else None
            if not usage:
                raise OrtgdnError(f"a request failed, with status {response.status}")
            timings.append(Timing(sent, events[0][0], events[-1][0], usage["completion_tokens"]))
    return timings
