"""From the body of a request to the engine's requests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ortgdn.chat.arguments import Parameters
from ortgdn.chat.defaults import sampling_defaults
from ortgdn.chat.parser import ReplyFormat
from ortgdn.chat.prompt import Prompt, Prompter
from ortgdn.engine.engine import Engine
from ortgdn.engine.request import Request, TokenMask
from ortgdn.errors import OrtgdnError
from ortgdn.serve.errors import ApiError
from ortgdn.serve.grammar import reply_grammar
from ortgdn.serve.protocol import MOST_CHOICES, Body, ChatBody, CompletionBody
from ortgdn.serve.vocabulary import Vocabulary


@dataclass(frozen=True)
class Order:
    body: Body
    requests: list[Request]
    """One for each choice."""
    form: ReplyFormat


class Intake:
    """Its methods may run on any thread."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._defaults = sampling_defaults(engine.folder.path)
        self._prompter = Prompter(engine.tokenizer, engine.context_length)
        self._template = engine.tokenizer.template
        self.vocabulary = Vocabulary(engine.tokenizer, engine.folder)

    def order(self, body: Body) -> Order:
        if isinstance(body, ChatBody):
            return self._chat(body)
        assert isinstance(body, CompletionBody)
        if (count := body.n * len(body.prompt)) > MOST_CHOICES:
            raise ApiError(400, f"{count} choices are over the limit of {MOST_CHOICES}", param="n")
        prompts = [
            self._prompter.encode(prompt) if isinstance(prompt, str) else prompt
            for prompt in body.prompt
        ]
        form = ReplyFormat(constrained=body.response_format.definition is not None)
        requests = self._requests(body, prompts, form, body.max_tokens, body.logprobs)
        return Order(body, requests, form)

    def _chat(self, body: ChatBody) -> Order:
        functions, prompt = body.callable_functions(), self._chat_prompt(body)
        forced = body.tool_choice.mode == "required"
        json_content = body.response_format.definition is not None
        strict = 0 < len(functions) < len(body.tools) or any(each.strict for each in functions)
        form = ReplyFormat(
            reasoning=prompt.reasoning,
            tools={function.name: Parameters(function.parameters) for function in functions},
            parallel_calls=body.parallel_tool_calls and not body.tool_choice.single,
            constrained=forced or json_content or strict,
            json_content=json_content,
        )
        limit = body.max_completion_tokens or body.max_tokens
        logprobs = body.top_logprobs if body.logprobs else None
        requests = self._requests(body, [prompt.tokens], form, limit, logprobs, forced=forced)
        return Order(body, requests, form)

    def _chat_prompt(self, body: ChatBody) -> Prompt:
        if self._template is None:
            raise ApiError(400, "the model has no chat template: use /v1/completions")
        variables = self._prompter.effort(body.reasoning_effort) if body.reasoning_effort else {}
        if body.callable_functions():
            variables["tools"] = body.template_tools()
        try:
            variables |= body.chat_template_kwargs
            return self._prompter.chat(body.template_messages(), **variables)
        except OrtgdnError as error:
            if error.__cause__ is None:
                raise
            problem = f"the chat template refuses this request: {error.__cause__}"
            raise ApiError(400, problem, param="messages") from error

    def _requests(
        self,
        body: Body,
        prompts: list[list[int]],
        form: ReplyFormat,
        limit: int | None,
        logprobs: int | None,
        *,
        forced: bool = False,
    ) -> list[Request]:
        prompts = [self._prompter.fitting(prompt) for prompt in prompts for _ in range(body.n)]
        masks: Sequence[TokenMask | None] = [None] * len(prompts)
        if form.constrained:
            if body.ignore_eos:
                raise ApiError(400, "a constrained reply must end", param="ignore_eos")
            tagged = "<function=" in (self._template or "")
            content = body.response_format.definition
            grammar = reply_grammar(form, content, forced=forced, tagged=tagged)
            masks = self.vocabulary.masks(grammar, len(prompts))
        options: dict[str, Any] = self._defaults | body.sampling()
        return [
            self._engine.make_request(
                prompt,
                index=index,
                max_new_tokens=limit or self._engine.context_length,
                stop=body.stop,
                stop_tokens=() if body.ignore_eos else None,
                token_mask=mask,
                logprobs=logprobs,
                **options,
            )
            for index, (prompt, mask) in enumerate(zip(prompts, masks, strict=True))
        ]
