"""One user's conversation with a model."""

from collections.abc import Iterator
from typing import Any

from ortgdn.chat.defaults import sampling_defaults
from ortgdn.chat.parser import Delta, ReplyFormat, ReplyParser
from ortgdn.chat.prompt import Prompter, PromptTooLongError
from ortgdn.engine.engine import Engine
from ortgdn.errors import OrtgdnError


class Conversation:
    """`settings` are options of `Engine.add`, and replace the model's defaults."""

    def __init__(
        self, engine: Engine, system: str | None, think: bool | None, settings: dict[str, Any]
    ) -> None:
        if engine.tokenizer.template is None:
            raise OrtgdnError("the model has no chat template: use `ortgdn generate`")
        self._engine, self._prompter = engine, Prompter(engine.tokenizer, engine.context_length)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._variables = {} if think is None else {"enable_thinking": think}
        self._settings: dict[str, Any] = {"max_new_tokens": engine.context_length}
        self._settings |= sampling_defaults(engine.folder.path) | settings
        engine.make_request([0], **self._settings)  # refuses a bad one before the first message
        self.history: list[dict[str, str]] = []

    def begin(self, text: str) -> None:
        """Start the reply to a message."""
        message = {"role": "user", "content": text}
        try:
            prompt = self._prompter.chat(
                [*self._opening, *self.history, message], **self._variables
            )
        except PromptTooLongError as error:
            raise OrtgdnError(f"{error}, or start again with /clear") from error
        self.request = self._engine.add(prompt.tokens, **self._settings)
        self._parser = ReplyParser(ReplyFormat(reasoning=prompt.reasoning))
        self.history += [message, {"role": "assistant", "content": "", "reasoning_content": ""}]

    def reply(self) -> Iterator[Delta]:
        """Its pieces, which also go into the history."""
        while self._engine.busy:
            for update in self._engine.step():
                delta = self._parser.feed(update.text, update.finish_reason)
                self.history[-1]["content"] += delta.content
                self.history[-1]["reasoning_content"] += delta.reasoning
                yield delta

    def interrupt(self) -> None:
        """End the reply where it is. A signal handler may call this."""
        self._engine.abort(self.request)
