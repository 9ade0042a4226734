"""Text from tokens as they come, at a cost that is linear in their number."""

from tokenizers.decoders import DecodeStream

from ortgdn.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4
"""In bytes, and so in tokens."""


class TextStream:
    """Holds a character back until all its bytes are in.

    `DecodeStream` waits while the text ends in U+FFFD, and decodes all that it holds again for
    each token. But only the last character can still change, so a long wait is cut short here.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._backend = tokenizer, tokenizer.backend
        self._stream = DecodeStream(skip_special_tokens=False)
        self._held: list[int] = []
        self._told = 0
        """Characters of the held tokens that were given out already."""

    def add(self, token: int) -> str:
        if not self._backend.id_to_token(token):  # models have spare rows, which spell nothing
            return ""
        try:
            piece: str | None = self._stream.step(self._backend, token)
        except Exception:  # a decoder that falls back on bytes has taken back text that it gave
            self._stream = DecodeStream(skip_special_tokens=False)
            self._held.append(token)
            return self.close()
        if piece is not None:
            piece, self._held, self._told = piece[self._told :], [], 0
            return piece
        self._held.append(token)
        if len(self._held) < 2 * _LONGEST_CHARACTER:
            return ""
        piece = self._tokenizer.decode(self._held)[self._told : -1]
        self._held = self._held[-_LONGEST_CHARACTER:]
        self._told = max(len(self._tokenizer.decode(self._held)) - 1, 0)
        self._stream = DecodeStream(self._held, skip_special_tokens=False)
        return piece

    def close(self) -> str:
        """What was held back."""
        piece = self._tokenizer.decode(self._held)[self._told :] if self._held else ""
        self._held, self._told = [], 0
        return piece
