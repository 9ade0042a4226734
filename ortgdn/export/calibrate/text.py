"""The user's calibration text, as rows of tokens."""

import itertools
import random
from pathlib import Path

import numpy as np

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.tokenizer import Tokenizer, require_in_vocabulary
from ortgdn.tokenizer.pieces import pieces_in

_CHARACTERS_A_PIECE, _MOST_PIECES = 2048, 512
_FEWEST_ROWS = 4


class Text:
    """A seeded sample from all over a file, which is read once and never held whole."""

    def __init__(self, file: Path) -> None:
        self.file, chance = file, random.Random(0)
        kept: list[tuple[int, str]] = []
        try:
            for index, piece in enumerate(pieces_in(file, _CHARACTERS_A_PIECE)):
                if "\0" in piece:  # UTF-16 without its mark, or no text at all
                    raise OrtgdnError(f"{file} is not UTF-8 text: save it as that")
                if index < _MOST_PIECES:
                    kept.append((index, piece))
                elif (place := chance.randrange(index + 1)) < _MOST_PIECES:
                    kept[place] = index, piece
        except OSError as error:
            raise OrtgdnError(
                f"cannot read the calibration text {file}: {error.strerror}"
            ) from error
        self._pieces = [piece for _, piece in sorted(kept)]
        if not any(map(str.strip, self._pieces)):
            raise OrtgdnError(f"{file} is empty: give a text, or leave --calibration out")

    def rows(self, tokenizer: Tokenizer | None, vocab_size: int, count: int, length: int) -> Array:
        """`[count or fewer, length]`, in no order."""
        if tokenizer is None:
            raise OrtgdnError(
                f"the checkpoint has no tokenizer to read {self.file} with: leave --calibration out"
            )
        tokens = list(itertools.chain.from_iterable(map(tokenizer.encode, self._pieces)))
        require_in_vocabulary(tokens, vocab_size)
        if len(tokens) < _FEWEST_ROWS * length:
            raise OrtgdnError(
                f"{self.file} has {len(tokens):,} tokens, but calibration needs "
                f"{_FEWEST_ROWS * length:,} and can use {count * length:,}: give a longer text, "
                "or leave --calibration out"
            )
        rows = np.reshape(tokens[: len(tokens) // length * length], (-1, length))
        return np.random.default_rng(0).permutation(rows)[:count]
