"""The Responses API, through the `openai` package and the Agents SDK."""

import asyncio

import agents
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from support.serving import TEXT, call, events_of, record, serve

WEATHER = {"type": "function", "name": "weather", "parameters": record(city=TEXT), "strict": False}
LOW = {"effort": "low"}
CALLS = f"Hm.\n</think>\n\nWait.\n\n{call('weather', city='Oslo')}\n{call('weather', city='Kiel')}"


def _ask(server, text="Hello", **options):
    return server.client.responses.create(model="m", input=text, **options)


def _streamed(server, text, **options):
    with server.client.responses.stream(model="m", input=text, **options) as stream:
        return stream.get_final_response()


def _results(response):
    calls = [item for item in response.output if item.type == "function_call"]
    return [
        {"type": "function_call_output", "call_id": item.call_id, "output": item.arguments[10:14]}
        for item in reversed(calls)
    ]


@pytest.mark.parametrize("ask", [_ask, _streamed])
@pytest.mark.parametrize("history", ["items", "references", "previous", "sealed"])
def test_a_tool_loop_of_two_rounds(server, ask, history):
    server.script = [
        CALLS,
        "So.\n</think>\n\n" + call("weather", city="Riga"),
        "Ah.\n</think>\n\nSun.",
    ]
    options = {"tools": [WEATHER], "reasoning": LOW, "instructions": "Be brief."}
    options["include"] = ["reasoning.encrypted_content"]
    items, before = [{"role": "user", "content": f"Weather, by {history}?"}], ""
    for kinds in (["message", "function_call", "function_call"], ["function_call"], ["message"]):
        response = ask(server, items, **options)
        assert [item.type for item in response.output] == ["reasoning", *kinds]
        assert server.last_prompt().startswith(before)
        assert response.usage.input_tokens_details.cached_tokens >= len(before) / 2
        before = server.engine.tokenizer.decode(server.last.tokens)
        said = [item.model_dump(exclude_none=True) for item in response.output]
        if history == "previous":
            items, said, options["previous_response_id"] = [], [], response.id
        elif history == "references":
            said = [{"type": "item_reference", "id": item["id"]} for item in said]
        elif history == "sealed":
            del said[0]["content"]
        items = items + said + _results(response)
    assert (response.output_text, response.status) == ("Sun.", "completed")
    assert response.usage.output_tokens_details.reasoning_tokens == 3
    assert "tool\nOslo<|im_end|>\n<|im_start|>tool\nKiel" in server.last_prompt()
    assert server.last_prompt().count("Be brief.") == 1


def test_the_agents_sdk_runs_a_streamed_tool_loop(server):
    class Forecast(pydantic.BaseModel):
        sunny: bool

    asked = []

    @agents.function_tool
    def weather(city: str) -> str:
        asked.append(city)
        return f"Sun in {city}"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            provider = agents.OpenAIProvider(openai_client=client)
            agent = agents.Agent("forecaster", model="m", tools=[weather], output_type=Forecast)
            config = agents.RunConfig(model_provider=provider)
            result = agents.Runner.run_streamed(agent, "Weather?", run_config=config)
            events = [event async for event in result.stream_events()]
        return result.final_output, [getattr(event, "name", None) for event in events]

    agents.set_tracing_disabled(True)
    server.script = [call("weather", city="Oslo"), call("weather", city=7), '{"sunny": true}']
    output, names = asyncio.run(run())
    assert (output, asked, names.count("tool_output")) == (Forecast(sunny=True), ["Oslo", "7"], 2)
    assert "Sun in Oslo" in server.last_prompt()


@pytest.mark.parametrize("summary", [None, "auto"])
def test_events_fit_the_published_types(server, summary):
    server.script = f"{CALLS}\n{call('shell', input='ls')}\nDone."
    tools = [WEATHER, {"type": "custom", "name": "shell"}]
    body = {"input": "a", "tools": tools, "reasoning": LOW | {"summary": summary}}
    whole = Response.model_validate(
        server.http.post("/v1/responses", json=body).json(), strict=True
    )
    events = events_of(server.http.post("/v1/responses", json=body | {"stream": True}))
    adapter = pydantic.TypeAdapter(ResponseStreamEvent)
    for number, event in enumerate(events):
        assert adapter.validate_python(event).sequence_number == number
    assert (events[0]["type"], events[-1]["type"]) == ("response.created", "response.completed")
    items = events[-1]["response"]["output"]
    assert items == [event["item"] for event in events if event["type"].endswith("item.done")]
    texts = [
        "".join(e.get("delta", "") for e in events if e.get("item_id") == i["id"]) for i in items
    ]
    assert texts == ["Hm.", "Wait.", '{"city": "Oslo"}', '{"city": "Kiel"}', "ls", "\n\nDone."]
    assert [item.type for item in whole.output] == [item["type"] for item in items]
    assert (whole.output[0].summary if summary else whole.output[0].content)[0].text == "Hm."


def test_structured_output(server):
    class Count(pydantic.BaseModel):
        tugs: int = pydantic.Field(ge=1, le=9)

    response = server.client.responses.parse(model="m", input="How many?", text_format=Count)
    assert isinstance(response.output_parsed, Count)


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [("regex", r"\+[a-z]+\n"), ("lark", 'start: "+" /[a-z]+/ LF\n%import common.LF')],
)
def test_a_custom_tool_follows_its_grammar_and_comes_back(server, syntax, definition):
    grammar = {"type": "grammar", "syntax": syntax, "definition": definition}
    patch = {"type": "custom", "name": "patch", "format": grammar}
    tools = [{"type": "namespace", "name": "files", "description": "Files.", "tools": [patch]}]
    server.script = call("files.patch", input="+a\n")
    response = _ask(server, tools=tools)
    [item] = response.output
    assert (item.type, item.namespace, item.name, item.input) == (
        "custom_tool_call",
        "files",
        "patch",
        "+a\n",
    )
    result = {"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Patched."}
    _ask(server, [item.model_dump(), result], tools=tools, max_output_tokens=1)
    assert server.script in server.last_prompt()
    server.script = call("files.patch", input="-a\n")
    with pytest.raises(openai.APIError, match="no token is allowed"):
        _streamed(server, "a", tools=tools)


def test_a_response_that_is_cut_short_says_so_and_can_be_continued(server):
    server.script = call("weather", city="Oslo")
    response = _ask(server, tools=[WEATHER], max_output_tokens=40)
    assert (response.status, response.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (response.output[0].status, response.output[0].arguments) == (
        "incomplete",
        '{"city": "Os',
    )
    _ask(server, _results(response), previous_response_id=response.id, max_output_tokens=1)
    assert "<parameter=city>\nOs\n" in server.last_prompt()


def test_the_store_is_bounded_and_forgets_on_request(folder):
    with serve(folder, {"store_bytes": 12_000}) as server:
        server.script, responses = "Yes.", server.client.responses

        def is_kept(response):
            return server.http.get(f"/v1/responses/{response.id}").is_success

        assert not is_kept(_ask(server, store=False))
        first, *_, last = (_ask(server, "a" * 1000, instructions="Be brief.") for _ in range(8))
        assert not is_kept(first)
        assert responses.retrieve(last.id) == last
        _ask(server, previous_response_id=last.id)
        assert "Yes." in server.last_prompt()
        assert "Be brief." not in server.last_prompt()
        responses.delete(last.id)
        assert not is_kept(last)
        with pytest.raises(openai.BadRequestError) as refusal:
            _ask(server, previous_response_id=last.id)
        assert refusal.value.code == "previous_response_not_found"
