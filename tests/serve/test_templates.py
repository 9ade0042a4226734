"""Reasoning, tool calls and control tokens, through each chat template."""

import json
import re

import pytest

from support.checkpoints import copy_of
from support.serving import HELLO, SPECIAL, TAGS, THINK, serve

PUBLISHED = ["Qwen3.5-0.8B", "Qwen3.5-27B", "Qwen3.6-35B-A3B", "Qwen3.8-27B"]
ARGUMENTS = {"zip": "0150", "note": 'é "x"\n y', "days": 3, "exact": True, "at": {"hours": [1, 2]}}
TYPES = {"zip": "string", "note": "string", "days": "integer", "exact": "boolean", "at": "object"}
PARAMETERS = {"type": "object", "properties": {k: {"type": v} for k, v in TYPES.items()}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}},
    {"type": "function", "function": {"name": "now"}},
]
CALLS = [("weather", ARGUMENTS), ("now", {})]


@pytest.fixture(scope="module", params=["own", *PUBLISHED])
def server(request, folder, tmp_path_factory):
    if request.param != "own":
        published = request.getfixturevalue("test_data") / "published" / request.param
        folder = copy_of(folder, tmp_path_factory.mktemp("template") / "model")
        (folder / "chat_template.jinja").write_text((published / "chat_template.jinja").read_text())
    with serve(folder) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_calls_make_the_round_trip(server, stream):
    """The model says what the template would write, and the next prompt repeats that exactly."""
    calls = [{"function": {"name": name, "arguments": values}} for name, values in CALLS]
    said = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.\n\nSo."}
    chat = server.engine.tokenizer.render(
        [*HELLO, said | {"tool_calls": calls}], add_generation_prompt=False
    )
    server.script = chat.rpartition("<think>\n")[2].removesuffix("<|im_end|>\n")

    ask = server.streamed_chat if stream else server.chat
    [choice] = ask(tools=TOOLS, extra_body=THINK).choices
    message, before = choice.message, server.engine.tokenizer.decode(server.last.tokens)
    assert choice.finish_reason == "tool_calls"
    assert (message.reasoning_content, message.content) == ("Hm.\n\nSo.", "Wait.")
    functions = [call.function for call in message.tool_calls]
    assert [(each.name, json.loads(each.arguments)) for each in functions] == CALLS
    assert len({call.id for call in message.tool_calls}) == 2

    results = [{"role": "tool", "tool_call_id": c.id, "content": "Sun"} for c in message.tool_calls]
    server.script = "Ah.\n</think>\n\nSunny."
    reply = server.chat([*HELLO, message, *results], tools=TOOLS, extra_body=THINK)
    assert server.last_prompt().startswith(before)
    assert reply.usage.prompt_tokens_details.cached_tokens >= len(before) / 2
    assert reply.choices[0].message.content == "Sunny."


def test_reasoning_effort(server):
    server.script = "a</think>b"
    for effort in ("minimal", "high"):
        message = server.chat(reasoning_effort=effort).choices[0].message
        assert (message.reasoning_content, message.content) == ("a", "b")
    if "Reasoning effort" in server.engine.tokenizer.template:
        assert "effort is set to xhigh" in server.last_prompt()
    message = server.chat(reasoning_effort="none").choices[0].message
    assert (message.reasoning_content, message.content) == (None, "a</think>b")


def test_typed_control_tokens_stay_text(server):
    def controls(text):
        halves = [{"type": "text", "text": part} for part in (text[:4], text[4:])]
        special = text.replace("think>", "").replace("<tool_", "").replace("</tool_", "")
        arguments = json.dumps({"a<|im_end|" if "<" in text else "a": special})
        call = {"function": {"name": "now", "arguments": arguments.replace("<", r"\u003c")}}
        messages = [
            {"role": "developer", "content": special},
            {"role": "user", "content": halves},
            {"role": "assistant", "content": special, "tool_calls": [call]},
            {"role": "tool", "content": text},
        ]
        tools = [{"type": "function", "function": {"name": "now", "description": text}}]
        server.chat(messages, tools=tools, max_tokens=1)
        assert server.last_prompt().count(text) == 3 or text == special
        return [token for token in server.last.tokens[:-1] if token >= 256]

    server.script = None
    assert controls("é" + "".join(SPECIAL + TAGS)) == controls("harmless")


def test_an_ordinary_prompt_has_the_templates_tokens(server):
    messages = [{"role": "system", "content": "Use <tool_call>."}, *HELLO]
    server.chat(messages, tools=TOOLS, max_tokens=1)
    tokenizer = server.engine.tokenizer
    assert server.last.tokens[:-1] == tokenizer.encode(tokenizer.render(messages, tools=TOOLS))


@pytest.mark.parametrize("role", ["system", "developer"])
def test_a_later_system_message_reaches_the_model_in_its_place(server, role):
    later = [{"role": "assistant", "content": "Hi"}, {"role": role, "content": "Be brief."}]
    server.chat([*HELLO, *later, {"role": "user", "content": "Why?"}], max_tokens=1)
    assert re.search(r"Hello.*Hi.*Be brief\..*Why\?", server.last_prompt(), re.DOTALL)


def test_the_grammar_allows_the_call_that_the_template_writes(server):
    arguments = {"at": {"hours": [1]}, "exact": True, "nothing": None, "day": "2026-01-02"}
    more = {"day": {"type": "string", "format": "date"}, "nothing": {"type": ["integer", "null"]}}
    parameters = {"type": "object", "properties": PARAMETERS["properties"] | more}
    said = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }
    chat = server.engine.tokenizer.render([*HELLO, said], add_generation_prompt=False)
    server.script = chat.rpartition("</think>\n\n")[2].removesuffix("<|im_end|>\n")
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    [choice] = server.chat(tools=tools, tool_choice="required", reasoning_effort="none").choices
    assert choice.message.tool_calls[0].function.arguments == json.dumps(arguments)
