"""Pixels on their way to the tower, and its rows for them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from ortgdn.arrays import Array


class Picture:
    """`pixels` are uint8 `[frames, height, width, 3]`. An image has one frame."""

    def __init__(self, pixels: Array, token_side: int) -> None:
        self.pixels: Array | None = pixels
        """Until it has rows."""
        self.rows: Array | None = None
        """Float `[tokens, hidden size]`, once the tower has run."""
        self.grid = pixels.shape[1] // token_side, pixels.shape[2] // token_side
        """Its tokens down and across."""
        self.tokens = self.grid[0] * self.grid[1]
        summary = hashlib.sha256(repr(pixels.shape).encode())
        summary.update(np.ascontiguousarray(pixels).data)
        self.digest = summary.digest()


class Visual(ABC):
    """An image or a video of which only the header has been read."""

    name: str
    """For messages."""
    tokens: int
    """Of each of its pictures."""
    times: Sequence[float] = ()
    """A video's pictures' places in it, in seconds."""
    source_pixels: int
    """How many must be decoded."""
    key: bytes | None = None
    """Equal keys give equal pictures."""
    pictures: Sequence[Picture] = ()
    """Once they have been made."""

    @abstractmethod
    def decode(self) -> Iterator[Array]:
        """The pixels of each picture."""


def key_of_files(files: Sequence[object], *settings: object) -> bytes | None:
    """None unless all are bytes."""
    digests = [hashlib.sha256(file).digest() for file in files if isinstance(file, bytes)]
    whole = len(digests) == len(files)
    return hashlib.sha256(repr((digests, settings)).encode()).digest() if whole else None
