"""Real servers on loopback, and a random model that can be made to say what a test needs."""

import contextlib
import json
import time

import httpx
import numpy as np
import openai
from openai.lib.streaming.chat import ChatCompletionStreamState
from prometheus_client.parser import text_string_to_metric_families

import ortgdn
from ortgdn.serve.app import create_app
from ortgdn.serve.server import running
from support.checkpoints import edit_json, random_checkpoint, write_tokenizer
from support.engines import forcing

SPECIAL = ["<|im_start|>", "<|im_end|>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
END = 257
HELLO = [{"role": "user", "content": "Hello"}]
THINK = {"chat_template_kwargs": {"enable_thinking": True}}
TEXT = {"type": "string"}


def call(function, /, **arguments):
    """As the templates spell it."""
    tags = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function={function}>\n{tags}</function>\n</tool_call>"


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def tool(name, parameters, **fields):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **fields}}


def events_of(response):
    """Of a stream whose events are named as their data's `type`."""
    pairs = [event.split("\n") for event in response.text.split("\n\n") if event]
    events = [json.loads(data.removeprefix("data: ")) for _, data in pairs]
    assert [name for name, _ in pairs] == [f"event: {event['type']}" for event in events]
    return events


def chat_model(root, template):
    """Exports random weights, with a token for each byte and Qwen's control tokens."""
    source = random_checkpoint(root / "checkpoint", vocab_size=272, max_position_embeddings=4096)
    write_tokenizer(source, SPECIAL, TAGS)
    (source / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    (source / "generation_config.json").write_text(f'{{"eos_token_id": {END}}}')
    (source / "chat_template.jinja").write_text(template)
    edit_json(source / "config.json", eos_token_id=END)
    ortgdn.export(source, root / "model", device="cpu")
    return root / "model"


class Server:
    def __init__(self, engine, url):
        self.engine, self.url = engine, url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key="key", max_retries=0)
        self.http = httpx.Client(base_url=url, timeout=60)
        self.script = None
        """If set, the reply: the model may choose no other token, and a grammar must allow it.

        A list has one for each request in turn.
        """
        self.last = None
        submit = engine.submit

        def scripted(request):
            script = self.script.pop(0) if isinstance(self.script, list) else self.script
            if script is not None:
                tokens = [*engine.tokenizer.encode(script), END]
                request.token_mask = _only(tokens, request.token_mask, engine.folder.vocab_size)
            self.last = request
            return submit(request)

        engine.submit = scripted

    def chat(self, messages=HELLO, **options):
        return self.client.chat.completions.create(model="m", messages=messages, **options)

    def streamed_chat(self, messages=HELLO, **options):
        """The stream, as the `openai` package puts it together."""
        state = ChatCompletionStreamState()
        for chunk in self.chat(messages, stream=True, **options):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    def complete(self, prompt="Hello", **options):
        return self.client.completions.create(model="m", prompt=prompt, **options)

    def metrics(self):
        return metrics_of(self.http.get("/metrics"))

    def last_prompt(self):
        return self.engine.tokenizer.decode(self.last.tokens[: self.last.prompt_length])


@contextlib.contextmanager
def serve(folder, app=None, **options):
    engine = ortgdn.Engine(folder, **{"threads": 1, "kv_tokens": 16384} | options)
    with running(create_app(engine, **app or {})) as url:
        server = Server(engine, url)
        with server.client, server.http:
            server.http.get("/health").raise_for_status()
            yield server


def metrics_of(response):
    """By name, which a colon joins to any label."""
    samples = [
        s for family in text_string_to_metric_families(response.text) for s in family.samples
    ]
    return {":".join([s.name, *s.labels.values()]): s.value for s in samples}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def _only(tokens, grammar, vocab_size):
    forced = forcing(tokens, vocab_size)
    return (lambda reply: forced(reply) & grammar(reply).view(np.int32)) if grammar else forced
