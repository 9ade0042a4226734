"""Two replicas on a local Ray."""

import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import httpx
import openai
import pytest

from ortgdn.serve.server import listen
from support.engines import alone
from support.serving import metrics_of, wait_until

pytest.importorskip("ray.serve")


@pytest.fixture
def url(folder):
    with listen("127.0.0.1", 0) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as scratch:  # short, since it holds Unix sockets
        command = [sys.executable, Path(__file__).with_name("ray_cluster.py")]
        with subprocess.Popen(
            [*command, folder, str(port), scratch], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        ) as cluster:
            assert b"ready\n" in cluster.stdout
            yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize(
    ("given", "cpus"), [({}, 12), ({"replicas": 5}, 2), ({"threads": 3}, 3), ({"gpus": 1}, 1)]
)
def test_a_replica_asks_for_the_cores_that_it_uses(given, cpus, folder, monkeypatch):
    from ortgdn.serve import replicas

    monkeypatch.setattr(replicas.machine, "cores", lambda: 12)
    monkeypatch.setattr(replicas.serve, "deployment", deployment := mock.Mock())
    replicas.build({"folder": str(folder), "api_key": "hidden", **given})
    [arguments] = deployment.return_value.bind.call_args.args
    assert deployment.call_args.kwargs["ray_actor_options"]["num_cpus"] == arguments.threads == cpus
    assert arguments.api_key.get_secret_value() == "hidden"
    assert "hidden" not in repr(arguments)


def test_a_conversation_stays_on_one_of_two_replicas(url, folder):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
    expected, replicas = alone(folder), set()

    def ask(prompt, headers, **options):
        extra = {"ignore_eos": True, "return_token_ids": True}
        return client.completions.create(
            model="m", prompt=prompt, extra_headers=headers, extra_body=extra, **options
        )

    def metrics(headers):
        assert httpx.get(f"{url}/v1/models", headers=headers, timeout=60).status_code == 401
        headers = headers | {"Authorization": "Bearer key"}
        return metrics_of(httpx.get(f"{url}/metrics", headers=headers, timeout=60))

    for session in range(20):
        headers, prompt = {"x-session-id": f"session {session}"}, [session] * 20
        for turn in range(3):
            reply = ask(prompt, headers, max_tokens=2)
            assert (reply.usage.prompt_tokens_details.cached_tokens > 0) == (turn > 0)
            prompt += reply.choices[0].token_ids
        replicas.add(metrics(headers)["ortgdn_generated_tokens_created"])
    assert len(replicas) == 2

    streamed = [
        t for c in ask("Hi", headers, max_tokens=20, stream=True) for t in c.choices[0].token_ids
    ]
    assert streamed == expected("Hi", max_new_tokens=20, stop_tokens=())
    with ask("Hi", headers, stream=True) as stream:
        next(stream)
    wait_until(lambda: metrics(headers).get("ortgdn_requests_total:abort") == 1)
    with pytest.raises(openai.BadRequestError, match="prompt"):
        ask([], headers)
