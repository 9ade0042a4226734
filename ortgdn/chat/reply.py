"""One request's updates, read as reasoning, content and tool calls."""

import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ortgdn.chat.masks import GrammarMask
from ortgdn.chat.parser import CallDelta, Delta, ReplyFormat, ReplyParser, ReplyPart, Text
from ortgdn.chat.schemas import Check
from ortgdn.engine.request import Request, Update
from ortgdn.stops import StopFinder


@dataclass(frozen=True)
class Promise:
    """What a reply that the model ends must hold."""

    content: Check | None = None
    calls: Mapping[str, Check] = field(default_factory=dict)
    forced: bool = False
    """Whether it must call."""


class Reply:
    """Without a `form`, all is content. `stops` end the content.

    It may end before its request does, which whoever feeds it must then abort.
    """

    def __init__(
        self,
        request: Request,
        form: ReplyFormat | None = None,
        *,
        stops: Sequence[str] = (),
        grammar: GrammarMask | None = None,
        promise: Promise | None = None,
    ) -> None:
        self.request, self.grammar = request, grammar
        self.length = 0
        """The tokens that have been read."""
        self.finish_reason: str | None = None
        """A request's, or `tool_calls`."""
        self.stop_string: str | None = None
        self.error: str | None = None
        self._form, self._parser = form, form and ReplyParser(form)
        self._stops = StopFinder(list(stops)) if stops else None
        self._promise = promise
        self._parts: list[ReplyPart] = []

    def add(self, updates: list[Update]) -> Delta:
        if not self._stops:
            return self._read(updates)
        return Delta([p for u in updates if not self.finish_reason for p in self._read([u]).parts])

    def whole(self) -> Delta:
        """All so far, with each call and each run of text in one part."""
        parts: list[ReplyPart] = []
        for _, group in itertools.groupby(self._parts, source_of):
            run = Delta(list(group))
            if isinstance(first := run.parts[0], CallDelta):
                arguments = "".join([call.arguments for call in run.calls])
                parts.append(CallDelta(first.index, first.name, arguments))
            else:
                parts.append(Text(first.kind, run.reasoning + run.content))
        return Delta(parts)

    def close(self) -> None:
        """Nothing more will be added."""
        if self._parser:
            self._parser.close()

    def _read(self, updates: list[Update]) -> Delta:
        text, finish = "", updates[-1].finish_reason
        for update in updates:
            text += update.text
            self.length += len(update.tokens)
        delta = self._parser.feed(text, finish) if self._parser else Delta(_content(text))
        if self._stops:
            delta = Delta(self._until_stop(self._stops, delta.parts, last=bool(finish)))
        self._parts += delta.parts
        if finish or self.stop_string:
            self._finish("stop" if self.stop_string else str(finish))
        return delta

    def _until_stop(
        self, stops: StopFinder, parts: list[ReplyPart], *, last: bool
    ) -> list[ReplyPart]:
        kept: list[ReplyPart] = []
        may_stop = self.request.prompt_length + self.length > self.request.least
        for part in parts:
            if isinstance(part, Text) and part.kind == "content":
                kept += _content(stops.add(part.text, may_stop))
            else:
                kept += [*_content(stops.release()), part]
            if stops.found:
                self.stop_string = stops.found
                break
        return kept + _content(stops.release() if last else "")

    def _finish(self, reason: str) -> None:
        self.finish_reason, self.error = reason, self.request.error
        if reason != "stop" or not (self._promise or (self._form and self._form.tools)):
            return
        whole = self.whole()
        if whole.calls:
            self.finish_reason = "tool_calls"
        if (
            self._promise
            and not self.stop_string
            and (problem := self._breach(self._promise, whole))
        ):
            self.finish_reason, self.error = "error", f"the reply breaks its schema: {problem}"

    def _breach(self, promise: Promise, whole: Delta) -> str | None:
        try:
            for call in whole.calls:
                check = promise.calls.get(str(call.name))
                if problem := check and check.problem(json.loads(call.arguments)):
                    return f"in the call of {call.name}, {problem}"
                if promise.forced and self._form and call.name not in self._form.tools:
                    return f"it calls {call.name}, which tool_choice does not allow"
            if whole.calls:
                return None
            if promise.forced:
                return "it makes no call"
            return promise.content.problem(json.loads(whole.content)) if promise.content else None
        except (ValueError, RecursionError) as error:
            return f"it cannot be read as JSON ({error})"


def _content(text: str) -> list[ReplyPart]:
    return [Text("content", text)] if text else []


def source_of(part: ReplyPart) -> int | str:
    """The same for the parts of one call, or of one kind of text."""
    return part.index if isinstance(part, CallDelta) else part.kind
