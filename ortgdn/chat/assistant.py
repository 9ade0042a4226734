"""From a chat or a raw prompt to the engine's requests, for the server, `Generator` and `chat`."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ortgdn.arguments import require_integer, require_type
from ortgdn.chat.arguments import Parameters
from ortgdn.chat.content import take_media
from ortgdn.chat.defaults import sampling_defaults
from ortgdn.chat.grammar import ANY_BODY, Body, reply_grammar
from ortgdn.chat.history import template_messages
from ortgdn.chat.masks import THINK_END, BudgetMask, GrammarMask, Guide
from ortgdn.chat.parser import ReplyFormat
from ortgdn.chat.prompt import Prompt, Prompter
from ortgdn.chat.reply import Promise, Reply
from ortgdn.chat.schemas import Check, Schema, modernised
from ortgdn.chat.tools import Tool, Toolbox
from ortgdn.engine.engine import Engine
from ortgdn.engine.request import Request, TokenMask
from ortgdn.errors import OrtgdnError
from ortgdn.stops import stop_strings
from ortgdn.tokenizer.template import Messages
from ortgdn.vision.sources import Access

MOST_SCHEMA_BYTES = 128 * 1024
_PROBE = [{"role": role, "content": f"{role}?"} for role in ("user", "system", "user")]


@dataclass(frozen=True)
class Chat:
    """A conversation that waits for the assistant's turn."""

    messages: Messages
    tools: Toolbox = field(default_factory=Toolbox)
    schema: Schema | None = None
    """Of the content, which is then JSON."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The template's."""
    effort: str | None = None
    thinking_budget: int | None = None


class _Constraint(NamedTuple):
    grammar: str | None = None
    promise: Promise | None = None
    spelled: frozenset[str] = frozenset()


class TemplateRefusalError(OrtgdnError):
    pass


class Assistant:
    """`variables` are the template's, where a chat sets no others. Any thread may call it.

    The `options` of its methods are those of `Engine.add`. By default a reply goes on until the
    model stops, and samples as the model's makers recommend. Without an `access`, messages may name
    any file or URL as an image.
    """

    def __init__(
        self,
        engine: Engine,
        variables: Mapping[str, Any] | None = None,
        guide: Guide | None = None,
        access: Access | None = None,
    ) -> None:
        self._access = access
        self._engine, self._template = engine, engine.tokenizer.template
        self._variables = _checked(variables or {})
        self._defaults: dict[str, Any] = {"max_new_tokens": engine.context_length}
        self._defaults |= sampling_defaults(engine.folder.path)
        self.prompter = Prompter(engine.tokenizer, engine.context_length)
        if guide:
            self._guide = guide

    @functools.cached_property
    def _guide(self) -> Guide:
        return Guide(self._engine.tokenizer, self._engine.folder)

    @functools.cached_property
    def _takes_later_system(self) -> bool:
        with contextlib.suppress(OrtgdnError):
            return "system?" in self._engine.tokenizer.render(_PROBE)
        return False

    def prompt(self, chat: Chat, *, any_length: bool = False) -> Prompt:
        if self._template is None:
            raise OrtgdnError(
                "the model has no chat template: give it plain text, as /v1/completions and "
                "`ortgdn generate --raw` do"
            )
        variables = {
            **self._variables,
            **(self.prompter.effort(chat.effort) if chat.effort else {}),
        }
        variables |= _checked(chat.variables)
        if chat.tools.callable:
            variables["tools"] = [
                {"type": "function", "function": t.function} for t in chat.tools.offered
            ]
        messages = template_messages(chat.messages, later_system=self._takes_later_system)
        if not messages:
            raise OrtgdnError("there are no messages: give at least one")
        visuals = self._engine.sight.open(take_media(messages), self._access)
        try:
            prompt = self.prompter.chat(messages, variables, any_length=any_length)
        except OrtgdnError as error:
            if error.__cause__ is None:
                raise
            raise TemplateRefusalError(
                f"the chat template refuses this request: {error.__cause__}"
            ) from error
        return replace(prompt, visuals=visuals)

    def tokens(self, chat: Chat) -> list[int]:
        """All that the model would read, however many. No image is decoded for this."""
        prompt = self.prompt(chat, any_length=True)
        return self._engine.sight.expand(prompt.tokens, prompt.visuals).tokens

    def replies(self, chat: Chat, count: int = 1, **options: Any) -> list[Reply]:
        """`stop` applies to the content alone."""
        prompt, options = self.prompt(chat), self._defaults | options
        for name in options.keys() & {"images", "videos"}:
            raise OrtgdnError(f"a chat takes no {name}: give them as parts of a message's content")
        options |= prompt.media()
        stops = stop_strings(options.pop("stop", None))
        constraint = self._constraint(chat, prompt, options)
        form = ReplyFormat(
            reasoning=prompt.reasoning,
            tools={tool.name: Parameters(tool.parameters) for tool in chat.tools.callable},
            parallel_calls=chat.tools.parallel,
            spelled=constraint.spelled,
            json_content=chat.schema is not None,
        )
        replies = []
        for index, mask in enumerate(self._masks(constraint, count)):
            limited = self._within_budget(chat.thinking_budget, prompt, mask, options)
            request = self._request(prompt.tokens, index, limited, options)
            replies.append(
                Reply(request, form, stops=stops, grammar=mask, promise=constraint.promise)
            )
        return replies

    def continuations(
        self, prompts: Sequence[str | list[int]], schema: Schema | None, count: int, **options: Any
    ) -> list[Reply]:
        """`count` for each raw prompt, in which control tokens count."""
        options = self._defaults | options
        encoded = [self.prompter.encode(p) if isinstance(p, str) else p for p in prompts]
        constraint = self._constraint(Chat([], schema=schema), Prompt([]), options)
        promise = None if options.get("stop") else constraint.promise
        return [
            Reply(
                self._request(encoded[index // count], index, mask, options),
                grammar=mask,
                promise=promise,
            )
            for index, mask in enumerate(self._masks(constraint, len(prompts) * count))
        ]

    def _constraint(self, chat: Chat, prompt: Prompt, options: dict[str, Any]) -> _Constraint:
        tools, forced = chat.tools.callable, chat.tools.mode == "required"
        closed, subset = forced or chat.schema is not None, 0 < len(tools) < len(chat.tools.offered)
        strict = [tool for tool in tools if tool.strict]
        if not (closed or subset or strict):
            return _Constraint()
        _require_end(options, closed=closed)
        content, bodies = _schemas(chat.schema, strict)
        if forced:
            bodies |= {t.name: body for t in tools if not t.strict and (body := self._lax_body(t))}
        calls = {tool.name: bodies.get(tool.name, ANY_BODY if closed else None) for tool in tools}
        grammar = self._grammar(
            calls,
            content,
            reasoning=prompt.reasoning,
            forced=forced,
            other_calls=not subset,
            parallel_calls=chat.tools.parallel,
        )
        checks = {name: Check(body.schema) for name, body in bodies.items()}
        promise = Promise(None if content is None else Check(content), checks, forced)
        return _Constraint(
            grammar, promise, frozenset(name for name, body in calls.items() if body)
        )

    def _masks(self, constraint: _Constraint, count: int) -> Sequence[GrammarMask | None]:
        return (
            self._guide.masks(constraint.grammar, count) if constraint.grammar else [None] * count
        )

    def _request(
        self, tokens: list[int], index: int, mask: TokenMask | None, options: dict[str, Any]
    ) -> Request:
        if mask and options.get("token_mask") is not None:
            raise OrtgdnError("token_mask cannot be combined with a schema or a thinking budget")
        own: dict[str, Any] = {"token_mask": mask} if mask else {}
        return self._engine.make_request(tokens, index=index, **options | own)

    def _grammar(
        self, calls: Mapping[str, Body | None], content: Schema | None, **form: bool
    ) -> str:
        return reply_grammar(calls, content, tagged="<function=" in (self._template or ""), **form)

    def _lax_body(self, tool: Tool) -> Body | None:
        """A forced call follows its schema if it can. Only a strict tool's must be enforceable."""
        with contextlib.suppress(OrtgdnError):
            bodies = _schemas(None, [tool])[1]
            self._guide.masks(self._grammar(bodies, None, forced=True), 0)
            Check(bodies[tool.name].schema)
            return bodies[tool.name]
        return None

    def _within_budget(
        self, budget: int | None, prompt: Prompt, grammar: TokenMask | None, options: dict[str, Any]
    ) -> TokenMask | None:
        """A mask costs the request its drafts, so there is none where it could change nothing."""
        if budget is None:
            return grammar
        require_integer("thinking_budget", budget, 0)
        room = min(options["max_new_tokens"], self._engine.context_length - len(prompt.tokens))
        closed = "</think>" in self._engine.tokenizer.decode(prompt.tokens[-10:])
        if budget + len(self._guide(THINK_END)) >= room or (closed and not prompt.reasoning):
            return grammar
        return BudgetMask(self._guide, budget, prompt.reasoning, grammar)


def _checked(variables: Mapping[str, Any]) -> Mapping[str, Any]:
    for name in variables.keys() & {"messages", "tools", "self"}:
        raise OrtgdnError(f"chat_template_kwargs cannot set {name}")
    return variables


def _schemas(content: Schema | None, tools: list[Tool]) -> tuple[Schema | None, dict[str, Body]]:
    """Those that are to be enforced."""
    require_type("schema", content, dict | None, "a JSON schema")
    content = None if content is None else modernised(content)
    bodies = {tool.name: Body(modernised(tool.parameters), tool.lark) for tool in tools}
    schemas = [content, *([body.schema, body.lark] for body in bodies.values())]
    if (size := len(json.dumps(schemas, ensure_ascii=False).encode())) > MOST_SCHEMA_BYTES:
        raise OrtgdnError(f"the schemas have {size} bytes, and the limit is {MOST_SCHEMA_BYTES}")
    return content, bodies


def _require_end(options: Mapping[str, Any], *, closed: bool) -> None:
    if options.get("stop_tokens") is not None:
        raise OrtgdnError(
            "a constrained reply must end at the model's stop token: drop ignore_eos or stop_tokens"
        )
    if closed and options.get("min_new_tokens"):
        raise OrtgdnError("a constrained reply must end where its schema does: drop min_tokens")
