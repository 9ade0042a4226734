"""A reply's text as its tokens come, up to the first stop string."""

from collections.abc import Sequence

from ortgdn.tokenizer import Tokenizer
from ortgdn.tokenizer.stream import TextStream


class Reply:
    """Without stop strings, no step depends on the text, so tokens are decoded only by `news`."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self._stream, self._stops = TextStream(tokenizer), stops
        self._undecoded: list[int] = []
        self._pieces: list[str] = []
        self._told = 0
        self._held = ""
        """The end of the text, which may be the start of a stop string."""
        self._stopped = False

    @property
    def text(self) -> str:
        return "".join(self._pieces)

    def add(self, token: int, may_stop: bool) -> bool:
        """True if that completes a stop string."""
        if not self._stops:
            self._undecoded.append(token)
            return False
        return self._append(self._stream.add(token), may_stop)

    def close(self, may_stop: bool) -> bool:
        """Release what was held back. True if the text ends at a stop string."""
        self._decode()
        if not self._stopped and not self._append(self._stream.close(), may_stop):
            self._pieces.append(self._held)
            self._held = ""
        return self._stopped

    def news(self) -> str:
        """The text that has become certain since the last call."""
        self._decode()
        told, self._told = self._told, len(self._pieces)
        return "".join(self._pieces[told:])

    def _decode(self) -> None:
        while self._undecoded:
            self._pieces.append(self._stream.add(self._undecoded.pop(0)))

    def _append(self, piece: str, may_stop: bool) -> bool:
        held = self._held + piece
        # Only a stop string that ends in this piece counts: an earlier one came too soon.
        starts = ((held.find(s, max(len(self._held) - len(s) + 1, 0)), s) for s in self._stops)
        if may_stop and (found := [(at + len(stop), at) for at, stop in starts if at >= 0]):
            self._pieces.append(held[: min(found)[1]])
            self._stopped = True
            return True
        certain = len(held)
        if self._stops:
            certain = next(
                at for at in range(certain + 1) if any(s.startswith(held[at:]) for s in self._stops)
            )
        self._pieces.append(held[:certain])
        self._held = held[certain:]
        return False
