"""Times the bare engine and the server in turn, on the same requests."""

import itertools
import multiprocessing
import random
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortgdn.engine.engine import Engine
from ortgdn.engine.request import Request
from ortgdn.machine import processors
from ortgdn.serve import app, server
from ortgdn.serve.load.clients import Timing, run_clients

_WORDS = ["the", "of", "a", "state", "token", "runs", "each", "model", "layer", "in", "and", "with"]
_LEAD_SECONDS = 0.25
"""For all clients to connect before the first one sends."""


@dataclass(frozen=True)
class Call:
    text: str
    prompt: list[int]
    new_tokens: int


@dataclass(frozen=True)
class Figures:
    clients: int
    through: str
    first_token_ms: float
    """The median, like `token_ms`."""
    first_token_p95_ms: float
    token_ms: float
    tokens_per_second: float


def measure(
    engine: Engine, counts: list[int], calls: int, prompt_tokens: int, new_tokens: int, runs: int
) -> Iterator[Figures]:
    """The two take turns, after an untimed run of each that records the CUDA graphs."""
    processes = min(max(processors() // 2, 1), 8)
    context = multiprocessing.get_context("spawn")
    application = app.create_app(engine, queue=max(counts))
    server.tune_interpreter()
    with ProcessPoolExecutor(processes, context) as pool, server.running(application) as url:
        for count in sorted(counts, reverse=True):  # the largest starts every process
            work = _work(engine, count, calls, prompt_tokens, new_tokens)
            timings: dict[str, list[list[Timing]]] = {"engine": [], "server": []}
            for _ in range(1 + runs):
                engine.clear_cache()
                timings["engine"].append(_bare(engine, work))
                engine.clear_cache()
                timings["server"].append(_served(engine, work, url, pool, processes))
            yield from (_figures(count, name, each[1:]) for name, each in timings.items())


def _work(
    engine: Engine, clients: int, calls: int, prompt_tokens: int, new_tokens: int
) -> list[list[Call]]:
    """Replies vary in length, so that clients drift apart, but each client has as many tokens."""
    tokenizer, chance = engine.tokenizer, random.Random(0)
    work = []
    for _ in range(clients):
        shares = [chance.uniform(0.5, 1.5) for _ in range(calls)]
        own = []
        for share in shares:
            words = " ".join(chance.choices(_WORDS, k=prompt_tokens))
            text = tokenizer.decode(tokenizer.encode(words)[:prompt_tokens])
            prompt = tokenizer.render(_messages(text)) if tokenizer.template else text
            length = max(round(new_tokens * calls * share / sum(shares)), 2)
            own.append(Call(text, tokenizer.encode(prompt), length))
        work.append(own)
    return work


def _messages(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def _bare(engine: Engine, work: list[list[Call]]) -> list[Timing]:
    running: dict[Request, tuple[Iterator[Call], float]] = {}
    firsts: dict[Request, float] = {}
    timings = []

    def send(calls: Iterator[Call]) -> None:
        for call in itertools.islice(calls, 1):
            sent = time.perf_counter()
            request = engine.add(call.prompt, max_new_tokens=call.new_tokens, stop_tokens=())
            running[request] = calls, sent

    for calls in work:
        send(iter(calls))
    while running:
        updates = engine.step()
        now = time.perf_counter()
        for update in updates:
            first = firsts.setdefault(update.request, now)
            if update.finish_reason:
                rest, sent = running.pop(update.request)
                timings.append(Timing(sent, first, now, len(update.request.new_tokens)))
                send(rest)
    return timings


def _served(
    engine: Engine, work: list[list[Call]], url: str, pool: Executor, processes: int
) -> list[Timing]:
    chat = engine.tokenizer.template is not None

    def body(call: Call) -> dict[str, Any]:
        return {
            **({"messages": _messages(call.text)} if chat else {"prompt": call.text}),
            "temperature": 0,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "repetition_penalty": 1,
            "max_tokens": call.new_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    url += "/v1/chat/completions" if chat else "/v1/completions"
    bodies = [[body(call) for call in calls] for calls in work]
    start = time.perf_counter() + _LEAD_SECONDS
    shares = [bodies[index::processes] for index in range(min(processes, len(work)))]
    futures = [pool.submit(run_clients, url, share, start) for share in shares]
    return [timing for future in futures for timing in future.result()]


def _figures(clients: int, through: str, runs: list[list[Timing]]) -> Figures:
    timings = [timing for run in runs for timing in run]
    seconds = sum(max(t.last for t in run) - min(t.sent for t in run) for run in runs)
    median, high = np.percentile([1e3 * (t.first - t.sent) for t in timings], [50, 95]).tolist()
    token = float(np.median([1e3 * (t.last - t.first) / (t.tokens - 1) for t in timings]))
    return Figures(clients, through, median, high, token, sum(t.tokens for t in timings) / seconds)
