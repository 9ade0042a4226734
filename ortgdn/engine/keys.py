"""What a state was computed from, in a form that compares quickly."""

import hashlib
import secrets
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ortgdn.arrays import Array
from ortgdn.vision.pictures import Picture

Key = bytes
"""An entry for each token: its id, or a negative digest if that does not say what was fed."""
ENTRY = 8
"""Its bytes."""
_SECRET = secrets.token_bytes(16)
"""Keeps one client from making a digest that equals another's."""


@dataclass(frozen=True, slots=True)
class PromptKey:
    """A prompt as the prefix cache sees it."""

    key: Key
    salt: bytes = b""
    """Prompts share nothing unless their salts are equal."""
    system_end: int = 0
    question_end: int = 0
    reply_start: int = 0
    """These three are as in `Landmarks`."""


def key_of(tokens: Sequence[int]) -> Key:
    return array("q", tokens).tobytes()


def digest(*parts: bytes | Array) -> bytes:
    """An entry that is no token's id."""
    summary = hashlib.blake2b(digest_size=ENTRY, key=_SECRET)
    for part in parts:
        summary.update(bytes(part))
    return key_of([int.from_bytes(summary.digest(), signed=True) | -(2**63)])


def key_with_digests(
    key: Key,
    embeddings: Mapping[int, Array],
    pictures: Mapping[int, Picture],
    positions: Array | None,
) -> Key:
    """Mark the tokens that have rows of their own, or positions that do not just count on.

    Of a picture, the first token is enough: its other rows and all later positions follow from it.
    """
    entries = bytearray(key)

    def mix(token: int, more: bytes | Array) -> None:
        place = slice(token * ENTRY, (token + 1) * ENTRY)
        entries[place] = digest(bytes(entries[place]), more)

    for start, rows in embeddings.items():
        for token, row in enumerate(rows, start):
            mix(token, row)
    for start, picture in pictures.items():
        mix(start, picture.digest)
    if positions is not None:
        counted = np.append(0, np.maximum.accumulate(positions.max(axis=0))[:-1] + 1)
        for token in np.flatnonzero((positions != counted).any(axis=0)).tolist():
            mix(token, positions[:, token])
    return bytes(entries)


def shared_length(first: Key | memoryview, second: Key | memoryview) -> int:
    """How many leading tokens two keys have in common."""
    count = min(len(first), len(second)) // ENTRY
    differ = np.frombuffer(first, np.int64, count) != np.frombuffer(second, np.int64, count)
    return int(differ.argmax()) if differ.any() else count
