"""`Generator`: whole completions from the engine, for one caller or several threads."""

import contextlib
import functools
import os
import secrets
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from collections.abc import Generator as Generating
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from ortgdn.arguments import require_function, require_integer, require_type
from ortgdn.chat.arguments import whole_arguments
from ortgdn.chat.assistant import Assistant, Chat
from ortgdn.chat.parser import Delta
from ortgdn.chat.tools import Tool, Toolbox
from ortgdn.engine.drafting.rounds import DraftSource
from ortgdn.engine.engine import Engine
from ortgdn.engine.request import FinishReason, Logprob, Request, Update
from ortgdn.engine.request_options import NEW_TOKENS
from ortgdn.errors import OrtgdnError
from ortgdn.generate.sampling import Sampling
from ortgdn.runtime import Device
from ortgdn.tokenizer.template import Messages

Prompt = str | Sequence[int]


@dataclass
class Completion:
    prompt: str
    text: str
    """Without the stop token or stop string."""
    tokens: list[int]
    """The new tokens only, with the stop token."""
    finish_reason: FinishReason | None = None
    time_to_first_token: float = 0.0
    """Seconds from the start of the call, any wait for a lane included."""
    cached_tokens: int = 0
    """Prompt tokens that the prefix cache spared."""
    logprobs: list[Logprob] = field(default_factory=list)
    error: str | None = None


@dataclass(frozen=True)
class Generation:
    results: list[Completion]
    target_calls: int
    """Steps of the target model while the call ran."""
    seconds: float
    time_to_first_token: float
    tokens_per_second: float
    """All new tokens over `seconds`, which includes prefill."""
    mean_accepted_length: float
    """New tokens for each lane and step after prefill; 1 without a drafter."""


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """The assistant's turn."""

    content: str
    reasoning: str
    tool_calls: list[ToolCall]
    """Without one that was cut short."""
    finish_reason: str
    """`stop`, `tool_calls` or `length`."""
    tokens: list[int]
    cached_tokens: int
    logprobs: list[Logprob]

    @property
    def message(self) -> dict[str, Any]:
        """To append to the messages."""
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.tool_calls
        ]
        message = {
            "role": "assistant",
            "content": self.content,
            "reasoning_content": self.reasoning,
        }
        return message | ({"tool_calls": calls} if calls else {})


class Generator:
    """Generates from a folder that `export`, `fuse` or onnxruntime-genai's builder wrote.

    `draft` is "mtp", "dflash", "ngram", the folder of a smaller model with the same vocabulary, or
    a `Drafter`. It guesses up to `draft_tokens` a step, by default as many as the export names, or
    7. Up to `lanes` prompts run at once. `device` defaults to the one that the folder was made for.
    The other `options` are `Engine`'s. Calls from several threads share their steps.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        device: Device | None = None,
        draft: DraftSource | None = None,
        draft_tokens: int | None = None,
        lanes: int | None = 8,
        prefill_chunk: int | None = None,
        threads: int | None = None,
        **options: Any,
    ) -> None:
        self.engine = Engine(
            folder,
            device=device,
            draft=draft,
            draft_tokens=draft_tokens,
            lanes=lanes,
            prefill_chunk=prefill_chunk,
            threads=threads,
            **options,
        )
        self.tokenizer, self.context_length = self.engine.tokenizer, self.engine.context_length
        self._turn = threading.Condition(threading.Lock())
        self._stepping = False
        self._inboxes: dict[Request, list[Update]] = {}
        # A caller's drafter is prepared for one call at a time.
        self._alone = threading.RLock() if self.engine.drafting.custom else contextlib.nullcontext()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        max_new_tokens: int = NEW_TOKENS,
        temperature: float = Sampling.temperature,
        top_k: int = Sampling.top_k,
        top_p: float = Sampling.top_p,
        seed: int | None = None,
        stop_tokens: Iterable[int] | None = None,
        on_text: Callable[[int, str], None] | None = None,
        **options: Any,
    ) -> Generation:
        """Continue each prompt, text or token ids, as it is. For messages, there is `chat`.

        `stop_tokens` replaces the model's own. `on_text` gets a prompt's index and each new piece
        of its text as soon as that is known. The other `options` are those of `Engine.add`.
        """
        start = time.perf_counter()
        require_function("on_text", on_text)
        options |= {"max_new_tokens": max_new_tokens, "stop_tokens": stop_tokens, "seed": seed}
        options |= {"temperature": temperature, "top_k": top_k, "top_p": top_p}
        # Every prompt reads these, and an iterator would serve only the first.
        options = {k: list(v) if isinstance(v, Iterator) else v for k, v in options.items()}
        given = _as_list(prompts)
        requests = [self.engine.make_request(p, index=i, **options) for i, p in enumerate(given)]
        results = [
            Completion(p if isinstance(p, str) else self.tokenizer.decode(r.tokens), "", [])
            for p, r in zip(given, requests, strict=True)
        ]
        with self._alone, contextlib.closing(self._run(requests)) as updates:
            steps_before, rounds = self.engine.statistics().steps, 0
            for update in updates:
                index = update.request.index
                if results[index].time_to_first_token:
                    rounds += 1
                else:
                    results[index].time_to_first_token = time.perf_counter() - start
                if on_text and update.text:
                    on_text(index, update.text)
            calls = self.engine.statistics().steps - steps_before

        for result, request in zip(results, requests, strict=True):
            result.text, result.tokens = request.text, request.new_tokens
            result.finish_reason, result.error = request.finish_reason, request.error
            result.cached_tokens, result.logprobs = request.cached_tokens, request.logprobs
        _report_failures(results)
        seconds, tokens = time.perf_counter() - start, sum(len(result.tokens) for result in results)
        return Generation(
            results=results,
            target_calls=calls,
            seconds=seconds,
            time_to_first_token=results[0].time_to_first_token,
            tokens_per_second=tokens / seconds,
            mean_accepted_length=(tokens - len(results)) / rounds if rounds else 1.0,
        )

    def chat(
        self,
        messages: Messages,
        *,
        tools: Iterable[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        parallel_tool_calls: bool = True,
        schema: dict[str, Any] | None = None,
        reasoning_effort: str | None = None,
        thinking_budget: int | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        on_delta: Callable[[Delta], None] | None = None,
        **options: Any,
    ) -> Answer:
        """Answer a conversation as the server's Chat Completions does, with the same defaults.

        A message's parts may be images and videos, also as paths, bytes or Pillow's images.
        With a JSON `schema`, the content follows it. `on_delta` gets each new piece, as
        `reasoning`, `content` and `calls`. The other `options` are those of `Engine.add`.
        """
        require_type("messages", messages, list | tuple, "a list of messages")
        require_type("tools", tools, Iterable | None, "a list of tools")
        require_function("on_delta", on_delta)
        offered = [*map(Tool.of, tools or ())]
        toolbox = Toolbox.chosen(offered, tool_choice, parallel=parallel_tool_calls)
        variables = {} if chat_template_kwargs is None else chat_template_kwargs
        chat = Chat(messages, toolbox, schema, variables, reasoning_effort, thinking_budget)
        [reply] = self._assistant.replies(chat, **options)
        request = reply.request
        with (
            self._alone,
            contextlib.closing(self._run([request])) as updates,
            contextlib.closing(reply),
        ):
            for update in updates:
                delta = reply.add([update])
                if on_delta and delta.parts:
                    on_delta(delta)
                if reply.stop_string:
                    self.engine.abort(request)
        if reply.error:
            raise OrtgdnError(reply.error)
        whole = reply.whole()
        calls = [
            ToolCall(f"call_{secrets.token_hex(12)}", str(call.name), arguments)
            for call in whole.calls
            if (arguments := whole_arguments(call.arguments)) is not None
        ]
        tokens, logprobs = request.new_tokens[: reply.length], request.logprobs[: reply.length]
        return Answer(
            whole.content,
            whole.reasoning,
            calls,
            str(reply.finish_reason),
            tokens,
            request.cached_tokens,
            logprobs,
        )

    @functools.cached_property
    def _assistant(self) -> Assistant:
        return Assistant(self.engine)

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        """The tokens with which the model ends its text."""
        return self.engine.folder.stop_tokens

    def _run(self, requests: list[Request]) -> Generating[Update, None, None]:
        """Yields the updates of `requests` until all have ended."""
        inbox: list[Update] = []
        try:
            if self.engine.drafting.custom:
                capacity = max(request.limit for request in requests)
                self.engine.drafting.prepare(min(len(requests), self.engine.lanes), capacity)
            for request in requests:
                self._inboxes[request] = inbox
                self.engine.submit(request)
            unfinished = len(requests)
            while unfinished:
                for update in self._receive(inbox):
                    unfinished -= update.finish_reason is not None
                    yield update
        finally:
            for request in requests:
                self.engine.abort(request)
                self._inboxes.pop(request, None)

    def _receive(self, inbox: list[Update]) -> list[Update]:
        """Empty the inbox. If nothing is there and nobody is stepping, step for everybody."""
        with self._turn:
            while self._stepping and not inbox:
                self._turn.wait()
            if inbox:
                return _drain(inbox)
            self._stepping = True
        updates = []
        try:
            updates = self.engine.step()
        finally:
            with self._turn:
                self._stepping = False
                for update in updates:
                    self._inboxes.get(update.request, []).append(update)
                self._turn.notify_all()
                updates = _drain(inbox)
        return updates


def _drain(inbox: list[Update]) -> list[Update]:
    updates = inbox.copy()
    inbox.clear()
    return updates


def _as_list(prompts: Any) -> list[Any]:
    require_type("prompts", prompts, Iterable, "text, token ids or a list of either")
    if isinstance(prompts, str | bytes):
        return [prompts]
    given = list(prompts)
    require_integer("the number of prompts", len(given), 1)
    return [given] if isinstance(given[0], Integral) else given


def _report_failures(results: list[Completion]) -> None:
    """One prompt's failure must neither cost the others their text nor pass unnoticed."""
    if all(result.error for result in results):
        raise OrtgdnError(results[0].error)
    for index, result in enumerate(results):
        if result.error:
            warnings.warn(f"prompt {index} failed: {result.error}", RuntimeWarning, stacklevel=3)
