"""What a grammar lets a model write, and how that is read. No model runs."""

import datetime
import decimal
import enum
import json
import pathlib
import uuid
from typing import Literal

import pydantic
import pytest
import tokenizers

import ortgdn
from ortgdn.chat.assistant import Assistant, Chat
from ortgdn.chat.tools import Tool, Toolbox
from ortgdn.engine.request import Update
from support.checkpoints import copy_of
from support.serving import END, HELLO, SPECIAL, TAGS, TEXT, call, record, tool

WHOLE = {"type": "integer"}
READ = tool("read", record(path=TEXT) | {"properties": {"path": TEXT, "lines": WHOLE}}, strict=True)
LAX = tool("lax", record(a={"$ref": "#/nowhere"}))


@pytest.fixture(scope="module")
def write(folder, tmp_path_factory):
    """Gives the reply to a text, or None if the grammar forbids it.

    The tokenizer normalises, and has its tags marked special, as some fine-tunes do.
    """
    folder = copy_of(folder, tmp_path_factory.mktemp("grammar") / "model")
    plain = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend = tokenizers.Tokenizer(plain.model)
    backend.pre_tokenizer, backend.decoder = plain.pre_tokenizer, plain.decoder
    plain = tokenizers.Tokenizer.from_str(backend.to_str())
    backend.normalizer = tokenizers.normalizers.NFC()
    backend.add_special_tokens(SPECIAL + TAGS)
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>"}')
    plain.add_tokens([*(f"unused {index}" for index in range(len(SPECIAL))), *TAGS[:4]])
    assistant = Assistant(ortgdn.Engine(folder, threads=1, kv_tokens=4096))

    def write(text, tools=(), choice="auto", schema=None, effort=None):
        toolbox = Toolbox.chosen([*map(Tool.of, tools)], choice)
        [reply] = assistant.replies(Chat(HELLO, toolbox, schema, effort=effort))
        written = []
        for token in [*plain.encode(text).ids, END]:
            if not int(reply.request.token_mask(written)[token // 32]) >> token % 32 & 1:
                return None
            written.append(token)
        reply.add([Update(reply.request, written, text, [], "stop")])
        return reply

    return write


def _arguments(reply):
    assert reply.error is None
    return [json.loads(part.arguments) for part in reply.whole().calls]


@pytest.mark.parametrize(
    ("schema", "text", "value", "wrong"),
    [
        (TEXT | {"format": "date"}, "2026-01-02", "2026-01-02", "2026-02-31"),
        (TEXT | {"format": "email"}, "a.b@c.org", "a.b@c.org", "a"),
        (TEXT | {"format": "starts_with", "pattern": "^ab"}, "abc", "abc", "cab"),
        (TEXT | {"pattern": r"^[\w-.]+$"}, "a-b.c", "a-b.c", "é"),
        (TEXT | {"pattern": r"\d/"}, "a1/b", "a1/b", "a/b"),
        (TEXT | {"pattern": r"^(?!\.)(?!.*\.\.)[a-z.]+$"}, "a.b", "a.b", "1"),
        (TEXT | {"minLength": 2, "maxLength": 3}, "éé", "éé", "éééé"),
        (TEXT | {"nullable": True, "minLength": 9}, "null", None, "a"),
        ({"enum": ["k\u2126", "<|im_end|>"]}, "k\u2126", "k\u2126", "k\u03a9"),
        ({"enum": ["<|im_end|>"]}, "<|im_end|>", "<|im_end|>", "<"),
        ({"enum": ("1", (2,))}, "1", "1", "3"),
        ({"anyOf": [{"const": "auto"}, WHOLE]}, "5", 5, "a"),
        ({"type": ["boolean", "null"]}, "True", True, "1"),
        (WHOLE | {"minimum": 1, "exclusiveMinimum": True}, "2", 2, "1"),
        ({"type": "array", "items": [TEXT, WHOLE]}, '["a", 1]', ["a", 1], "[1]"),
        (
            {"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE},
            '{"é": 1}',
            {"é": 1},
            "[]",
        ),
        ({"$ref": "#/$defs/Größe[int]"}, "[1]", [1], "1"),
    ],
)
def test_a_value_is_written_as_the_template_writes_it(write, schema, text, value, wrong):
    parameters = record(é=schema) | {"$defs": {"Größe[int]": {"type": "array"}}}
    tools = [tool("f", parameters, strict=True)]
    assert _arguments(write(call("f", é=text), tools)) == [{"é": value}]
    refused = write(call("f", é=wrong), tools)
    assert refused is None or refused.error
    content = json.dumps({"é": value}, ensure_ascii=False)
    assert write(content, schema=parameters).finish_reason == "stop"


class Colour(enum.Enum):
    RED = "röd"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    kittens: list["Cat"] = []


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


class Everything(pydantic.BaseModel):
    pet: Cat | Dog = pydantic.Field(discriminator="kind")
    title: pathlib.Path
    key: uuid.UUID
    price: decimal.Decimal
    when: datetime.datetime
    wait: datetime.timedelta
    link: pydantic.HttpUrl
    data: bytes
    tags: set[str]
    pair: tuple[int, str]
    counts: dict[Colour, int]
    either: int | str | None


def test_a_pydantic_model_is_taken(write):
    given = {
        "pet": {"kind": "cat", "kittens": [{"kind": "cat"}]},
        "title": "a/b",
        "key": uuid.UUID(int=5),
    }
    given |= {
        "price": "1.50",
        "when": "2026-01-02T03:04:05Z",
        "wait": 90,
        "link": "http://a.test/b",
    }
    given |= {"data": b"a", "tags": ["a"], "pair": [1, "a"], "counts": {"röd": 1}, "either": "a"}
    model, schema = Everything(**given), Everything.model_json_schema()
    values = model.model_dump(mode="json")
    assert write(json.dumps(values, ensure_ascii=False), schema=schema).finish_reason == "stop"
    texts = {
        k: v if isinstance(v, str) else json.dumps(v, ensure_ascii=False) for k, v in values.items()
    }
    [arguments] = _arguments(write(call("f", **texts), [tool("f", schema, strict=True)]))
    assert Everything(**arguments) == model


def test_what_no_grammar_can_enforce_is_checked_at_the_end(write):
    unique = {"type": "array", "uniqueItems": True}
    assert write("[1, 2]", schema=unique).error is None
    assert "uniqueItems" in write("[1, 1]", schema=unique).error
    assert (
        "uniqueItems"
        in write(call("f", a="[1, 1]"), [tool("f", record(a=unique), strict=True)]).error
    )


def test_parameters_come_once_each_in_any_order(write):
    assert _arguments(write(call("read", lines=1, path="a"), [READ])) == [{"lines": 1, "path": "a"}]
    twice = call("read", path="a", lines=1).replace("lines", "path")
    for text in (call("read", lines=1), call("read", path="a", other=1), twice):
        assert write(text, [READ]) is None


def test_unions_and_free_parameters(write):
    union = [tool("f", {"oneOf": [record(zip=TEXT), record(at=WHOLE)]})]
    assert _arguments(write(call("f", zip=5), union, "required")) == [{"zip": "5"}]
    assert write(call("f", zip=5, at=5), union, "required") is None
    free = [tool("f", {"type": "object", "additionalProperties": WHOLE})]
    assert _arguments(write(call("f", a=1, b=2), free, "required")) == [{"a": 1, "b": 2}]
    assert write(call("f", a="x"), free, "required") is None


def test_only_strict_tools_are_constrained(write):
    slip = call("lax", b="x").replace("</parameter>\n", "")
    reply = write(f"Use `<tool_call>`.\n{slip}\nand {call('read', path='a')}\nDone.", [READ, LAX])
    assert _arguments(reply) == [{"b": "x"}, {"path": "a"}]
    assert reply.whole().content.split() == ["Use", "`<tool_call>`.", "and", "Done."]
    assert _arguments(write(call("lax", b="x"), [READ, LAX], "required")) == [{"b": "x"}]
    shown = f"```\n{call('example')}\n```"
    assert write(shown, [READ]).whole().content == shown


def test_a_subset_of_tools(write):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [LAX]}}
    assert _arguments(write(call("lax"), [READ, LAX], choice)) == [{}]
    assert write(call("read", path="a"), [READ, LAX], choice) is None


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_reasoning_is_free_and_may_end_in_a_call(write, choice):
    draft, real = call("read", lines="N"), call("read", path="a")
    for text in (f"{draft}\n</think>\n\n{real}", f"Hm.\n{real}"):
        assert _arguments(write(text, [READ], choice, effort="low")) == [{"path": "a"}]
    assert "breaks its schema" in write(draft, [READ], choice, effort="low").error


def test_a_string_may_hold_closing_tags(write):
    text = 'a\n</parameter>\nb ["</parameter>", "</function>"]\n</tool_call>\n'
    assert _arguments(write(call("read", path=text), [READ])) == [{"path": text}]


@pytest.mark.parametrize(("length", "most"), [(8192, 8192), (30_000, 10**6)])
def test_a_long_string_under_its_max_length(write, length, most):
    tools, text = [tool("f", record(a=TEXT | {"maxLength": most}), strict=True)], "a" * length
    assert _arguments(write(call("f", a=text), tools)) == [{"a": text}]
