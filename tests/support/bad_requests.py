"""Requests that the server must refuse: path, body, status, and words of the message."""

import json

from support.serving import HELLO


def _chat(words, status=400, **fields):
    return "/v1/chat/completions", json.dumps({"messages": HELLO} | fields).encode(), status, words


def _completion(words, **fields):
    return "/v1/completions", json.dumps({"prompt": "a"} | fields).encode(), 400, words


def _said(words, content, status=400):
    return _chat(words, status, messages=[{"role": "user", "content": content}])


def _schema(words, schema):
    return _chat(words, response_format={"type": "json_schema", "json_schema": {"schema": schema}})


def _forced(words, parameters):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters}}
    return _chat(words, tools=[tool], tool_choice="required")


_CALL = {"function": {"name": "f", "arguments": '{"a": '}}
BAD_REQUESTS = [
    *(("/v1/completions", body, 400, "JSON") for body in (b"", b"{", b"[]", b"\xff", b"[" * 9999)),
    ("/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400, "JSON"),
    ("/v1/completions", b'{"prompt": "a", "repetition_penalty": 1e999}', 400, "repetition_penalty"),
    ("/v1/embeddings", b"{}", 404, "/v1/embeddings"),
    ("/v1/models", b"{}", 405, "POST"),
    _said("JSON", "\ud800"),
    _said("content is missing", None),
    _said("content", 5),
    _said("images", [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]),
    _said("has no text", [{"type": ["text"]}]),
    _said("context length of 4096", "a" * 5000),
    _said("over 4096 tokens", "<think> " * 30000),
    _said("limit of 4194304 bytes", "a" * 2**22, 413),
    _chat("messages", messages=[]),
    _chat("role", messages=[{"role": "<|im_end|>", "content": ""}]),
    _chat("JSON object", messages=[*HELLO, {"role": "assistant", "tool_calls": [_CALL]}]),
    _chat("n: ", n=0),
    _chat("64", n=65),
    _chat("max_tokens", max_tokens=0),
    _chat("temperature", temperature=-1),
    _chat("stop", stop=["a"] * 17),
    _chat("logit_bias", logit_bias={"9999": 1}),
    _chat("needs logprobs", top_logprobs=2),
    _chat("top_logprobs", logprobs=True, top_logprobs=21),
    _chat("tools", functions=[{"name": "f"}]),
    _chat("no tools", tool_choice="required"),
    _chat("not in tools", tool_choice={"type": "function", "function": {"name": "f"}}),
    _chat("tool_choice", tool_choice={"type": "allowed_tools"}),
    _chat("unknown effort", chat_template_kwargs={"reasoning_effort": "some"}),
    _chat("cannot set messages", chat_template_kwargs={"messages": []}),
    _chat("json_schema is missing", response_format={"type": "json_schema"}),
    _chat("must end", response_format={"type": "json_object"}, ignore_eos=True),
    _schema("cannot be enforced", {"type": "thing"}),
    _schema("uniqueItems", {"type": "array", "uniqueItems": True}),
    _schema("cannot be enforced", {"$ref": "#/$defs/missing"}),
    _schema("cannot be enforced", {"type": "integer", "minimum": 2, "maximum": 1}),
    _schema("limit is 131072", {"enum": ["a" * 2**17]}),
    _forced("oneOf", {"oneOf": [{}]}),
    _forced("list of names", {"required": "a"}),
    _forced("whole numbers", {"properties": {"a": {"type": "string", "maxLength": "5"}}}),
    _forced("cannot be enforced", {"properties": {"a": 5}}),
    _completion("prompt", prompt=None),
    _completion("empty", prompt=""),
    _completion("prompt", prompt=[1, "a"]),
    _completion("prompt", prompt=[-1]),
    _completion("prompt", prompt=[10**30]),
    _completion("limit of 64", prompt=["a"] * 9, n=8),
    _completion("suffix", suffix="b"),
    _completion("best_of", best_of=2),
    _completion("echo", echo=True, logprobs=0),
]
