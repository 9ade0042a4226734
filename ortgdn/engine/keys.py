"""What a state was computed from, in a form that compares quickly."""

import hashlib
import secrets
from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ortgdn.reference.elementwise import Array
from ortgdn.vision.pictures import Picture

Key = bytes
"""A word for each token: its id, or a negative digest if the id alone does not say what was fed."""
WORD = 8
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
    """A word that is no token's id."""
    summary = hashlib.blake2b(digest_size=WORD, key=_SECRET)
    for part in parts:
        summary.update(bytes(part))
    return key_of([int.from_bytes(summary.digest(), signed=True) | -(2**63)])


def key_with_digests(key: Key, embeddings: Mapping[int, Array], positions: Array | None) -> Key:
    """Mark the tokens that have rows of their own, or positions that do not just count on."""
    words = bytearray(key)

    def mix(token: int, more: Array) -> None:
        place = slice(token * WORD, (token + 1) * WORD)
        words[place] = digest(bytes(words[place]), more)

    for start, rows in embeddings.items():
        for token, row in enumerate(rows, start):
            mix(token, row)
    if positions is not None:
        counted = np.append(0, np.maximum.accumulate(positions.max(axis=0))[:-1] + 1)
        for token in np.flatnonzero((positions != counted).any(axis=0)).tolist():
            mix(token, positions[:, token])
    return bytes(words)


def key_with_pictures(key: Key, pictures: Mapping[int, Picture]) -> Key:
    """Mark each picture's first token. Its other rows, and all later positions, follow from it."""
    words = bytearray(key)
    for start, picture in pictures.items():
        place = slice(start * WORD, (start + 1) * WORD)
        words[place] = digest(bytes(words[place]), picture.digest)
    return bytes(words)


def shared_length(first: Key | memoryview, second: Key | memoryview) -> int:
    """How many leading tokens two keys have in common."""
    count = min(len(first), len(second)) // WORD
    differ = np.frombuffer(first, np.int64, count) != np.frombuffer(second, np.int64, count)
    return int(differ.argmax()) if differ.any() else count
