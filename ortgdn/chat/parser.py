"""Splits a reply, as it comes, into reasoning, content and tool calls.

Qwen3.5 and its successors write a call as tags, and Qwen3-Next as a JSON object:

    <tool_call>                 <tool_call>
    <function=weather>          {"name": "weather", "arguments": {"city": "Oslo"}}
    <parameter=city>            </tool_call>
    Oslo
    </parameter>
    </function>
    </tool_call>

The result never depends on where the text was cut into pieces.
"""

import json
import re
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from ortgdn.chat.arguments import Parameters, as_json

_T = TypeVar("_T")
_Reading = Generator[None, None, _T]
"""Yields when it needs more text."""


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: bool = False
    """Whether the reply starts inside its reasoning."""
    tools: Mapping[str, Parameters] = field(default_factory=dict)
    parallel_calls: bool = True
    constrained: bool = False
    """Whether a grammar spells the reply, so that nothing in it is a slip."""
    json_content: bool = False
    """Whether the reply is either calls or JSON, in which tags mean nothing."""


@dataclass(slots=True)
class CallDelta:
    index: int
    name: str | None
    """Only in a call's first delta."""
    arguments: str = ""


@dataclass(slots=True)
class Delta:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


@dataclass(frozen=True)
class _Marker:
    whole: re.Pattern[str]
    begun: re.Pattern[str]
    """Matches the end of a text that may yet become the marker."""

    @classmethod
    def of(cls, tag: str, before: str = "") -> "_Marker":
        return cls(re.compile(before + tag), re.compile(rf"{before}{_starts(tag)}\Z"))


def _starts(*tags: str) -> str:
    starts = sorted({tag[:end] for tag in tags for end in range(len(tag))})
    return f"(?:{'|'.join(map(re.escape, starts))})"


_AFTER_VALUE = ("<parameter=", "</function>", "</tool_call>")
_THINK_END = _Marker.of("</think>", r"(?<!\n)\n*")
_CALL = _Marker.of("<tool_call>", r"(?<!\s)\s*")
_CALL_END = _Marker.of("</tool_call>")
_NAME_END = _Marker.of(">")
_NEXT_TAG = _Marker(re.compile("|".join(_AFTER_VALUE)), re.compile(rf"{_starts(*_AFTER_VALUE)}\Z"))
_EXACT_VALUE_END = _Marker.of("\n</parameter>")
_VALUE_END = _Marker(  # a value may itself hold the closing tag, so look at what follows
    re.compile(rf"\n?</parameter>\s*(?={'|'.join(_AFTER_VALUE)})"),
    re.compile(rf"\n?(?:{_starts('</parameter>')}|</parameter>\s*{_starts(*_AFTER_VALUE)})\Z"),
)
_NEVER = _Marker(re.compile("(?!)"), re.compile(r"\Z"))


class ReplyParser:
    def __init__(self, form: ReplyFormat) -> None:
        self.calls = 0
        """How many have begun."""
        self._form = form
        self._text = ""
        """Received, and not yet accounted for."""
        self._finish: str | None = None
        self._delta = Delta()
        self._reading = self._reply()

    def feed(self, text: str, finish_reason: str | None = None) -> Delta:
        """What is certain, given more text. With a `finish_reason`, all that is left."""
        self._text += text
        self._finish, self._delta = finish_reason, Delta()
        next(self._reading, None)
        return self._delta

    def close(self) -> None:
        """Free the reading, which refers back to this parser."""
        self._reading.close()

    def _reply(self) -> _Reading[None]:
        form = self._form
        if form.reasoning or (not form.constrained and (yield from self._take("<think>"))):
            yield from self._skip("\n")
            yield from self._until(_THINK_END, self._add_reasoning)
            yield from self._skip("\n")
        calls = bool(form.tools)
        if calls and form.json_content:
            calls = yield from self._sees("<")
        while opening := (yield from self._until(_CALL if calls else _NEVER, self._add_content)):
            yield from self._call(opening)

    def _call(self, opening: str) -> _Reading[None]:
        """What turns out to be no call is content."""
        opening += yield from self._skip()
        parts: list[str] = []
        if (yield from self._take("<function=")):
            if not (yield from self._until(_NAME_END, parts.append)):
                return self._add_content(f"{opening}<function={''.join(parts)}")
            yield from self._tagged_call("".join(parts).strip())
        elif (yield from self._sees("{")):
            while True:
                closing = yield from self._until(_CALL_END, parts.append)
                if (closing or self._finish == "stop") and self._json_call("".join(parts)):
                    break
                if not closing:
                    return self._add_content(opening + "".join(parts))
                parts.append(closing)  # it may lie in a string
        else:
            return self._add_content(opening)
        yield from self._skip()
        return None

    def _json_call(self, text: str) -> bool:
        try:
            call = json.loads(text)
            arguments = call.get("arguments", {})
            if not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
        except (ValueError, RecursionError):
            return False
        if not isinstance(call.get("name"), str):
            return False
        self._begin_call(call["name"])
        self._add_arguments(arguments)
        return True

    def _tagged_call(self, name: str) -> _Reading[None]:
        """A call that is cut short keeps its JSON open, so that nobody takes it for whole."""
        self._begin_call(name)
        self._add_arguments("{")
        parameters, separator = self._form.tools.get(name) or Parameters({}), ""
        while (tag := (yield from self._until(_NEXT_TAG, lambda _: None))) == "<parameter=":
            parts: list[str] = []
            yield from self._until(_NAME_END, parts.append)
            key = "".join(parts)
            self._add_arguments(f"{separator}{json.dumps(key, ensure_ascii=False)}: ")
            if not (yield from self._value(parameters, key)):
                return
            separator = ", "
        if tag or self._finish == "stop":
            self._add_arguments("}")
        yield from self._skip()
        yield from self._take("</tool_call>")

    def _value(self, parameters: Parameters, name: str) -> _Reading[bool]:
        types, end = parameters.types(name), _VALUE_END
        if self._form.constrained:
            types, end = types if parameters.bare_strings(name) else set(), _EXACT_VALUE_END
        yield from self._take("\n")
        if types == {"string"}:  # it may be a whole file, so it streams
            self._add_arguments('"')
            closed = yield from self._until(end, self._add_string)
            self._add_arguments('"' if closed else "")
        else:
            parts: list[str] = []
            closed = yield from self._until(end, parts.append)
            self._add_arguments(as_json("".join(parts), types) if closed else "")
        return bool(closed)

    def _until(self, marker: _Marker, emit: Callable[[str], None]) -> _Reading[str]:
        """Pass on the text before the marker. Gives the marker, or "" if the reply ends first."""
        while not (found := marker.whole.search(self._text)):
            if self._finish:
                emit(self._cut(len(self._text)))
                return ""
            if begun := marker.begun.search(self._text):
                emit(self._cut(begun.start()))
            yield
        emit(self._cut(found.start()))
        return self._cut(len(found[0]))

    def _sees(self, tag: str) -> _Reading[bool]:
        while not self._finish and len(self._text) < len(tag) and tag.startswith(self._text):
            yield
        return self._text.startswith(tag)

    def _take(self, tag: str) -> _Reading[bool]:
        return (yield from self._sees(tag)) and bool(self._cut(len(tag)))

    def _skip(self, characters: str | None = None) -> _Reading[str]:
        while not (rest := self._text.lstrip(characters)) and not self._finish:
            yield
        return self._cut(len(self._text) - len(rest))

    def _cut(self, length: int) -> str:
        start, self._text = self._text[:length], self._text[length:]
        return start

    def _add_reasoning(self, text: str) -> None:
        self._delta.reasoning += text

    def _add_content(self, text: str) -> None:
        self._delta.content += text

    def _begin_call(self, name: str) -> None:
        if self._form.parallel_calls or not self.calls:
            self._delta.calls.append(CallDelta(self.calls, name))
        self.calls += 1

    def _add_string(self, text: str) -> None:
        self._add_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def _add_arguments(self, text: str) -> None:
        if text and (self._form.parallel_calls or self.calls == 1):
            if not self._delta.calls:
                self._delta.calls.append(CallDelta(self.calls - 1, None))
            self._delta.calls[-1].arguments += text
