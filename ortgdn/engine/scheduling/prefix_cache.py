"""Checkpoints: the recurrent state after some tokens, with the KV blocks of those tokens.

Keys without a state are useless, since rebuilding the state recomputes them. So the cache holds
only checkpoints, no more than there are state slots, which is few enough to search in turn.
"""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ortgdn.engine.scheduling.pools import Pool

Key = bytes
"""Tokens, in a form that compares quickly."""
TOKEN_BYTES = 4


def key_of(tokens: Sequence[int]) -> Key:
    return array("i", tokens).tobytes()


def shared_length(key: Key, others: Iterable[Key], least: int) -> int:
    """The most leading tokens that `key` has in common with any other; 0 if under `least`."""
    opening, tokens = key[: least * TOKEN_BYTES], np.frombuffer(key, np.int32)
    longest = 0
    for other in others if len(tokens) >= least else ():
        if other.startswith(opening):
            theirs = np.frombuffer(other, np.int32)[: len(tokens)]
            equal = tokens[: len(theirs)] == theirs
            longest = max(longest, len(equal) if equal.all() else int(equal.argmin()))
    return longest


@dataclass(frozen=True)
class Checkpoint:
    length: int
    slot: int
    blocks: list[int]


class PrefixCache:
    """It holds rows of the pools that requests draw on, and gives up the least recently used."""

    def __init__(self, blocks: Pool, slots: Pool) -> None:
        self._blocks, self._slots = blocks, slots
        self.checkpoints: dict[Key, Checkpoint] = {}

    def find(self, key: Key) -> Checkpoint | None:
        """The latest checkpoint before the last token of `key`, which has to run for its logits.

        The earliest counts as used too, since other conversations are likely to share it.
        """
        found = [
            known for known in self.checkpoints if len(known) < len(key) and key.startswith(known)
        ]
        if not found:
            return None
        self.touch(min(found, key=len))
        return self.touch(max(found, key=len))

    def touch(self, key: Key) -> Checkpoint | None:
        if checkpoint := self.checkpoints.pop(key, None):
            self.checkpoints[key] = checkpoint
        return checkpoint

    def add(self, key: Key, slot: int, blocks: list[int]) -> None:
        self._slots.share([slot])
        self._blocks.share(blocks)
        self.checkpoints[key] = Checkpoint(len(key) // TOKEN_BYTES, slot, blocks)

    def make_room(self, pool: Pool, count: int) -> bool:
        """Evict until `pool` has so many free rows. False if that was not enough."""
        while pool.free < count and self.checkpoints:
            self.evict()
        return pool.free >= count

    def evict(self) -> None:
        checkpoint = self.checkpoints.pop(next(iter(self.checkpoints)))
        self._slots.release([checkpoint.slot])
        self._blocks.release(checkpoint.blocks)
