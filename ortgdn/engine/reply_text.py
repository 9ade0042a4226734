"""A reply's text as its tokens come, up to the first stop string."""

from collections import deque

from ortgdn.stops import StopFinder
from ortgdn.tokenizer import Tokenizer
from ortgdn.tokenizer.stream import TextStream


class ReplyText:
    """Without stop strings, no step depends on the text, so tokens are decoded only by `news`."""

    def __init__(self, tokenizer: Tokenizer, stops: list[str]) -> None:
        self._stream, self._stops = TextStream(tokenizer), StopFinder(stops) if stops else None
        self._undecoded: deque[int] = deque()
        self._pieces: list[str] = []
        self._told = 0

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, token: int, may_stop: bool) -> bool:
        """True if that completes a stop string."""
        if not self._stops:
            self._undecoded.append(token)
            return False
        self._pieces.append(self._stops.add(self._stream.add(token), may_stop))
        return self._stops.found is not None

    def close(self, may_stop: bool) -> bool:
        """Release what was held back. True if the text ends at a stop string."""
        if not self._stops:
            self._decode()
            self._pieces.append(self._stream.close())
            return False
        if self._stops.found is None:
            self._pieces += self._stops.add(self._stream.close(), may_stop), self._stops.release()
        return self._stops.found is not None

    def news(self) -> str:
        """The text that has become certain since the last call."""
        self._decode()
        told, self._told = self._told, len(self._pieces)
        return "".join(self._pieces[told:])

    def _decode(self) -> None:
        while self._undecoded:
            self._pieces.append(self._stream.add(self._undecoded.popleft()))
