"""A reply's text as its tokens come, up to the first stop string."""

from collections.abc import Sequence

from ortgdn.tokenizer import TextStream, Tokenizer


class Reply:
    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str]) -> None:
        self.text = ""
        self._stream, self._stops = TextStream(tokenizer), stops
        self._held = ""
        """The end of the text, which may be the start of a stop string."""
        self._stopped = False

    def add(self, token: int) -> bool:
        """True if that completes a stop string."""
        return self._append(self._stream.add([token], last=False))

    def close(self) -> bool:
        """Release what was held back. True if the text ends at a stop string."""
        if not self._stopped and not self._append(self._stream.add([], last=True)):
            self.text += self._held
            self._held = ""
        return self._stopped

    def _append(self, piece: str) -> bool:
        held = self._held + piece
        found = [(at + len(stop), at) for stop in self._stops if (at := held.find(stop)) >= 0]
        if found:
            self.text += held[: min(found)[1]]
            self._stopped = True
            return True
        certain = len(held)
        if self._stops:
            certain = next(
                at for at in range(certain + 1) if any(s.startswith(held[at:]) for s in self._stops)
            )
        self.text += held[:certain]
        self._held = held[certain:]
        return False
