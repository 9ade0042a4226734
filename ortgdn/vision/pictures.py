"""Pixels on their way to the tower, and its rows for them."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np

from ortgdn.reference.elementwise import Array
from ortgdn.vision.settings import VisionSettings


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

    name = "an image"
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


def tower_inputs(pixels: Array, settings: VisionSettings) -> tuple[Array, Array]:
    """`pixel_values` `[patches, 3 * frames * patch_size^2]` and `image_grid_thw` `[1, 3]`.

    The patches of a token follow one another, and a patch is colour by frame by row by column.
    """
    patch, merge, side = settings.patch_size, settings.merge_size, settings.token_side
    frames, height, width, colours = pixels.shape
    cut = pixels.reshape(frames, height // side, merge, patch, width // side, merge, patch, colours)
    ordered = cut.transpose(1, 4, 2, 5, 7, 0, 3, 6).reshape(-1, colours, frames, patch * patch)
    mean, std = (
        (np.array(each) / settings.rescale_factor).astype(np.float32).reshape(colours, 1, 1)
        for each in (settings.image_mean, settings.image_std)
    )
    values = np.empty((*ordered.shape[:2], settings.temporal_patch_size, patch * patch), np.float32)
    np.divide(ordered - mean, std, out=values)
    return values.reshape(len(values), -1), np.array([[1, height // patch, width // patch]], "i8")
