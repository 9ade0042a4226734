"""One user's conversation with a model."""

from collections.abc import Iterator
from typing import Any

from ortgdn.chat.assistant import Assistant, Chat
from ortgdn.chat.content import concatenated
from ortgdn.chat.parser import Delta
from ortgdn.engine.engine import Engine
from ortgdn.errors import ContextFull, OrtgdnError
from ortgdn.vision.parts import Part
from ortgdn.vision.sources import Reader


class Conversation:
    """`settings` are options of `Engine.add`, and replace the model's defaults."""

    def __init__(
        self, engine: Engine, system: str | None, think: bool | None, settings: dict[str, Any]
    ) -> None:
        if engine.tokenizer.template is None:
            raise OrtgdnError("the model has no chat template: use `ortgdn generate`")
        self._engine, self._settings = engine, settings
        self._assistant = Assistant(engine, {} if think is None else {"enable_thinking": think})
        self._assistant.continuations([[0]], None, 1, **settings)  # refuses a bad setting at once
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.history: list[dict[str, Any]] = []
        self.attached: list[Part] = []
        """For the next message."""

    def attach(self, kind: str, source: str) -> None:
        """An image or a video. It is read now, so that the history does not change with a file."""
        part = {"type": kind, kind: Reader()(source)}
        self._engine.sight.open([part])
        self.attached.append(part)

    def begin(self, text: str) -> None:
        """Start the reply to a message."""
        message = {"role": "user", "content": concatenated([self.attached, text])}
        self.attached = []
        try:
            chat = Chat([*self._opening, *self.history, message])
            [self._reply] = self._assistant.replies(chat, **self._settings)
        except ContextFull as error:
            raise OrtgdnError(f"{error}, or start again with /clear") from error
        self.request = self._engine.submit(self._reply.request)
        self.history += [message, {"role": "assistant", "content": "", "reasoning_content": ""}]

    def reply(self) -> Iterator[Delta]:
        """Its pieces, which also go into the history."""
        while self._engine.busy:
            for update in self._engine.step():
                delta = self._reply.add([update])
                self.history[-1]["content"] += delta.content
                self.history[-1]["reasoning_content"] += delta.reasoning
                yield delta

    def interrupt(self) -> None:
        """End the reply where it is. A signal handler may call this."""
        self._engine.abort(self.request)
