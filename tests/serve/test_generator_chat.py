"""`Generator.chat`, which shares the server's conversation code."""

import json

import pytest

import ortgdn
from support.serving import HELLO, TEXT, Server, call, record, tool


@pytest.fixture(scope="module")
def generator(folder):
    return ortgdn.Generator(folder, threads=1, kv_tokens=8192)


def test_a_tool_loop(folder):
    generator = ortgdn.Generator(folder, threads=1, kv_tokens=8192)
    scripted, deltas = Server(generator.engine, ""), []
    scripted.script = ["Hm.\n</think>\n\n" + call("find", zip=123), "So.\n</think>\n\nKiel. And"]
    options = {"tools": [tool("find", record(zip=TEXT))], "reasoning_effort": "low"}
    first = generator.chat(HELLO, **options)
    [made] = first.tool_calls
    assert (first.reasoning, first.finish_reason) == ("Hm.", "tool_calls")
    assert (made.name, made.arguments) == ("find", {"zip": "123"})
    before = generator.tokenizer.decode(scripted.last.tokens)
    result = {"role": "tool", "tool_call_id": made.id, "content": "Kiel"}
    second = generator.chat(
        [*HELLO, first.message, result], stop=".", on_delta=deltas.append, **options
    )
    assert (second.reasoning, second.content, second.finish_reason) == ("So.", "Kiel", "stop")
    assert "".join(delta.content for delta in deltas) == "Kiel"
    assert scripted.last_prompt().startswith(before)
    assert second.cached_tokens > 0


def test_it_gives_the_servers_answer(generator, server):
    schema = record(n={"type": "integer", "minimum": 0, "maximum": 99}) | {
        "additionalProperties": False
    }
    answer = generator.chat(HELLO, schema=schema, temperature=1, seed=3)
    wanted = {"type": "json_schema", "json_schema": {"schema": schema}}
    assert (
        answer.content
        == server.chat(response_format=wanted, temperature=1, seed=3).choices[0].message.content
    )
    assert 0 <= json.loads(answer.content)["n"] <= 99


@pytest.mark.parametrize(
    ("messages", "options", "words"),
    [
        ("Hello", {}, "a list of messages"),
        ([], {}, "no messages"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "image"),
        (HELLO, {"tools": [len]}, "offer a function"),
        (HELLO, {"schema": int}, "JSON schema"),
        (HELLO, {"schema": {"enum": {"a"}}}, "only JSON"),
        (HELLO, {"schema": {"const": "\ud800"}}, "only JSON"),
        (HELLO, {"tools": [tool("f", record(a=str))]}, "parameters must hold only JSON"),
        (HELLO, {"chat_template_kwargs": "a"}, "chat_template_kwargs"),
        (HELLO, {"thinking_budget": 1, "max_new_tokens": None}, "max_new_tokens"),
        (HELLO, {"reasoning_effort": "some"}, "effort"),
    ],
)
def test_refusals(generator, messages, options, words):
    with pytest.raises(ortgdn.OrtgdnError, match=words):
        generator.chat(messages, **options)
