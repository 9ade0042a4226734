"""A random model writes nonsense, so whatever validates here is the grammar's doing."""

import json

import jsonschema
import openai
import pytest

from support.checkpoints import copy_of
from support.serving import END, call, serve, tool

SHORT = {"type": "string", "maxLength": 5}
PROPERTIES = {
    "name": SHORT | {"minLength": 2},
    "unit": {"$ref": "#/$defs/unit"},
    "age": {"type": "integer", "minimum": -3, "maximum": 120},
    "code": {"type": "string", "pattern": "^[0-9]{3}$"},
    "maybe": {"anyOf": [SHORT, {"type": "null"}]},
    "mixed": {"enum": [1, "1", None, "true"]},
    "tags": {"type": "array", "items": {"$ref": "#/$defs/unit"}, "maxItems": 2},
    "again": {"$ref": "#/properties/age"},
    "mode": {"type": ["string", "null"], "enum": ["None", 5]},
    "flag": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": PROPERTIES,
    "required": ["name", "age", "code", "mixed", "mode"],
    "additionalProperties": False,
    "$defs": {"unit": {"type": "string", "enum": ["°C", "5", 'a"b']}},
}
NOTHING = {"type": "object", "properties": {}, "additionalProperties": False}
FORMAT = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}}
SCHEMAS = {"save": SCHEMA, "now": NOTHING}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
RANDOM = {"temperature": 1.0, "seed": 0, "n": 8, "logit_bias": {END: 10}}
THINK_END = 259


@pytest.fixture(scope="module")
def json_server(folder, tmp_path_factory):
    """Its model writes calls as JSON."""
    template = copy_of(folder, tmp_path_factory.mktemp("json") / "model") / "chat_template.jinja"
    template.write_text(template.read_text().replace("<function=", ""))
    with serve(template.parent) as server:
        yield server


def _valid_calls(reply):
    names = []
    for choice in reply.choices:
        assert choice.finish_reason == "tool_calls"
        assert not choice.message.content
        functions = [each.function for each in choice.message.tool_calls]
        for function in functions:
            jsonschema.validate(json.loads(function.arguments), SCHEMAS[function.name])
        names.append([function.name for function in functions])
    return names


@pytest.mark.parametrize("effort", ["none", "low"])
def test_content_follows_the_schema(server, effort):
    options = RANDOM | {"logit_bias": {END: 10, THINK_END: 3}, "reasoning_effort": effort}
    for ask in (server.chat, server.streamed_chat):
        messages = [choice.message for choice in ask(response_format=FORMAT, **options).choices]
        for message in messages:
            jsonschema.validate(json.loads(message.content), SCHEMA)
        assert len({message.content for message in messages}) == 8
        assert any(getattr(m, "reasoning_content", None) for m in messages) == (effort == "low")


def test_a_completion_follows_the_schema(server):
    for choice in server.complete(extra_body={"response_format": FORMAT}, **RANDOM).choices:
        jsonschema.validate(json.loads(choice.text), SCHEMA)


def test_any_object(server):
    server.script = '{"a": ["<tool_call>", "</think>"]}'
    options = {"response_format": {"type": "json_object"}, "tools": TOOLS}
    assert server.chat(**options).choices[0].message.content == server.script
    server.script = call("now")
    assert _valid_calls(server.chat(**options)) == [["now"]]
    server.script = "[]"
    with pytest.raises(openai.APIStatusError, match="no token is allowed"):
        server.chat(**options)


@pytest.mark.parametrize("tagged", [True, False])
def test_forced_calls_follow_their_schemas(server, json_server, tagged):
    server, json_server.script = server if tagged else json_server, None
    names = _valid_calls(server.chat(tools=TOOLS, tool_choice="required", **RANDOM))
    assert {name for each in names for name in each} == {"save", "now"}
    assert ("<function=" in server.last.text) == tagged
    named = {"type": "function", "function": {"name": "save"}}
    reply = server.streamed_chat(tools=TOOLS, tool_choice=named, **RANDOM | {"logit_bias": {}})
    assert _valid_calls(reply) == [["save"]] * 8


def test_a_strict_tool_is_constrained_once_it_is_called(server):
    tools = [tool(name, schema, strict=True) for name, schema in SCHEMAS.items()]
    server.script = "No <tool> is needed."
    assert server.chat(tools=tools).choices[0].message.content == server.script
    server.script = f"{call('now')}\n{call('now')}"
    assert _valid_calls(server.chat(tools=tools)) == [["now", "now"]]
    server.script = f"Well.\n\n{call('save')}"
    with pytest.raises(openai.APIStatusError, match="no token is allowed"):
        server.chat(tools=tools)


def test_only_strict_tools_are_constrained_in_json_calls_too(json_server):
    server, tools = json_server, [TOOLS[0], tool("now", None, strict=True)]
    form = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
    server.script = f"So.\n{form % ('save', '{ }')}\n{form % ('now', '{}')}\nDone."
    message = server.chat(tools=tools).choices[0].message
    assert [each.function.name for each in message.tool_calls] == ["save", "now"]
    assert message.content == "So.\n\nDone."
    server.script = form % ("now", '{"a": 1}')
    with pytest.raises(openai.APIStatusError, match="no token is allowed"):
        server.chat(tools=tools)


def test_a_reply_that_breaks_what_no_grammar_enforces_is_an_error(server):
    unique = {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}
    server.script = "[1, 1]"
    for ask in (server.chat, server.streamed_chat):
        with pytest.raises(openai.APIError, match="uniqueItems"):
            ask(response_format=unique)


def test_tool_choice_none_hides_the_tools(server):
    server.chat(tools=TOOLS, tool_choice="none", max_tokens=1)
    assert "save" not in server.last_prompt()
