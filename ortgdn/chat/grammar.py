"""The grammar of a constrained reply, in llguidance's dialect of Lark.

It spells the text that `ReplyParser` reads, so the two agree on where each part ends. It allows
all that a schema does, as the templates write it, and sometimes more: `Check` has the last word.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ortgdn.chat.arguments import Parameters
from ortgdn.chat.patterns import ANY_TEXT, bare_string, loosened, regex
from ortgdn.chat.scanner import NAME
from ortgdn.chat.schemas import (
    Schema,
    alternatives,
    listed_values,
    properties_of,
    required_of,
    rewritten,
    schema_of,
    type_of,
    types_of,
    unenforceable,
)
from ortgdn.chat.values import VALUE_END
from ortgdn.errors import OrtgdnError

_MOST_GRAMMAR_BYTES = 2 * 2**20
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""With free white space, a model can write it for ever."""
_JSON_OPTIONS |= {"lenient": True, "coerce_one_of": True}
_MOST_FLAGS = 64
"""The bits of a rule's parameter."""
_ENDS_EARLY = f"{ANY_TEXT}\n</parameter>(?:\n<{ANY_TEXT})?"
"""A value in which, with its own end after it, the parser would find an earlier one."""
_WORDS: dict[str, list[bool | None]] = {"null": [None], "boolean": [True, False]}


@dataclass(frozen=True)
class Body:
    """What a call must hold."""

    schema: Schema
    """Modernised."""
    lark: str | None = None
    """The grammar of its only parameter's text."""


ANY_BODY = Body({"additionalProperties": True})


def reply_grammar(
    calls: Mapping[str, Body | None],
    content: Schema | None,
    *,
    tagged: bool,
    forced: bool,
    reasoning: bool = False,
    other_calls: bool = False,
    parallel_calls: bool = True,
) -> str:
    """The reply makes `calls`, or unless that is `forced`, is JSON by `content` or free text.

    In free text, a call whose body is None is free too, as with `other_calls` are those of any
    other name. `tagged` chooses between the two ways to write a call.
    """
    rules = _TaggedCalls() if tagged else _JsonCalls()
    free, answers = not forced and content is None, []
    bodies = [rules.call(name, body) for name, body in calls.items()]
    if free:
        bodies += [rules.other_call(calls)] * other_calls
        opening = rf"<tool_call>[ \t\r\n]*{re.escape(rules.OPENER)}"
        text = rules.terminal(_without(opening))
        answers.append(
            f"({rules.terminal(f'{text} {regex(opening)}')} ({' | '.join(bodies)}))* {text}"
        )
    elif bodies:
        call, opening = rules.rule(" | ".join(bodies)), f"<tool_call>\n{rules.OPENER}"
        more = json.dumps("\n" + opening)
        answers.append(f"{json.dumps(opening)} {call}" + f" ({more} {call})*" * parallel_calls)
    if content is not None and not forced:
        answers.append(rules.json(rewritten(content, loosened)))
    start = f"({' | '.join(answers)})"
    if reasoning:
        thought = rules.terminal(_without("</think>"))
        closer = json.dumps("</think>" if free else "</think>\n\n")
        start = f"{rules.terminal(f'{thought} {closer}')} {start}"
        if bodies:  # the model may call without closing its reasoning
            called = regex(f"{ANY_TEXT}<tool_call>{ANY_TEXT}</tool_call>")
            start += f" | {thought if free else rules.terminal(f'{thought} & {called}')}"
    return "\n".join([f"start: {start}", *rules.lines])


class _Rules:
    OPENER: str
    """With which a call starts inside `<tool_call>`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._names: dict[str, str] = {}
        self._bytes = 0

    def rule(self, body: str) -> str:
        """Defines a symbol, and gives its name, as do `terminal` and `json`."""
        return self._define("rule", body)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _JSON_OPTIONS})}")

    def _define(self, kind: str, body: str, parameter: str = "") -> str:
        """In `body`, SELF is the symbol itself if that takes a `parameter`."""
        if (key := kind + body) not in self._names:
            self._bytes += len(body)
            if self._bytes > _MOST_GRAMMAR_BYTES:
                raise OrtgdnError("the schemas are too complex: use fewer references")
            name = self._names[key] = f"{kind}_{len(self.lines)}"
            body = body.replace("SELF", name) if parameter else body
            self.lines.append(f"{name}{parameter}: {body}")
        return self._names[key]


class _JsonCalls(_Rules):
    OPENER = "{"

    def call(self, name: str, body: Body | None) -> str:
        opening = _literal(f'"name": "{name}"')
        if body is None:
            return opening
        if body.lark:
            raise OrtgdnError(f"this model calls in JSON, so {name} cannot have a Lark grammar")
        schema = rewritten(body.schema, loosened)
        if not any(map(_takes_any, Parameters(schema).variants)):
            schema["additionalProperties"] = False
        arguments = self.json({"type": "object"} | schema)
        return f'{opening} ", \\"arguments\\": " {arguments} "}}\\n</tool_call>"'

    def other_call(self, names: Mapping[str, object]) -> str:
        others = _but('/[^"]*/', list(names))
        return self.terminal(f'"\\"name\\": \\"" {others} "\\""')


class _TaggedCalls(_Rules):
    """Each piece takes the `<` of the next tag with it, since the lexer never goes back."""

    OPENER = "<function="

    def call(self, name: str, body: Body | None) -> str:
        opening = _literal(f"{name}>")
        if body is None:
            return opening
        parameters = Parameters(rewritten(body.schema, loosened))
        variants = [
            self._arguments(each, parameters.root, body.lark) for each in parameters.variants
        ]
        if not variants:
            raise unenforceable(f"the parameters of {name} allow no object")
        return f'{opening} "\\n<" ({" | ".join(variants)})'

    def other_call(self, names: Mapping[str, object]) -> str:
        others = _but(r"/[^>\s]*/", list(names))
        return self.terminal(f'{others} ">"')

    def _arguments(self, variant: Schema, root: Schema, lark: str | None) -> str:
        """In any order. The rule's parameter has a bit for each that has been written."""
        required = list(dict.fromkeys(required_of(variant)))
        names = list(dict.fromkeys([*required, *properties_of(variant)]))
        done = f" %if is_ones([0:{min(len(required), _MOST_FLAGS)}])" if required else ""
        choices = [f'"/function>\\n</tool_call>"{done}']
        for bit, name in enumerate(names):
            if not re.fullmatch(NAME, name):
                raise unenforceable(f"a tag cannot hold the parameter name {name!r}")
            if lark:
                value: str | None = self.rule(f"%lark {{\n{lark}\n}}") + " " + _literal(VALUE_END)
            else:
                value = self._value(schema_of(variant, name), root)
            if value:
                tag = _literal(f"parameter={name}>\n")
                rest = (
                    f"SELF::set_bit({bit}) %if bit_clear({bit})" if bit < _MOST_FLAGS else "SELF::_"
                )
                choices.append(f"{self.rule(f'{tag} {value}')} {rest}")
            elif name in required:
                raise unenforceable(f"the parameter {name} is required, but allows no value")
        if _takes_others(variant) and (value := self._value(schema_of(variant, None), root)):
            tag = self.terminal(f'"parameter=" {_but(regex(NAME), ["", *names])} ">\\n"')
            choices.append(f"{tag} {value} SELF::_")
        if len(choices) == 1:
            return choices[0]
        return self._define("rule", " | ".join(choices), "::_") + "::0"

    def _value(self, schema: Any, root: Schema) -> str | None:
        """With its end. None if the schema allows no value."""
        texts, in_json = [], set()
        for each in alternatives(schema, root):
            types, values = types_of(each), listed_values(each)
            if values is None:
                values = [word for kind in types & _WORDS.keys() for word in _WORDS[kind]]
                texts += [bare_string(each)] * ("string" in types)
                in_json |= types - {"string", *_WORDS}
            texts += [
                _literal(text) for v in values if type_of(v) in types for text in _spellings(v)
            ]
        end, choices = _literal(VALUE_END), []
        if texts:
            spellings = " | ".join(sorted(set(texts)))
            choices.append(self.terminal(f"(({spellings}) & ~{regex(_ENDS_EARLY)}) {end}"))
        if in_json and bare_string({}) not in texts:
            whole: Schema = {"allOf": [rewritten(schema, _rebased), {"type": sorted(in_json)}]}
            if '"$ref"' in json.dumps(whole):
                whole["$defs"] = {"root": rewritten(root, _rebased)}
            choices.append(f"{self.json(whole)} {end}")
        return f"({' | '.join(choices)})" if choices else None


def _takes_others(variant: Schema) -> bool:
    """Whether it asks for parameters that it does not list. Saying nothing asks for none."""
    unlisted = "type" in variant and "properties" not in variant
    return (
        variant.get("additionalProperties", unlisted) is not False or "patternProperties" in variant
    )


def _takes_any(variant: Schema) -> bool:
    return bool(properties_of(variant) or required_of(variant)) or _takes_others(variant)


def _spellings(value: Any) -> list[str]:
    if isinstance(value, str):
        return [value]
    python = [str(value)] * (value is None or isinstance(value, bool))  # in Qwen3.5's template
    return [json.dumps(value, ensure_ascii=False), *python]


def _rebased(schema: Schema) -> Schema:
    """With its reference leading into the definition `root`."""
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        schema["$ref"] = "#/$defs/root" + reference[1:]
    return schema


def _literal(text: str) -> str:
    return json.dumps(text)


def _but(terminal: str, texts: Sequence[str]) -> str:
    return f"({terminal} & ~({' | '.join(map(_literal, texts))}))"


def _without(pattern: str) -> str:
    return f"{regex(ANY_TEXT)} & ~{regex(ANY_TEXT + pattern + ANY_TEXT)}"
