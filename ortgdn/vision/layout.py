"""Where a prompt's pictures stand, and the rotary positions that follow from that."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.tokenizer import Tokenizer
from ortgdn.vision.pictures import Picture, Visual
from ortgdn.vision.settings import END_TOKEN, IMAGE_TOKEN, START_TOKEN, VIDEO_TOKEN


class Layout(NamedTuple):
    tokens: list[int]
    """With a placeholder for each row of each picture."""
    starts: list[tuple[Visual, list[int]]]
    """The first token of each picture."""


class Placeholders:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids = {
            text: tokenizer.backend.token_to_id(text)
            for text in (IMAGE_TOKEN, VIDEO_TOKEN, START_TOKEN, END_TOKEN)
        }

    def expand(self, tokens: list[int], visuals: Sequence[Visual]) -> Layout:
        """`tokens` has one placeholder for each of `visuals`, as a chat template writes them."""
        places: dict[int, Visual] = {}
        for kind, pad in (("image", IMAGE_TOKEN), ("video", VIDEO_TOKEN)):
            if given := [visual for visual in visuals if bool(visual.times) == (kind == "video")]:
                found = np.flatnonzero(np.array(tokens) == self._id(pad)).tolist()
                if len(found) != len(given):
                    raise OrtgdnError(
                        f"the prompt has {len(found)} of {pad} for {len(given)} {kind}s: it, or "
                        f"the chat template, must write {START_TOKEN}{pad}{END_TOKEN} for each"
                    )
                places |= zip(found, given, strict=True)
        layout, done = Layout([], []), 0
        for place, visual in sorted(places.items()):
            around = tokens[max(place - 1, done) : place] + tokens[place + 1 : place + 2]
            # Each of a video's pictures gets a wrapper of its own instead.
            unwrap = bool(visual.times) and around == [self._id(START_TOKEN), self._id(END_TOKEN)]
            layout.tokens.extend(tokens[done : place - unwrap])
            layout.starts.append((visual, self._write(visual, layout.tokens)))
            done = place + 1 + unwrap
        layout.tokens.extend(tokens[done:])
        return layout

    def _write(self, visual: Visual, tokens: list[int]) -> list[int]:
        if not visual.times:
            tokens += [self._id(IMAGE_TOKEN)] * visual.tokens
            return [len(tokens) - visual.tokens]
        starts = []
        for time in visual.times:
            tokens += [*self._tokenizer.encode(f"<{time:.1f} seconds>"), self._id(START_TOKEN)]
            starts.append(len(tokens))
            tokens += [*[self._id(VIDEO_TOKEN)] * visual.tokens, self._id(END_TOKEN)]
        return starts

    def _id(self, text: str) -> int:
        if (token := self._ids[text]) is None:
            raise OrtgdnError(f"the tokenizer has no {text}: use the one that came with the model")
        return int(token)


def rotary_positions(length: int, pictures: Mapping[int, Picture]) -> Array:
    """`[3, length]`, in time, height and width. `pictures` are by their first token, in order.

    Text counts on along all three. A picture spreads out from one position, and takes up as many
    as its longer side has tokens.
    """
    positions = np.tile(np.arange(length, dtype=np.int32), (3, 1))
    shift, done = 0, 0
    for start, picture in pictures.items():
        positions[:, done:start] += shift
        done = start + picture.tokens
        positions[:, start:done] = np.indices((1, *picture.grid)).reshape(3, -1) + start + shift
        shift += max(picture.grid) - picture.tokens
    positions[:, done:] += shift
    return positions
