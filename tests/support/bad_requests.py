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


def _strict(words, parameters):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters, "strict": True}}
    return _chat(words, tools=[tool])


def _too_large(case):
    """With a number that only infinity can hold in the place of each 777."""
    path, body, *rest = case
    return path, body.replace(b"777", b"1e999"), *rest


def _response(words, status=400, **fields):
    return "/v1/responses", json.dumps({"input": "a"} | fields).encode(), status, words


_CALLS = {"role": "assistant", "tool_calls": [{"id": i, "function": {"name": "f"}} for i in "ab"]}
_FOREIGN = {"guided_grammar": "a", "regex": "a", "json_schema": {"type": "object"}, "images": ["a"]}
_FOREIGN |= {"allowed_token_ids": [5], "bad_words": ["a"], "typical_p": 0.5, "think": False}
_FOREIGN |= {"prompt_logprobs": 0, "do_sample": False, "verbosity": "low", "system": "a"}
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
    _chat("name its function", messages=[*HELLO, {"role": "assistant", "tool_calls": [{}]}]),
    _chat(
        "tool_call_id 'c'",
        messages=[*HELLO, _CALLS, {"role": "tool", "tool_call_id": "c", "content": ""}],
    ),
    _chat("messages.0: images", messages=[HELLO[0] | {"images": ["a"]}]),
    *(_chat(f"{name} is not supported", **{name: value}) for name, value in _FOREIGN.items()),
    _said("prompt is too long", "a" * 4096),
    _chat("min_tokens", min_tokens=3, max_tokens=2),
    _chat("drop min_tokens", min_tokens=3, response_format={"type": "json_object"}),
    _chat("type custom", tools=[{"type": "custom", "custom": {"name": "f"}}]),
    _chat("same name", tools=[{"function": {"name": "f"}}] * 2),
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
    _schema("cannot be enforced", {"not": {"$ref": "other.json"}}),
    _schema("cannot be enforced", {"$ref": "#/$defs/missing"}),
    _schema("cannot be enforced", {"type": "integer", "minimum": 2, "maximum": 1}),
    _schema("limit is 131072", {"enum": ["a" * 2**17]}),
    _strict("no object", {"type": "string"}),
    _strict("parameter name", {"properties": {"a>b": {}}}),
    _strict("cannot be enforced", {"required": "a"}),
    _strict("whole numbers", {"properties": {"a": {"type": "string", "maxLength": "5"}}}),
    _too_large(_strict("whole numbers", {"properties": {"a": {"minLength": -777}}})),
    _strict("cannot be enforced", {"properties": {"a": 5}}),
    _completion("prompt", prompt=None),
    _completion("empty", prompt=""),
    _completion("prompt", prompt=[1, "a"]),
    _completion("prompt", prompt=[-1]),
    _completion("prompt", prompt=[10**30]),
    _completion("limit of 64", prompt=["a"] * 9, n=8),
    _completion("suffix", suffix="b"),
    _completion("best_of", best_of=2),
    _completion("only with echo", max_tokens=0),
    _completion("tools is not supported", tools=[{"name": "f"}]),
    _completion("limit is 1048576", prompt=[1] * 1000, n=64, echo=True, logprobs=20),
    _response("input is missing", input=None),
    _response("no URL", input=[{"role": "user", "content": [{"type": "input_image"}]}]),
    _response("web_search", tools=[{"type": "web_search"}]),
    _response("computer_call", input=[{"type": "computer_call", "call_id": "a"}]),
    _response("input.0.call_id", input=[{"type": "function_call_output", "output": ""}]),
    _response("previous_response_id", previous_response_id="resp_1"),
    _response("not found", 404, input=[{"type": "item_reference", "id": "msg_1"}]),
    _response("background", background=True),
    _response("top_logprobs", top_logprobs=2),
    _response("max_tokens", max_tokens=2),
    _response("text.verbosity", text={"verbosity": "low"}),
    _response("truncation", input="a" * 5000, truncation="auto"),
    _response("tool_choice", tool_choice={"type": "web_search"}),
    ("/tokenize", b"{}", 400, "prompt or messages"),
    ("/detokenize", b'{"tokens": [9999]}', 400, "vocabulary"),
]
