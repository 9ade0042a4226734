"""The reply parser, on what models write when no grammar holds them."""

import functools
import itertools
import json
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortgdn.chat.arguments import Parameters
from ortgdn.chat.parser import ReplyFormat, ReplyParser
from support.serving import TEXT, call, record

PROPERTIES = {
    "text": {"type": "string"},
    "count": {"type": "integer"},
    "flag": {"type": "boolean"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "code": {"$ref": "#/$defs/code"},
    "list": {"type": "array"},
    "either": {"type": ["string", "integer"]},
    "listed": {"enum": [1, "2"]},
    "deep": {"allOf": [{"$ref": "#/$defs/a~1%C3%A9"}]},
    "loop": {"$ref": "#/properties/loop"},
}
DEFINITIONS = {"code": {"enum": ["1", "2"]}, "a/é": {"oneOf": [{"$ref": "#/properties/text"}]}}
BY_POST = record(via={"const": "post"}, to=TEXT)
TOOLS = {
    "f": Parameters({"properties": PROPERTIES, "$defs": DEFINITIONS}),
    "send": Parameters({"oneOf": [BY_POST, record(via={"const": "hand"}, to={"type": "integer"})]}),
}


def _parse(pieces, finish="stop", **form):
    parser = ReplyParser(ReplyFormat(**{"tools": TOOLS} | form))
    deltas = [*(parser.feed(piece) for piece in pieces), parser.feed("", finish)]
    calls = []
    for part in (part for delta in deltas for part in delta.calls):
        if part.name is not None:
            calls.append([part.name, ""])
        calls[part.index][1] += part.arguments
    return "".join(d.reasoning for d in deltas), "".join(d.content for d in deltas), calls


def _read(text, **options):
    whole = _parse([text], **options)
    assert _parse(text, **options) == whole
    return whole


_call = functools.partial(call, "f")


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
        ("list", "['a', None]", ["a", None]),
        ("list", '["\\ud83d"]', ["\ufffd"]),
        ("list", "[1e999]", "[1e999]"),
        ("either", "5", 5),
        ("either", "1.5", "1.5"),
        ("listed", "2", "2"),
        ("deep", "5", "5"),
        ("loop", "5", 5),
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
        f"So:\n```xml\n{_call()}\n```\nNot sent.",
        f"Like this: ```\n{_call(count=1)}\n```",
        f"1. ~~~\n{_call()}\n~~~",
        f"````md\n```\n{_call()}\n```\n{_call()}\n````",
        f"Write `{_call()}`.",
        "So:\n\n" + textwrap.indent(_call(), "    "),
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


@pytest.mark.parametrize("before", ["```\na\n```\n", "```\na\n```", "Use ``` or `a`.\n", "So."])
def test_a_call_after_code_is_a_call(before):
    assert _read(before + _call()) == ("", before.strip(), [["f", "{}"]])


def test_a_call_in_reasoning_is_real_only_if_that_is_never_closed():
    assert _read(f"Hm.\n\n{_call()}", reasoning=True) == ("Hm.", "", [["f", "{}"]])
    draft = f"Perhaps\n{_call(count=1)}\nNo."
    assert _read(f"{draft}\n</think>\n\n{_call()}", reasoning=True) == (draft, "", [["f", "{}"]])
    for shown in (f"```\n{_call()}\n```", "I might use <function=f> here."):
        assert _read(shown, reasoning=True) == (shown, "", [])


def test_words_around_calls_stay_apart():
    _, content, calls = _read(f"One\n\n{_call()}two\n{_call()}\nthree")
    assert (content, len(calls)) == ("One\n\ntwo\n\nthree", 2)


_TWO_CALLS = f"{_call(text='a', count=1)}\n{_call(count=2, text='b')}".split("\n")
_CLOSERS = [index for index, line in enumerate(_TWO_CALLS) if line.startswith("</")]
_BOTH = [["f", '{"text": "a", "count": 1}'], ["f", '{"count": 2, "text": "b"}']]


def test_any_closing_tags_may_be_missing():
    for count in range(len(_CLOSERS) + 1):
        for missing in itertools.combinations(_CLOSERS, count):
            text = "\n".join(line for index, line in enumerate(_TWO_CALLS) if index not in missing)
            assert _read(text) == ("", "", _BOTH), text


@pytest.mark.parametrize("stray", ["</parameter>", "</function>", "</invoke>"])
def test_a_stray_closing_tag_changes_nothing(stray):
    for index in _CLOSERS:
        text = "\n".join([*_TWO_CALLS[: index + 1], stray, *_TWO_CALLS[index + 1 :]])
        assert _read(text) == ("", "", _BOTH), text


def test_a_call_may_lack_its_wrapper():
    assert _read("\n".join(line for line in _TWO_CALLS if "tool_call" not in line))[2] == _BOTH


@pytest.mark.parametrize(
    "text",
    [
        'ENDS = ["</parameter>", "</function>", "</tool_call>"]  # and <parameter=x>',
        f"Call it so:\n{_call(text='a', count=1)}\nand wait.",
        _call(text="a"),
        "A <function=f><parameter=count>1</parameter></function> in a line",
        '<invoke>\n<parameter name="a">\nb\n</parameter>\n</invoke>',
        "<parameter>\na\n</parameter>",
        "a\n</function>\n</tool_call>\nb",
        "\n\t a\r\n  \n\n",
    ],
)
def test_a_value_may_hold_the_formats_own_tags(text):
    _, content, [(_, arguments), _] = _read(f"{_call(text=text, count=1)}\n{_call()}")
    assert (content, json.loads(arguments)) == ("", {"text": text, "count": 1})


def test_a_later_argument_chooses_among_a_union_of_parameters():
    for via, to in (("post", "5"), ("hand", 5)):
        [(_, arguments)] = _read(call("send", to=5, via=via))[2]
        assert arguments == json.dumps({"to": to, "via": via})


def test_an_empty_number_is_left_out():
    assert _read(_call(count="", flag="true"))[2] == [["f", '{"flag": true}']]


def test_slips_in_json_calls():
    first, broken = '<tool_call>\n{"name": "f", "arguments": "{\\"a\\": 1}"}\n', "<tool_call>{no"
    second = '<tool_call>\n{"name": "f", "arguments": {"a": "\\ud83d"}}'
    calls = [["f", '{"a": 1}'], ["f", '{"a": "\ufffd"}']]
    assert _read(first + second) == ("", "", calls)
    assert _read(f"{broken}\n{second}") == ("", broken, calls[1:])


def test_a_call_that_is_cut_short_is_not_json():
    text = _call(text="abc", count=123)
    for end in range(text.index("<parameter"), text.index("</function>") + 10):
        _, _, [(_, arguments)] = _read(text[:end], finish="length")
        with pytest.raises(json.JSONDecodeError):
            json.loads(arguments)


def test_a_string_streams():
    parser = ReplyParser(ReplyFormat(tools=TOOLS))
    [part] = parser.feed("<tool_call>\n<function=f>\n<parameter=text>\nfirst line\n").calls
    assert (part.name, part.arguments) == ("f", '{"text": "first line')


_FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "<function=f>", "</function>"),
    *("<parameter=text>", "<parameter=count>", "</parameter>", '{"name": "f"}', _call(text="x")),
    *("<tool_call>\n<function=f>\n", "<function=send>", "\n</parameter>\n", "</invoke>"),
    *("\n", "\n", " ", "    ", "<", ">", "1", "{", "`", "```", "~~~", "é", '"'),
]


@settings(max_examples=600, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(_FRAGMENTS), max_size=20), st.randoms(use_true_random=True))
def test_any_split_of_any_reply_parses_as_the_whole(fragments, random):
    text, finish = "".join(fragments), random.choice(["stop", "length"])
    spelled = random.choice([set(), {"f"}])
    form = {"reasoning": random.random() < 0.5, "spelled": spelled, "finish": finish}
    cuts = sorted(random.choices(range(len(text) + 1), k=random.randint(1, 8)))
    pieces = [text[start:end] for start, end in itertools.pairwise([0, *cuts, len(text)])]
    whole = _read(text, **form)
    assert _parse(pieces, **form) == _parse(fragments, **form) == whole
    if finish == "stop" and not spelled:
        assert all(isinstance(json.loads(arguments), dict) for _, arguments in whole[2])
