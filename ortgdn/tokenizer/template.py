"""Chat templates, with the tags, filters, globals and defaults that transformers gives them."""

import contextlib
import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn

import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from ortgdn.errors import OrtgdnError
from ortgdn.jsonfile import Settings, read_text

TEMPLATE_FILE = "chat_template.jinja"
OLD_TEMPLATE_FILE = "chat_template.json"
TOOL_TEMPLATE_FILE = "additional_chat_templates/tool_use.jinja"

Messages = Sequence[Mapping[str, Any]]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_TAKES_TEXT_ARGUMENTS = re.compile(r"arguments\W*\s+is\s+(not\s+)?string")
_CUT = "\ue000cut\ue000 "
"""Marks where a message that is to be continued ends. Its space shows if the template trims."""


def read_templates(folder: Path, settings: Settings) -> dict[str, str]:
    """By name: `default`, and perhaps `tool_use`. `settings` is `tokenizer_config.json`."""
    files = {"default": folder / TEMPLATE_FILE, "tool_use": folder / TOOL_TEMPLATE_FILE}
    if templates := {name: read_text(file) for name, file in files.items() if file.is_file()}:
        return templates
    if "chat_template" not in settings:
        settings = Settings.read(folder / OLD_TEMPLATE_FILE, optional=True)
    given = settings.values.get("chat_template", {})
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {str(entry.get("name")): entry.get("template") for entry in given}
    named = given if isinstance(given, dict) else {"default": given}
    if not all(isinstance(template, str) for template in named.values()):
        raise settings.invalid("chat_template", "a template or a list of named ones")
    return named


def render_chat(template: str, messages: Messages, variables: dict[str, Any]) -> str:
    continued = variables.get("continue_final_message", False)
    if continued and variables.get("add_generation_prompt"):
        raise OrtgdnError("continue_final_message leaves no place for add_generation_prompt")
    defaults = {"tools": None, "documents": None, "add_generation_prompt": not continued}
    try:
        chat = [_normalised(message, template) for message in messages]
        if continued:
            chat[-1] |= _cut(chat[-1], continued if isinstance(continued, str) else "content")
        text = _compiled(template).render(defaults | variables, messages=chat)
    except OrtgdnError:
        raise
    except Exception as error:  # a template is a program, and can fail in any way
        raise OrtgdnError(f"the chat template failed ({error}): try without it") from error
    if not continued:
        return text
    if _CUT.strip() not in text:
        raise OrtgdnError("the chat template drops the text that was to be continued")
    kept = text[: text.rindex(_CUT.strip())]
    return kept if _CUT in text else kept.rstrip()


def _cut(message: dict[str, Any], field: str) -> dict[str, Any]:
    """The fields that change when the end of `field`, or of its last text part, is marked."""
    value = message.get(field)
    if isinstance(value, str):
        copies = REASONING_FIELDS if field in REASONING_FIELDS else [field]
        return {name: value + _CUT for name in copies if message.get(name) == value}
    parts = list(value) if isinstance(value, list | tuple) else []
    for index, part in reversed(list(enumerate(parts))):
        if isinstance(part, Mapping) and isinstance(part.get("text"), str):
            parts[index] = {**part, "text": part["text"] + _CUT}
            return {field: parts}
    raise OrtgdnError(f"the last message has no text in its {field} to continue")


def _normalised(message: Mapping[str, Any], template: str) -> dict[str, Any]:
    """A copy without null fields, and with its reasoning under the names that templates read."""
    fields = {key: value for key, value in message.items() if value is not None}
    if (name := next((name for name in REASONING_FIELDS if name in fields), None)) is not None:
        fields = {"thinking": fields[name], **fields, "reasoning_content": fields[name]}
    if fields.get("tool_calls") and not _TAKES_TEXT_ARGUMENTS.search(template):
        fields["tool_calls"] = [_with_parsed_arguments(call) for call in fields["tool_calls"]]
    return fields


def _with_parsed_arguments(call: Mapping[str, Any]) -> Mapping[str, Any]:
    """OpenAI's clients send a call's arguments back as JSON text, and templates want a mapping."""
    if isinstance(call.get("function"), Mapping):
        return {**call, "function": _with_parsed_arguments(call["function"])}
    if isinstance(call.get("arguments"), str):
        with contextlib.suppress(ValueError):  # the template has the last word on other text
            return {**call, "arguments": json.loads(call["arguments"].strip() or "{}")}
    return call


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks replies for training, and renders as its content."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        next(parser.stream)
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    return environment.from_string(template, {"raise_exception": _raise, "strftime_now": _now})


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    """Unlike Jinja's own filter, this keeps the keys' order and does not escape for HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.datetime.now().strftime(pattern)
