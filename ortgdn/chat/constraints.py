"""What holds a reply to its schema and its tools: masks as it is written, and checks after."""

import contextlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ortgdn.chat.grammar import ANY_BODY, Body, reply_grammar
from ortgdn.chat.masks import GrammarMask, Guide
from ortgdn.chat.reply import Promise
from ortgdn.chat.schemas import Check, Schema, modernised, read_schema
from ortgdn.chat.tools import Tool, Toolbox
from ortgdn.errors import OrtgdnError

_MOST_SCHEMA_BYTES = 128 * 1024


@dataclass(frozen=True)
class Constraint:
    masks: Sequence[GrammarMask | None]
    """One for each reply."""
    promise: Promise | None = None
    spelled: frozenset[str] = frozenset()
    """The tools whose calls the grammar spells."""


@dataclass(frozen=True)
class Constrainer:
    guide: Callable[[], Guide]
    """It is slow to make, so only a reply that is constrained asks for it."""
    tagged: bool
    """Whether the model writes its calls as tags, and not as JSON."""

    def __call__(
        self,
        toolbox: Toolbox,
        schema: Schema | None,
        count: int,
        options: Mapping[str, Any],
        *,
        reasoning: bool = False,
    ) -> Constraint:
        """For `count` replies with these `options` of `Engine.add`."""
        tools, forced = toolbox.callable, toolbox.mode == "required"
        closed, subset = forced or schema is not None, 0 < len(tools) < len(toolbox.offered)
        strict = [tool for tool in tools if tool.strict]
        if not (closed or subset or strict):
            return Constraint([None] * count)
        _require_end(options, closed=closed)
        content, bodies = _schemas(schema, strict)
        if forced:
            bodies |= {t.name: body for t in tools if not t.strict and (body := self._lax_body(t))}
        calls = {tool.name: bodies.get(tool.name, ANY_BODY if closed else None) for tool in tools}
        grammar = reply_grammar(
            calls,
            content,
            tagged=self.tagged,
            forced=forced,
            reasoning=reasoning,
            other_calls=not subset,
            parallel_calls=toolbox.parallel,
        )
        checks = {name: Check(body.schema) for name, body in bodies.items()}
        promise = Promise(None if content is None else Check(content), checks, forced)
        spelled = frozenset(name for name, body in calls.items() if body)
        return Constraint(self.guide().masks(grammar, count), promise, spelled)

    def _lax_body(self, tool: Tool) -> Body | None:
        """A forced call follows its schema if it can. Only a strict tool's must be enforceable."""
        with contextlib.suppress(OrtgdnError):
            bodies = _schemas(None, [tool])[1]
            self.guide().masks(reply_grammar(bodies, None, tagged=self.tagged, forced=True), 0)
            Check(bodies[tool.name].schema)
            return bodies[tool.name]
        return None


def _schemas(content: Schema | None, tools: list[Tool]) -> tuple[Schema | None, dict[str, Body]]:
    """Those that are to be enforced."""
    content = None if content is None else modernised(read_schema("schema", content))
    bodies = {tool.name: Body(modernised(tool.parameters), tool.lark) for tool in tools}
    schemas = [content, *([body.schema, body.lark] for body in bodies.values())]
    if (size := len(json.dumps(schemas, ensure_ascii=False).encode())) > _MOST_SCHEMA_BYTES:
        raise OrtgdnError(f"the schemas have {size} bytes, and the limit is {_MOST_SCHEMA_BYTES}")
    return content, bodies


def _require_end(options: Mapping[str, Any], *, closed: bool) -> None:
    if options.get("stop_tokens") is not None:
        raise OrtgdnError(
            "a constrained reply must end at the model's stop token: drop ignore_eos or stop_tokens"
        )
    if closed and options.get("min_new_tokens"):
        raise OrtgdnError("a constrained reply must end where its schema does: drop min_tokens")
