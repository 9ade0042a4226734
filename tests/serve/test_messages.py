"""The Messages API, through the `anthropic` package."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import Message, RawMessageStreamEvent

from support.serving import HELLO, TEXT, call, events_of, record, serve

WEATHER = {"name": "weather", "input_schema": record(city=TEXT)}
CALLS = f"Hm.\n</think>\n\nWait.\n\n{call('weather', city='Oslo')}\n{call('weather', city=7)}"


@pytest.fixture
def client(server):
    with anthropic.Anthropic(base_url=server.url, api_key="key", max_retries=0) as client:
        yield client


def _ask(client, messages=HELLO, **options):
    return client.messages.create(model="m", messages=messages, **{"max_tokens": 500} | options)


def _streamed(client, messages=HELLO, **options):
    with client.messages.stream(
        model="m", messages=messages, **{"max_tokens": 500} | options
    ) as stream:
        return stream.get_final_message()


@pytest.mark.parametrize("ask", [_ask, _streamed])
@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_loop_of_two_rounds(server, client, ask, display):
    server.script = [
        CALLS,
        "So.\n</think>\n\n" + call("weather", city="Riga"),
        "Ah.\n</think>\n\nSun.",
    ]
    options = {"tools": [WEATHER], "thinking": {"type": "adaptive", "display": display}}
    messages, before = [{"role": "user", "content": f"Weather, {display}?"}], ""
    for turn, kinds in enumerate([["text", "tool_use", "tool_use"], ["tool_use"], ["text"]]):
        texts = (f"x-anthropic-billing-header: {turn}", "Be brief.", "Be kind.")
        options["system"] = [{"type": "text", "text": text} for text in texts]
        counted = client.messages.count_tokens(model="m", messages=messages, **options)
        message = ask(client, messages, **options)
        assert [block.type for block in message.content] == ["thinking", *kinds]
        assert bool(message.content[0].thinking) == (display != "omitted")
        assert message.stop_reason == ("tool_use" if "tool_use" in kinds else "end_turn")
        assert server.last_prompt().startswith(before)
        usage = message.usage
        assert usage.cache_read_input_tokens >= len(before) / 2
        assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
        assert usage.output_tokens == len(server.last.new_tokens)
        before = server.engine.tokenizer.decode(server.last.tokens)
        results = [
            {
                "type": "tool_result",
                "tool_use_id": b.id,
                "content": b.input["city"],
                "is_error": b.input["city"] == "7",
            }
            for b in reversed(message.content)
            if b.type == "tool_use"
        ]
        messages += [
            {"role": "assistant", "content": message.content},
            {"role": "user", "content": results},
        ]
    assert message.content[1].text == "Sun."
    assert "tool\nOslo<|im_end|>\n<|im_start|>tool\nError: 7" in server.last_prompt()
    assert "system\nBe brief.\nBe kind.<|im_end|>" in server.last_prompt()


def test_events_fit_the_published_types(server):
    server.script = CALLS
    body = {
        "messages": HELLO,
        "max_tokens": 500,
        "tools": [WEATHER],
        "thinking": {"type": "adaptive"},
    }
    Message.model_validate(server.http.post("/v1/messages", json=body).json(), strict=True)
    events = events_of(server.http.post("/v1/messages", json=body | {"stream": True}))
    adapter = pydantic.TypeAdapter(RawMessageStreamEvent)
    kinds = [adapter.validate_python(event).type for event in events]
    assert [kind for kind in kinds if kind != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 4,
        "message_delta",
        "message_stop",
    ]


@pytest.mark.parametrize("ask", [_ask, _streamed])
def test_stop_reasons(server, client, ask):
    server.script = "one two three"
    message = ask(client, stop_sequences=["x", " t"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "one",
        "stop_sequence",
        " t",
    )
    assert ask(client, max_tokens=2).stop_reason == "max_tokens"
    full = [{"role": "user", "content": "a" * 4065}]
    assert ask(client, full).stop_reason == "model_context_window_exceeded"


def test_a_last_message_of_the_assistant_is_continued(server, client):
    server.script = " upon"
    assert (
        _ask(client, [*HELLO, {"role": "assistant", "content": "Once"}]).content[0].text == " upon"
    )
    assert server.last_prompt().endswith("</think>\n\nOnce")


def test_a_budget_a_format_and_a_named_tool(server, client):
    letter = {"logit_bias": {server.engine.tokenizer.encode("a")[0]: 100}}
    thinking = {"type": "enabled", "budget_tokens": 4}
    config = {"format": {"type": "json_schema", "schema": {"const": [1]}}}
    thought, text = _ask(client, thinking=thinking, output_config=config, extra_body=letter).content
    assert (thought.thinking, text.text) == ("aaaa", "[1]")
    tools = [WEATHER, {"name": "pick", "input_schema": record(n={"const": 1})}]
    [use] = _ask(client, tools=tools, tool_choice={"type": "tool", "name": "pick"}).content
    assert (use.name, use.input) == ("pick", {"n": 1})


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_tokens": None}, "max_tokens"),
        (
            {"messages": [{"role": "user", "content": "a" * 5000}]},
            r"prompt is too long: \d+ tokens > 4095 maximum",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, "image"),
        (
            {"messages": [{"role": "user", "content": [{"type": "tool_result"}]}]},
            "content.0.tool_use_id",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search_20250305"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        (
            {"context_management": {"edits": [{"type": "clear_tool_uses_20250919"}]}},
            "context_management",
        ),
        ({"response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_a_refusal_names_its_cause(client, fields, words):
    with pytest.raises(anthropic.BadRequestError, match=words) as refusal:
        _ask(client, extra_body=fields)
    assert refusal.value.body["type"] == "error"
    assert refusal.value.body["error"]["type"] == "invalid_request_error"


def test_a_tools_examples_reach_the_model_whatever_their_numbers(server):
    tools = [WEATHER | {"input_examples": [{"city": 777}]}]
    body = json.dumps({"messages": HELLO, "max_tokens": 1, "tools": tools})
    server.http.post("/v1/messages", content=body.replace("777", "1e999")).raise_for_status()
    assert "Examples of input" in server.last_prompt()


def test_a_failure_in_a_stream_is_raised(server, client):
    server.script = "No call."
    with pytest.raises(anthropic.APIStatusError, match="no token is allowed"):
        _streamed(client, tools=[WEATHER], tool_choice={"type": "any"})


def test_the_key(folder):
    with serve(folder, {"api_key": "key"}) as server:
        client = anthropic.Anthropic(base_url=server.url, api_key="key")
        assert [model.display_name for model in client.models.list()] == ["model"]
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            _ask(client.with_options(api_key="other"))
