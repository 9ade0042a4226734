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
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import Literal

from ortgdn.chat.arguments import Parameters, to_json
from ortgdn.chat.markdown import Markdown
from ortgdn.chat.scanner import SPACE, Ahead, Reading, Scanner
from ortgdn.chat.values import CALL_ENDS, read_exact_value, read_value


@dataclass(frozen=True)
class ReplyFormat:
    reasoning: bool = False
    """Whether the reply starts inside its reasoning."""
    tools: Mapping[str, Parameters] = field(default_factory=dict)
    parallel_calls: bool = True
    spelled: Set[str] = frozenset()
    """The tools whose calls a grammar spells, so that nothing in them is a slip."""
    json_content: bool = False
    """Whether the reply is either calls or JSON, in which tags mean nothing."""


@dataclass(slots=True)
class Text:
    kind: Literal["reasoning", "content"]
    text: str


@dataclass(slots=True)
class CallDelta:
    index: int
    name: str | None
    """Only in a call's first delta."""
    arguments: str = ""


ReplyPart = Text | CallDelta


@dataclass(slots=True)
class Delta:
    """A stretch of a reply, in the order in which it was written."""

    parts: list[ReplyPart] = field(default_factory=list)

    @property
    def reasoning(self) -> str:
        return "".join([p.text for p in self.parts if type(p) is Text and p.kind == "reasoning"])

    @property
    def content(self) -> str:
        return "".join([p.text for p in self.parts if type(p) is Text and p.kind == "content"])

    @property
    def calls(self) -> list[CallDelta]:
        return [part for part in self.parts if type(part) is CallDelta]


class ReplyParser:
    def __init__(self, form: ReplyFormat) -> None:
        self._form, self._spelled = form, form.spelled
        self._scanner, self._markdown = Scanner(), Markdown()
        self._parts: list[ReplyPart] = []
        self._calls = 0
        self._after_call = self._in_wrapper = self._has_content = False
        self._reading = self._reply()

    def feed(self, text: str, finish_reason: str | None = None) -> Delta:
        """What is certain, given more text. With a `finish_reason`, all that is left."""
        self._scanner.text += text
        self._scanner.finish, self._parts = finish_reason, []
        next(self._reading, None)
        return Delta(self._parts)

    def close(self) -> None:
        """Free the reading, which refers back to this parser."""
        self._reading.close()

    def _reply(self) -> Reading[None]:
        form, scanner = self._form, self._scanner
        if form.reasoning or (yield from scanner.take("<think>")):
            yield from self._reasoning()
            self._markdown = Markdown()
        if form.tools and (
            not form.json_content or (yield from scanner.peek()).tag.startswith("<")
        ):
            yield from self._content_and_calls()
        yield from scanner.rest(self._add_content)

    def _reasoning(self) -> Reading[None]:
        """A call in it is a draft if the reasoning is closed later, and real if the turn ends."""
        scanner = self._scanner
        yield from scanner.skip_newlines()
        while (ahead := (yield from scanner.until_tag(self._add_reasoning))).tag not in (
            "</think>",
            "",
        ):
            if not (yield from self._opens_call(ahead)):
                self._add_reasoning(scanner.cut(ahead.end))
                continue
            held: list[str] = []
            if (
                not (yield from scanner.until(held.append, "</think>")).tag
                and scanner.finish == "stop"
            ):
                scanner.put_back("".join(held))
                self._spelled = frozenset()  # a grammar leaves reasoning free
                return
            self._add_reasoning("".join(held))
        self._add_reasoning(ahead.space.rstrip("\n"))
        scanner.cut(ahead.end)
        yield from scanner.skip_newlines()

    def _content_and_calls(self) -> Reading[None]:
        scanner = self._scanner
        while (ahead := (yield from scanner.until_tag(self._add_content))).tag:
            if (yield from self._opens_call(ahead)) and (yield from self._call(ahead)):
                continue
            wrapper_ends = self._in_wrapper and ahead.tag == "</tool_call>"
            if wrapper_ends or (self._after_call and ahead.tag.startswith("</")):
                self._in_wrapper &= not wrapper_ends
                scanner.cut(ahead.end)
            elif ahead.tag == "<tool_call>":  # what it wraps is no call either
                after = yield from scanner.peek(ahead.end)
                self._add_content(scanner.cut((after if after.name("function") else ahead).end))
            else:
                self._add_content(scanner.cut(ahead.end))

    def _opens_call(self, ahead: Ahead) -> Reading[bool]:
        if ahead.tag == "<tool_call>":
            after = yield from self._scanner.peek(ahead.end)
            opens = bool(self._form.tools) and (after.tag == "{" or bool(after.name("function")))
        else:  # the model has left out the wrapper
            starts_line = ahead.starts_line or self._after_call or self._markdown.at_line_start
            opens = starts_line and ahead.name("function") in self._form.tools
        return opens and (self._after_call or not self._markdown.in_code(ahead.space))

    def _call(self, opening: Ahead) -> Reading[bool]:
        """False, with nothing taken, if it turns out to be none."""
        wrapped = opening.tag == "<tool_call>"
        function = (yield from self._scanner.peek(opening.end)) if wrapped else opening
        if name := function.name("function"):
            self._scanner.cut(function.end)
            yield from self._tagged_call(name.strip(), exact=wrapped and name in self._spelled)
        elif not (yield from self._json_call(self._scanner.cut(function.end - 1))):
            return False
        self._in_wrapper |= wrapped
        return True

    def _json_call(self, opening: str) -> Reading[bool]:
        scanner, parts = self._scanner, list[str]()
        while True:  # a tag may lie in a string
            ahead = yield from scanner.until(parts.append, "</tool_call>", "<tool_call>")
            text = "".join(parts)
            if (ahead.tag or scanner.finish == "stop") and (call := _read_json_call(text)):
                name, arguments, length = call
                scanner.put_back(text[length:])
                self._begin_call(name, arguments)
                return True
            if not ahead.tag:
                scanner.put_back(opening + text)
                return False
            parts.append(scanner.cut(ahead.end))

    def _tagged_call(self, name: str, *, exact: bool) -> Reading[None]:
        """A call that is cut short keeps its JSON open, so that nobody takes it for whole."""
        scanner, parameters = self._scanner, self._form.tools.get(name) or Parameters({})
        self._begin_call(name, "{")
        texts: dict[str, str] = {}
        told: set[str] = set()
        words: list[str] = []
        while True:
            ahead = yield from scanner.until_tag(words.append)
            words.append(ahead.space)
            if (key := ahead.name("parameter")) is not None:
                scanner.cut(ahead.end)
                key = key if exact else key.strip()
                if not (yield from self._argument(parameters, key, texts, told, exact=exact)):
                    return
            elif ahead.tag == "</function>":
                scanner.cut(ahead.end)
                if (yield from scanner.peek()).name("parameter") is None:
                    break
            elif ahead.tag in CALL_ENDS or ahead.name("function"):
                break
            else:
                scanner.cut(ahead.end)
                words.append("" if ahead.tag.startswith("</") else ahead.tag)
        if ahead.tag or scanner.finish == "stop":
            if parameters.is_union:
                chosen = parameters.narrowed(texts)
                for key, text in texts.items():
                    self._add_argument(key, chosen.as_json(key, text), told)
            self._add_arguments("}")
            self._add_content("".join(words).strip(SPACE))

    def _argument(
        self,
        parameters: Parameters,
        key: str,
        texts: dict[str, str],
        told: set[str],
        *,
        exact: bool,
    ) -> Reading[bool]:
        """In a union of parameters, a later argument may decide this one's type, so it waits."""
        parts: list[str] = []
        streams = not parameters.is_union and parameters.types(key) == {"string"}
        emit = self._add_string if streams else parts.append
        yield from self._scanner.take("\n")
        if streams:  # it may be a whole file
            self._add_argument(key, '"', told)
        if exact:
            whole = yield from read_exact_value(self._scanner, emit)
        else:
            whole = yield from read_value(
                self._scanner, emit, lambda name: name not in (key, *texts) and parameters.has(name)
            )
        texts[key] = "".join(parts)
        if whole and streams:
            self._add_arguments('"')
        elif whole and not parameters.is_union:
            self._add_argument(key, parameters.as_json(key, texts[key]), told)
        return whole

    def _add_reasoning(self, text: str) -> None:
        if text:
            self._add_text("reasoning", text)

    def _add_content(self, text: str) -> None:
        if self._after_call and (text := text.lstrip(SPACE)):
            text, self._after_call = "\n\n" * self._has_content + text, False
        if text:
            self._has_content = True
            self._add_text("content", text)

    def _add_text(self, kind: Literal["reasoning", "content"], text: str) -> None:
        if self._form.tools:
            self._markdown.add(text)
        if self._parts and type(last := self._parts[-1]) is Text and last.kind == kind:
            last.text += text
        else:
            self._parts.append(Text(kind, text))

    def _begin_call(self, name: str, arguments: str) -> None:
        if self._form.parallel_calls or not self._calls:
            self._parts.append(CallDelta(self._calls, name, arguments))
        self._calls += 1
        self._after_call = True

    def _add_argument(self, key: str, value: str | None, told: set[str]) -> None:
        if value is not None:
            self._add_arguments(f"{', ' * bool(told)}{to_json(key)}: {value}")
            told.add(key)

    def _add_string(self, text: str) -> None:
        self._add_arguments(to_json(text)[1:-1])

    def _add_arguments(self, text: str) -> None:
        if text and (self._form.parallel_calls or self._calls == 1):
            if self._parts and type(last := self._parts[-1]) is CallDelta:
                last.arguments += text
            else:
                self._parts.append(CallDelta(self._calls - 1, None, text))


def _read_json_call(text: str) -> tuple[str, str, int] | None:
    """The name, the arguments and the length of the call with which `text` starts."""
    try:
        call, length = json.JSONDecoder(strict=False).raw_decode(text)
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        if isinstance(arguments, str):
            arguments = json.loads(arguments)
        if isinstance(name, str) and isinstance(arguments, dict):
            return json.loads(to_json(name)), to_json(arguments), length
    except (ValueError, RecursionError):
        pass
    return None
