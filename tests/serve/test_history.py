"""Conversations as clients send them back."""

import pytest

from ortgdn.chat.history import template_messages
from support.serving import HELLO, TEXT, call, record, tool


def _calls(*ids, arguments="{}"):
    calls = [{"id": key, "function": {"name": "f", "arguments": arguments}} for key in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def _result(key, text):
    return {"role": "tool", "tool_call_id": key, "content": text}


@pytest.mark.parametrize(
    ("messages", "texts"),
    [
        ([_calls("a", "b", "c"), _result("c", "C"), _result("a", "A"), _result("b", "B")], "-ABC"),
        ([_calls("a", "b"), _result("b", "B"), *HELLO, _result("a", "A")], "-ABH"),
        ([_calls("a", "b"), _result("b", "B")], "--B"),
        (
            [
                _calls("a", "b"),
                _result("a", "A"),
                _calls("c"),
                _result("c", "C"),
                _result("b", "B"),
            ],
            "-AB-C",
        ),
        (
            [
                _calls("a", "b"),
                _result("a", "A"),
                _calls("b", "a"),
                _result("a", "D"),
                _result("b", "C"),
            ],
            "-A-CD",
        ),
        ([_calls("a", "a"), _result("a", "A"), _result("a", "B")], "-AB"),
        ([_calls("a", "b"), _result("a", "A"), _result("a", "More"), _result("b", "B")], "-AB"),
        ([_calls("a", "b"), _result(None, "A"), _result(None, "B")], "-AB"),
        ([_calls("a"), _result("other", "A")], "-A"),
    ],
)
def test_results_follow_their_calls(messages, texts):
    ordered = template_messages(messages, later_system=False)
    assert "".join(message["content"][:1] or "-" for message in ordered) == texts


@pytest.mark.parametrize(("later_system", "role"), [(True, "system"), (False, "user")])
def test_system_and_developer_messages(later_system, role):
    system, developer = ({"role": name, "content": name} for name in ("system", "developer"))
    assert template_messages([system, developer, *HELLO, developer], later_system=later_system) == [
        {"role": "system", "content": "system\n\ndeveloper"},
        *HELLO,
        {"role": role, "content": "developer"},
    ]


@pytest.mark.parametrize("text", ["no JSON", "[1]", '{"a": NaN}'])
def test_any_arguments_reach_the_model(text):
    [message] = template_messages([_calls("a", arguments=text)], later_system=False)
    assert message["tool_calls"][0]["function"]["arguments"] == {"arguments": text}


@pytest.mark.parametrize("limit", [15, 36, 43, 65, 77, 92])
def test_a_call_that_was_cut_short_can_be_sent_back(server, limit):
    tools = [tool("f", record(text=TEXT, count={"type": "integer"}))]
    server.script = call("f", text='a "b" \\ c', count=123)
    [choice] = server.chat(tools=tools, max_tokens=limit).choices
    assert choice.finish_reason == "length"
    result = _result(choice.message.tool_calls[0].id, "Bad JSON.")
    server.chat([*HELLO, choice.message, result], tools=tools, max_tokens=1)
    assert "<function=f>" in server.last_prompt()
    assert "<parameter=arguments>" not in server.last_prompt()
