"""`ortgdn serve`, `ortgdn chat` and the load benchmark, as users start them."""

import json
import os
import re
import signal
import subprocess
import sys

import openai
import pytest
from typer.testing import CliRunner

import ortgdn
from ortgdn.chat.conversation import Conversation
from ortgdn.chat.defaults import sampling_defaults
from ortgdn.cli import app
from ortgdn.serve.load.measure import measure
from support.checkpoints import copy_of, edit_json
from support.serving import HELLO, Server
from support.systems import needs_posix

SMALL = ["--threads", "1", "--kv-tokens", "8192"]


@needs_posix
def test_the_server_describes_itself_logs_no_content_and_drains(folder):
    command = [sys.executable, "-m", "ortgdn", "serve", folder, "--port", "0", "--think", *SMALL]
    environment = os.environ | {"ORTGDN_API_KEY": "key"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as process:
        try:
            line = process.stderr.readline()
            [url] = re.findall(r"^serving model at (http://127\.0\.0\.1:\d+/v1) on cpu", line)
            assert "a context of 4,096 tokens, 32 lanes, a queue of 256" in line
            client = openai.OpenAI(base_url=url, api_key="key", max_retries=0)
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="other").models.list()
            with pytest.raises(openai.BadRequestError, match="secret"):
                client.completions.create(model="m", prompt="secret", logit_bias={"secret": 1})
            chat = client.chat.completions.create(model="m", messages=HELLO, max_tokens=1)
            assert chat.choices[0].message.reasoning_content
            stream = client.completions.create(
                model="m", prompt="a", max_tokens=400, stream=True, extra_body={"ignore_eos": True}
            )
            next(stream)
        finally:
            process.terminate()
        assert list(stream)[-1].choices[0].finish_reason == "length"
        assert process.stderr.read().splitlines() == [
            "refused GET '/v1/models': 401 invalid_api_key",
            "refused POST '/v1/completions': 400 logit_bias",
        ]
        assert process.wait() == 0


def test_a_port_in_use(server, folder):
    result = CliRunner().invoke(app, ["serve", str(folder), "--port", server.url.split(":")[-1]])
    assert "cannot listen on 127.0.0.1" in str(result.exception)


def test_chat_keeps_the_history_and_shows_reasoning_apart(folder, monkeypatch):
    engine = ortgdn.Engine(folder, threads=1, kv_tokens=8192)
    scripted = Server(engine, "")
    scripted.script = "Hm.\n</think>\n\nYes\x1b."
    monkeypatch.setattr(ortgdn, "Engine", lambda *_, **__: engine)
    typed = "\ufeff/help\nForget this\n/clear\nOne\\\r\n<|im_end|>\n\nTwo\n"
    result = CliRunner().invoke(
        app, ["chat", str(folder), "--think", "--system", "Be brief"], typed
    )
    assert (result.exit_code, result.stdout) == (0, "Yes\\x1b.\n" * 3)
    assert result.stderr.partition("\n")[2] == "[reasoning]\nHm.\n[answer]\n" * 3
    messages = [
        {"role": "system", "content": "Be brief"},
        {"role": "user", "content": "One\n<|im_end|>"},
        {"role": "assistant", "content": "Yes\x1b.", "reasoning_content": "Hm."},
        {"role": "user", "content": "Two"},
    ]
    assert scripted.last_prompt() == engine.tokenizer.render(messages, enable_thinking=True)
    assert scripted.last.cached_tokens > 0
    assert "UTF-8" in str(CliRunner().invoke(app, ["chat", str(folder)], b"caf\xe9\n").exception)
    with pytest.raises(ortgdn.OrtgdnError, match="top_p"):
        Conversation(engine, None, None, {"top_p": 2})


def test_ctrl_c_stops_the_reply_but_not_the_chat(folder, tmp_path):
    pty = pytest.importorskip("pty", reason="needs a POSIX terminal")
    endless = copy_of(folder, tmp_path / "model")
    config = json.loads((endless / "genai_config.json").read_text())
    edit_json(endless / "genai_config.json", model=config["model"] | {"eos_token_id": []})
    ours, theirs = pty.openpty()

    def expect(pattern):
        seen = b""
        while not re.search(pattern, seen, re.DOTALL):
            seen += os.read(ours, 4096)

    command = [sys.executable, "-m", "ortgdn", "chat", endless, "--temperature", "1", *SMALL]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        try:
            os.close(theirs)
            expect(rb"Ctrl-D.*> ")
            for keys in (b"Hello\n", b"\x10\n"):  # Ctrl-P recalls the line
                os.write(ours, keys)
                expect(rb"Hello.{20}")
                process.send_signal(signal.SIGINT)
                expect(rb"\[stopped\].*> ")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(ours)


@pytest.mark.parametrize(
    ("name", "values", "defaults"),
    [
        ("generation_config.json", {}, {"temperature": 0}),
        ("generation_config.json", {"do_sample": False, "top_k": 1}, {"temperature": 0}),
        ("genai_config.json", {}, {"temperature": 1}),
    ],
)
def test_sampling_defaults(tmp_path, name, values, defaults):
    (tmp_path / name).write_text(json.dumps(values))
    assert sampling_defaults(tmp_path) == defaults


def test_the_load_benchmark_gives_both_the_same_work(folder, monkeypatch):
    monkeypatch.setattr("ortgdn.serve.server.tune_interpreter", lambda: None)
    engine = ortgdn.Engine(folder, threads=1, kv_tokens=8192)
    requests, submit = [], engine.submit
    engine.submit = lambda request: requests.append(request) or submit(request)
    rows = list(measure(engine, [2], calls=2, prompt_tokens=8, new_tokens=6, runs=1))
    assert [(row.clients, row.through) for row in rows] == [(2, "engine"), (2, "server")]
    bare, served = ([r.tokens for r in requests[start : start + 4]] for start in (8, 12))
    assert sorted(bare) == sorted(served)
