"""Bad requests, clients that leave or dawdle, failures, and load."""

import contextlib
import gc
import json
import math
import random
import re
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import httpx
import openai
import pytest

from ortgdn.chat import prompt
from ortgdn.engine.request import Request
from ortgdn.serve import answer
from support.bad_requests import BAD_REQUESTS
from support.engines import alone, assert_no_leak
from support.serving import HELLO, serve, wait_until

ENDLESS = {"ignore_eos": True, "return_token_ids": True}


@contextlib.contextmanager
def _posted(server, body, *, missing=0):
    """A client that sends a chat request, and reads only if the test does."""
    address, data = urlsplit(server.url), json.dumps({"messages": HELLO} | ENDLESS | body).encode()
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        client.connect((address.hostname, address.port))
        head = (
            f"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\ncontent-length: {len(data)}\r\n\r\n"
        )
        client.sendall(head.encode() + data[: len(data) - missing])
        yield client


@pytest.mark.parametrize(
    ("path", "body", "status", "words"), BAD_REQUESTS, ids=[case[3] for case in BAD_REQUESTS]
)
def test_a_refusal_names_its_cause(server, path, body, status, words):
    response = server.http.post(path, content=body)
    error = response.json()["error"]
    assert (response.status_code, error["type"]) == (status, "invalid_request_error")
    assert words in error["message"]
    assert error.keys() == {"message", "type", "param", "code"}


def test_a_body_of_unstated_length_is_limited_too(server):
    response = server.http.post("/v1/completions", content=(b" " * 2**20 for _ in range(5)))
    assert response.status_code == 413


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_requests(server, stream):
    with _posted(server, {"stream": stream, "n": 2}):
        wait_until(lambda: server.engine.statistics().running == 2)
    wait_until(lambda: not server.engine.busy)
    assert server.last.finish_reason == "abort"


def test_a_slow_reader_stalls_nobody_and_loses_nothing(server):
    body = {"stream": True, "n": 16, "max_tokens": 300, "logprobs": True, "top_logprobs": 20}
    with _posted(server, body) as slow:  # about 7 MB, more than the sockets hold
        wait_until(lambda: server.engine.busy)
        wait_until(lambda: not server.engine.busy)
        assert server.complete(max_tokens=2, extra_body=ENDLESS).usage.completion_tokens == 2
        slow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**20)
        lines = iter(slow.makefile("rb").readline, b"data: [DONE]\n")
        events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
    assert sum(len(event["choices"][0]["token_ids"]) for event in events) == 16 * 300


def test_a_full_queue_answers_429(folder):
    with serve(folder, {"queue": 1}, lanes=1) as server:
        with _posted(server, {"n": 2}):
            wait_until(lambda: server.engine.busy)
            with pytest.raises(openai.RateLimitError) as refusal:
                server.chat(stream=True)
        assert refusal.value.response.headers["retry-after"] == "1"
        wait_until(lambda: server.metrics().get("ortgdn_requests_total:abort") == 2)
        assert len(server.chat(n=2, max_tokens=1).choices) == 2
        with pytest.raises(openai.BadRequestError, match="more than the 2"):
            server.chat(n=3)


_FLOOD = {"n": 32, "max_tokens": 120, "logprobs": True, "top_logprobs": 20}
"""More than the sockets hold."""


@pytest.mark.parametrize("stream", [False, True])
def test_an_unread_reply_keeps_its_place_until_its_reader_is_dropped(folder, monkeypatch, stream):
    monkeypatch.setattr(answer, "_TICK_SECONDS", 0.05)
    monkeypatch.setattr(answer, "_TICKS_OF_A_STALLED_READER", math.inf)
    with (
        serve(folder, {"queue": 0}) as server,
        _posted(server, _FLOOD | {"stream": stream}),
    ):
        wait_until(lambda: server.metrics().get("ortgdn_requests_total:length") == 32)
        with pytest.raises(openai.RateLimitError):
            server.chat()
        monkeypatch.setattr(answer, "_TICKS_OF_A_STALLED_READER", 2)
        wait_until(
            lambda: (
                server.http.post(
                    "/v1/completions", json={"prompt": "a", "max_tokens": 1}
                ).is_success
            )
        )


_STREAMS = {
    "/v1/completions": {"prompt": "a"},
    "/v1/chat/completions": {"messages": HELLO},
    "/v1/responses": {"input": "a"},
    "/v1/messages": {"messages": HELLO, "max_tokens": 4000},
}


@contextlib.contextmanager
def _paused(engine):
    """Its steps give nothing."""
    engine.step = lambda: time.sleep(0.01) or []
    try:
        yield
    finally:
        del engine.step


@pytest.mark.parametrize("path", _STREAMS)
def test_a_silent_stream_is_kept_alive(server, monkeypatch, path):
    monkeypatch.setattr(answer, "_TICK_SECONDS", 0.01)
    body = _STREAMS[path] | {"stream": True}
    with _paused(server.engine), server.http.stream("POST", path, json=body) as response:
        assert ("event: ping" if "messages" in path else ": keep-alive") in response.iter_lines()


def test_a_drain_that_expires_ends_requests_with_an_error(folder):
    def ask(path, stream):
        return httpx.post(server.url + path, json=_STREAMS[path] | {"stream": stream}, timeout=60)

    with ThreadPoolExecutor(8) as pool:
        with serve(folder) as server:
            server.engine.step = lambda: time.sleep(0.01) or []
            wholes, streams = ([pool.submit(ask, p, s) for p in _STREAMS] for s in (False, True))
            wait_until(lambda: server.engine.statistics().waiting == 8)
        assert [whole.result().status_code for whole in wholes] == [503] * 4
        for each in wholes + streams:
            assert re.search(r'"error":{[^}]*shutting down', each.result().text)


@pytest.mark.parametrize("text", ["some words ", "語", "<think>"])
def test_a_huge_prompt_is_refused_by_its_start(server, monkeypatch, text):
    lengths, encode = [], prompt._encode
    monkeypatch.setattr(
        prompt, "_encode", lambda b, texts: lengths.extend(map(len, texts)) or encode(b, texts)
    )
    with pytest.raises(openai.BadRequestError, match="prompt is too long"):
        server.chat(
            [{"role": "user", "content": text * 400_000 if len(text) < 2 else text * 100_000}]
        )
    assert sum(lengths) < 100_000


def test_a_failed_step_costs_only_its_cause(folder, caplog):
    with serve(folder) as server:
        run = server.engine.runner.launch

        def failing(batch):
            if any(piece.seat.request.prompt_length == len("secret") for piece in batch.pieces):
                raise MemoryError
            return run(batch)

        server.engine.runner.launch = failing
        with server.complete("a", stream=True, extra_body=ENDLESS) as other:
            tokens = next(other).choices[0].token_ids
            with pytest.raises(openai.InternalServerError):
                server.complete("secret")
            with pytest.raises(openai.APIError, match="the engine failed"):
                list(server.complete("secret", stream=True))
            steps = server.engine.statistics().steps
            while len(tokens) < steps + 10:
                tokens += next(other).choices[0].token_ids
        assert tokens == alone(folder)("a", max_new_tokens=len(tokens), stop_tokens=())
        assert "MemoryError" in caplog.text
        assert "secret" not in caplog.text

        wait_until(lambda: not server.engine.busy)
        for _ in range(3):
            assert server.http.get("/health").status_code == 200
            server.http.post("/v1/completions", json={"prompt": "secret"})
        assert server.http.get("/health").status_code == 503


def test_load_leaves_nothing_behind(folder, caplog):
    small = [case for case in BAD_REQUESTS if len(case[1]) < 10000]

    def visit(seed):
        chance = random.Random(seed)
        messages = [{"role": "user", "content": f"{seed} " * chance.randint(1, 30)}]
        body = {"messages": messages, "stream": chance.random() < 0.5, "n": chance.randint(1, 2)}
        if chance.random() < 0.2:
            body |= {"response_format": {"type": "json_object"}, "ignore_eos": False}
        match chance.randrange(4):
            case 0:
                path, data, status, _ = chance.choice(small)
                assert server.http.post(path, content=data).status_code in (status, 429)
            case 1:
                with _posted(server, body, missing=chance.choice([0, 0, 5])):
                    pass
            case 2:
                with _posted(server, body | {"stream": True}) as client:
                    client.recv(1)
            case _:
                response = server.http.post("/v1/chat/completions", json=body | {"max_tokens": 8})
                assert response.status_code in (200, 429)

    def memory_after(seeds):
        list(pool.map(visit, seeds))
        wait_until(lambda: server.metrics() and not server.engine.busy)
        assert_no_leak(server.engine.scheduler)
        server.engine.clear_cache()
        gc.collect()
        requests = sum(type(each) is Request for each in gc.get_objects())
        return requests, server.metrics()["process_resident_memory_bytes"]

    with (
        serve(folder, {"queue": 16}, lanes=8, state_slots=24) as server,
        ThreadPoolExecutor(12) as pool,
    ):
        requests, resident = memory_after(range(200))
        later_requests, later_resident = memory_after(range(200, 800))
        metrics = server.metrics()
    assert later_requests <= requests + 16  # the last step and the last frames hold a few
    assert later_resident - resident < 8 * 2**20
    assert metrics["ortgdn_state_slots_used"] == metrics["ortgdn_kv_blocks_used"] == 0
    assert metrics["ortgdn_requests_total:abort"] > 50
    assert not [name for name in metrics if name.startswith("ortgdn_errors_total:5")]
    assert "ortgdn_requests_total:error" not in metrics
    assert not [record for record in caplog.records if record.levelname == "ERROR"]
