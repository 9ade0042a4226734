"""From a chat or a raw prompt to the engine's requests, for the server, `Generator` and `chat`."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ortgdn.arguments import require_integer, require_type
from ortgdn.chat.arguments import Parameters
from ortgdn.chat.constraints import Constrainer
from ortgdn.chat.content import take_media
from ortgdn.chat.defaults import sampling_defaults
from ortgdn.chat.effort import effort_variables
from ortgdn.chat.history import template_messages
from ortgdn.chat.masks import THINK_END, BudgetMask, Guide
from ortgdn.chat.parser import ReplyFormat
from ortgdn.chat.prompt import Prompt, Prompter
from ortgdn.chat.reply import Reply
from ortgdn.chat.schemas import Schema
from ortgdn.chat.tools import Toolbox
from ortgdn.engine.engine import Engine
from ortgdn.engine.request import Request, TokenMask
from ortgdn.errors import OrtgdnError
from ortgdn.stops import stop_strings
from ortgdn.tokenizer.template import Messages
from ortgdn.vision.sources import Access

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
        self._guide = functools.cache(lambda: guide or Guide(engine.tokenizer, engine.folder))
        self._constrain = Constrainer(self._guide, tagged="<function=" in (self._template or ""))

    @functools.cached_property
    def _takes_later_system(self) -> bool:
        with contextlib.suppress(OrtgdnError):
            return "system?" in self._engine.tokenizer.render(_PROBE)
        return False

    def prompt(self, chat: Chat, *, any_length: bool = False) -> Prompt:
        own = _checked(chat.variables)
        if self._template is None:
            raise OrtgdnError(
                "the model has no chat template: give it plain text, as /v1/completions and "
                "`ortgdn generate --raw` do"
            )
        effort = effort_variables(chat.effort, self._template) if chat.effort else {}
        variables = {**self._variables, **effort, **own}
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
        constraint = self._constrain(
            chat.tools, chat.schema, count, options, reasoning=prompt.reasoning
        )
        form = ReplyFormat(
            reasoning=prompt.reasoning,
            tools={tool.name: Parameters(tool.parameters) for tool in chat.tools.callable},
            parallel_calls=chat.tools.parallel,
            spelled=constraint.spelled,
            json_content=chat.schema is not None,
        )
        replies = []
        for index, mask in enumerate(constraint.masks):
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
        constraint = self._constrain(Toolbox(), schema, len(prompts) * count, options)
        promise = None if options.get("stop") else constraint.promise
        return [
            Reply(
                self._request(encoded[index // count], index, mask, options),
                grammar=mask,
                promise=promise,
            )
            for index, mask in enumerate(constraint.masks)
        ]

    def _request(
        self, tokens: list[int], index: int, mask: TokenMask | None, options: dict[str, Any]
    ) -> Request:
        if mask and options.get("token_mask") is not None:
            raise OrtgdnError("token_mask cannot be combined with a schema or a thinking budget")
        own: dict[str, Any] = {"token_mask": mask} if mask else {}
        return self._engine.make_request(tokens, index=index, **options | own)

    def _within_budget(
        self, budget: int | None, prompt: Prompt, grammar: TokenMask | None, options: dict[str, Any]
    ) -> TokenMask | None:
        """A mask costs the request its drafts, so there is none where it could change nothing."""
        if budget is None:
            return grammar
        require_integer("thinking_budget", budget, 0)
        require_integer("max_new_tokens", options["max_new_tokens"], 0)
        guide = self._guide()
        room = min(options["max_new_tokens"], self._engine.context_length - len(prompt.tokens))
        closed = "</think>" in self._engine.tokenizer.decode(prompt.tokens[-10:])
        if budget + len(guide(THINK_END)) >= room or (closed and not prompt.reasoning):
            return grammar
        return BudgetMask(guide, budget, prompt.reasoning, grammar)


def _checked(variables: Mapping[str, Any]) -> Mapping[str, Any]:
    require_type("chat_template_kwargs", variables, Mapping, "a dict of the template's variables")
    for name in variables.keys() & {"messages", "tools", "self"}:
        raise OrtgdnError(f"chat_template_kwargs cannot set {name}")
    return variables
