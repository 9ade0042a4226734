"""The grammar of a constrained reply, in llguidance's dialect of Lark.

It spells the text that `ReplyParser` reads, so the two agree on where each part ends.
"""

import json
from typing import Any

from ortgdn.chat.arguments import Parameters, Schema
from ortgdn.chat.parser import ReplyFormat
from ortgdn.errors import OrtgdnError

MOST_SCHEMA_BYTES = 128 * 1024
_MOST_GRAMMAR_BYTES = 16 * MOST_SCHEMA_BYTES
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
"""With free white space, a model can write it for ever."""
_ACROSS_PARAMETERS = (
    *("$ref", "allOf", "anyOf", "oneOf", "not", "if", "enum", "const", "patternProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
    *("minProperties", "maxProperties"),
)
_VALUE_END = json.dumps("\n</parameter>\n")


def reply_grammar(form: ReplyFormat, content: Schema | None, *, forced: bool, tagged: bool) -> str:
    """The reply calls `form.tools`, or unless that is `forced`, is JSON by `content` or free text.

    `tagged` chooses between the two ways to write a call.
    """
    schemas = [content, *(parameters.root for parameters in form.tools.values())]
    if (size := len(json.dumps(schemas))) > MOST_SCHEMA_BYTES:
        raise OrtgdnError(f"the schemas have {size} bytes, and the limit is {MOST_SCHEMA_BYTES}")
    rules, replies = _Rules(), []
    opening = '"<tool_call>"'
    if content is not None and not forced:
        replies.append(rules.json(content))
    elif not forced:
        replies.append(text := rules.terminal(_without("<tool_call>")))
        opening = rules.terminal(f"{text} {opening}")
    if form.tools:
        spell = _tagged_call if tagged else _json_call
        call = rules.rule(" | ".join(spell(rules, *tool) for tool in form.tools.items()))
        more = f'("\\n<tool_call>" {call})*' if form.parallel_calls else ""
        replies.append(f"{opening} {call} {more}")
    thought = rules.terminal(f'({_without("</think>")}) "</think>\\n\\n"') if form.reasoning else ""
    return "\n".join([f"start: {thought} ({' | '.join(replies)})", *rules.lines])


class _Rules:
    """Each method defines a symbol, and gives its name."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._bytes = 0

    def rule(self, body: str) -> str:
        return self._define("rule", body)

    def terminal(self, body: str) -> str:
        return self._define("TERMINAL", body)

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {json.dumps(schema | {'x-guidance': _SPACING})}")

    def _define(self, kind: str, body: str) -> str:
        self._bytes += len(body)
        if self._bytes > _MOST_GRAMMAR_BYTES:
            raise OrtgdnError("the schemas are too complex: use fewer references")
        self.lines.append(f"{(name := f'{kind}_{len(self.lines)}')}: {body}")
        return name


def _json_call(rules: _Rules, name: str, parameters: Parameters) -> str:
    arguments = rules.json({"type": "object"} | parameters.root)
    opening = f'\n{{"name": "{name}", "arguments": '
    return f'{json.dumps(opening)} {arguments} "}}\\n</tool_call>"'


def _tagged_call(rules: _Rules, name: str, parameters: Parameters) -> str:
    for keyword in parameters.schema.keys() & _ACROSS_PARAMETERS:
        raise OrtgdnError(f"the parameters of {name} have {keyword} at their top: move it down")
    required = parameters.schema.get("required", [])
    if not isinstance(required, list) or not all(isinstance(key, str) for key in required):
        raise OrtgdnError(f"required, in the parameters of {name}, must be a list of names")
    parts = [json.dumps(f"\n<function={name}>\n")]
    for key in dict.fromkeys([*parameters.properties, *required]):
        if ">" in key:
            raise OrtgdnError(f"a parameter of {name} has > in its name: rename it")
        tag = json.dumps(f"<parameter={key}>\n")
        parts.append(f"({tag} {_value(rules, parameters, key)}){'' if key in required else '?'}")
    return " ".join([*parts, json.dumps("</function>\n</tool_call>")])


def _value(rules: _Rules, parameters: Parameters, name: str) -> str:
    if strings := parameters.bare_strings(name):
        choices = [*map(_bare_string, strings), *['"null"'] * ("null" in parameters.types(name))]
        # One terminal with its end, since the lexer never goes back.
        text = f"({' | '.join(choices)}) & {_without('</parameter>')}"
        return rules.terminal(f"({text}) {_VALUE_END}")
    schema = {"allOf": [_rebased(parameters.of(name))]}
    if '"$ref"' in json.dumps(schema):
        return f"{rules.json(schema | {'$defs': {'root': _rebased(parameters.root)}})} {_VALUE_END}"
    return f"{rules.json(schema)} {_VALUE_END}"


def _bare_string(schema: Schema) -> str:
    if "const" in schema:
        return json.dumps(schema["const"], ensure_ascii=False)
    if not all(type(schema.get(key, 0)) is int for key in ("minLength", "maxLength")):
        raise OrtgdnError("minLength and maxLength must be whole numbers")
    return f"/(?s:.{{{schema.get('minLength', 0)},{schema.get('maxLength', '')}}})/"


def _rebased(schema: Any) -> Any:
    """With its references leading into the definition `root`."""
    if isinstance(schema, list):
        return [_rebased(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _rebased(value) for key, value in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
        moved["$ref"] = "#/$defs/root" + reference[1:]
    return moved


def _without(tag: str) -> str:
    escaped = tag.replace("/", r"\/")
    return f"/(?s:.*)/ & ~/(?s:.*){escaped}(?s:.*)/"
