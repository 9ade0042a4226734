"""The reply parser, on what models write when no grammar holds them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortgdn.chat.arguments import Parameters
from ortgdn.chat.parser import ReplyFormat, ReplyParser

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"$ref": "#/$defs/code"},
}
TOOLS = {"f": Parameters({"properties": PROPERTIES, "$defs": {"code": {"enum": ["1", "2"]}}})}


def _parse(pieces, finish="stop", **form):
    parser = ReplyParser(ReplyFormat(**{"tools": TOOLS} | form))
    deltas = [*(parser.feed(piece) for piece in pieces), parser.feed("", finish)]
    calls = []
    for call in (call for delta in deltas for call in delta.calls):
        if call.name is not None:
            calls.append([call.name, ""])
        calls[call.index][1] += call.arguments
    return "".join(d.reasoning for d in deltas), "".join(d.content for d in deltas), calls


def _read(text, **options):
    whole = _parse([text], **options)
    assert _parse(text, **options) == whole
    return whole


def _call(**arguments):
    tags = "".join(f"<parameter={k}>\n{v}\n</parameter>\n" for k, v in arguments.items())
    return f"<tool_call>\n<function=f>\n{tags}</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("name", "written", "value"),
    [
        ("text", "007", "007"),
        ("text", "true", "true"),
        ("text", '{"a": 1}', '{"a": 1}'),
        ("text", "", ""),
        ("text", '\n  "é"\\\n', '\n  "é"\\\n'),
        ("text", "a\n</parameter>\nb</tool_call>", "a\n</parameter>\nb</tool_call>"),
        ("count", " 12", 12),
        ("count", "twelve", "twelve"),
        ("count", "NaN", "NaN"),
        ("flag", "True", True),
        ("maybe", "None", None),
        ("maybe", "5", "5"),
        ("code", "1", "1"),
        ("unknown", "[1]", [1]),
        ("unknown", "Oslo", "Oslo"),
    ],
)
def test_the_schema_gives_an_argument_its_type(name, written, value):
    _, _, [(_, arguments)] = _read(_call(**{name: written}))
    assert arguments == json.dumps({name: value}, ensure_ascii=False)


@pytest.mark.parametrize(
    "text",
    [
        " plain\n",
        "a < b <tool",
        "Use <tool_call> tags. ",
        "<tool_call>{no}</tool_call>",
        "a<think>",
    ],
)
def test_other_text_is_content(text):
    assert _read(text) == ("", text, [])


def test_reasoning():
    assert _read("a\n\nb\n</think>\n\n c", reasoning=True) == ("a\n\nb", " c", [])
    assert _read("<think>\na\n</think>\n\nb</think>") == ("a", "b</think>", [])
    assert _read(f"{_call()}</thi", reasoning=True, finish="length") == (f"{_call()}</thi", "", [])


def test_calls():
    assert _read(f"So:\n\n{_call()}\n{_call(count=1)}\n") == (
        "",
        "So:",
        [["f", "{}"], ["f", '{"count": 1}']],
    )
    assert _read(_call() + _call(count=1), parallel_calls=False)[2] == [["f", "{}"]]
    assert _read(_call(), tools={}) == ("", _call(), [])
    inline = "<tool_call><function=f><parameter=count>1</parameter></function></tool_call>"
    assert _read(inline) == ("", "", [["f", '{"count": 1}']])
    as_json = '<tool_call>\n{"name": "f", "arguments": {"text": "</tool_call>"}}\n</tool_call>'
    assert _read(as_json) == ("", "", [["f", '{"text": "</tool_call>"}']])


def test_a_call_that_is_cut_short_is_not_json():
    text = _call(text="abc", count=123)
    for end in range(text.index("<parameter"), text.index("</function>") + 10):
        _, _, [(_, arguments)] = _read(text[:end], finish="length")
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)


def test_a_string_streams():
    parser = ReplyParser(ReplyFormat(tools=TOOLS))
    [call] = parser.feed("<tool_call>\n<function=f>\n<parameter=text>\nfirst line\n").calls
    assert (call.name, call.arguments) == ("f", '{"text": "first line')


_FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>"),
    *("<parameter=text>", "<parameter=count>", "</parameter>", '{"name": "f"}', _call(text="x")),
    *("<tool_call>\n<function=f>\n", "\n", " ", "<", ">", "1", "{"),
]


@settings(max_examples=400, deadline=None)
@given(st.lists(st.sampled_from(_FRAGMENTS), max_size=16), st.booleans(), st.booleans())
def test_where_the_text_is_cut_never_matters(fragments, reasoning, constrained):
    form = {"reasoning": reasoning, "constrained": constrained}
    assert _parse(fragments, **form) == _read("".join(fragments), **form)
