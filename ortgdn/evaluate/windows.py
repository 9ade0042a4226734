"""A text to score, cut into windows of tokens."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.folder import ModelFolder
from ortgdn.tokenizer import Tokenizer, require_in_vocabulary
from ortgdn.tokenizer.pieces import pieces_in

_CHARACTERS_A_PIECE = 2**16


class TextWindows:
    """A file's tokens, read a piece at a time. All the models must spell it alike."""

    def __init__(self, file: Path, folders: Sequence[ModelFolder]) -> None:
        if not file.exists() or file.is_dir():
            raise OrtgdnError(f"{file} is not a file: give a text to score")
        self._file, self._vocab_size = file, folders[0].vocab_size
        self._tokenizers = [Tokenizer(folder.path) for folder in folders]
        self.estimated_tokens = 0

    def windows(self, context: int) -> Iterator[Array]:
        """Each has `context` inputs and the token after them, which starts the next."""
        pending: list[int] = []
        tokens_read = bytes_read = 0
        for piece in pieces_in(self._file, _CHARACTERS_A_PIECE):
            tokens = self._encode(piece)
            tokens_read, bytes_read = tokens_read + len(tokens), bytes_read + len(piece.encode())
            self.estimated_tokens = int(
                tokens_read * max(self._file.stat().st_size / bytes_read, 1)
            )
            pending += tokens
            while len(pending) > context:
                yield np.array(pending[: context + 1])
                del pending[:context]
        if len(pending) > 1:
            yield np.array(pending)

    def _encode(self, piece: str) -> list[int]:
        tokens, *others = (tokenizer.encode(piece) for tokenizer in self._tokenizers)
        if any(other != tokens for other in others):
            raise OrtgdnError(
                "the models' tokenizers split the text differently: compare two exports"
            )
        require_in_vocabulary(tokens, self._vocab_size)
        return tokens
