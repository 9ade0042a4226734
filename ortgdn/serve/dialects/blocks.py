"""What Responses and Messages share: one reply, as blocks that open, grow and close in turn."""

import base64
import contextlib
from abc import abstractmethod
from typing import Any

from pydantic_core import to_json

from ortgdn.chat.content import Content, concatenated, content_of
from ortgdn.chat.parser import CallDelta, Delta, ReplyPart
from ortgdn.chat.reply import Reply, source_of
from ortgdn.serve.dialects.body import Json
from ortgdn.serve.dialects.dialect import Dialect

_SEAL = "ortgdn."


class Blocks(Dialect):
    def __init__(self, replies: list[Reply], *, stream: bool) -> None:
        self.replies, self.stream = replies, stream
        [self._reply] = replies
        self._blocks: list[Json] = []
        """Those that have closed."""
        self._open: ReplyPart | None = None
        """The first part of the block that has not."""
        self._texts: list[str] = []
        self._events: list[bytes] = []

    def events(self, reply: Reply, delta: Delta) -> bytes:
        for part in delta.parts:
            if self._open is None or source_of(part) != source_of(self._open):
                self._close()
                self._open = part
                self._begin_block(part)
            self._texts.append(text := part.arguments if isinstance(part, CallDelta) else part.text)
            self._grow_block(self._open, text)
        if reply.finish_reason:
            self._close()
        return self._flush()

    def whole(self) -> Json:
        self.events(self._reply, self._reply.whole())
        return self._response()

    @abstractmethod
    def _begin_block(self, part: ReplyPart) -> None: ...

    @abstractmethod
    def _grow_block(self, part: ReplyPart, text: str) -> None: ...

    @abstractmethod
    def _end_block(self, part: ReplyPart, text: str) -> Json:
        """Gives the whole block."""

    @abstractmethod
    def _response(self) -> Json: ...

    def _close(self) -> None:
        if self._open:
            self._blocks.append(self._end_block(self._open, "".join(self._texts)))
        self._open, self._texts = None, []

    def _emit(self, kind: str, /, **fields: Any) -> None:
        if self.stream:
            self._events.append(
                b"event: %b\ndata: %b\n\n" % (kind.encode(), to_json({"type": kind} | fields))
            )

    def _flush(self) -> bytes:
        events, self._events = self._events, []
        return b"".join(events)


def joined(content: Any) -> Content:
    """Of a string or of a list of blocks, whose texts are not run together."""
    if not isinstance(content, list):
        return content_of(content)
    pieces: list[Content] = []
    for piece in filter(None, (content_of([block]) for block in content)):
        if isinstance(piece, str) and pieces and isinstance(last := pieces[-1], str):
            pieces.append("" if last[-1].isspace() or piece[0].isspace() else "\n")
        pieces.append(piece)
    return concatenated(pieces)


def sealed(reasoning: str) -> str:
    """For the field that clients send back unread. It is encoded, and no secret."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def unsealed(text: str) -> str:
    """Nothing, for what another server sealed."""
    with contextlib.suppress(ValueError):
        return base64.b64decode(text[len(_SEAL) :]).decode() if text.startswith(_SEAL) else ""
    return ""
