"""Who holds which KV block and which state slot."""

from collections.abc import Sequence

import numpy as np


class Holders:
    """How many hold each of some numbered rows. No call may name a row twice."""

    def __init__(self, rows: int) -> None:
        self.counts = np.zeros(rows, np.int32)
        self.held = 0
        """The rows that have any holder."""

    def add(self, rows: Sequence[int]) -> None:
        places = np.asarray(rows, np.intp)
        self.counts[places] = counts = self.counts[places] + 1
        self.held += int(np.count_nonzero(counts == 1))

    def remove(self, rows: Sequence[int]) -> list[int]:
        """Returns those that have lost their last holder."""
        places = np.asarray(rows, np.intp)
        self.counts[places] = counts = self.counts[places] - 1
        freed: list[int] = places[counts == 0].tolist()
        self.held -= len(freed)
        return freed


class Pool:
    """Rows that are free once nobody holds them.

    The row freed last is taken first, so no more memory is touched than was ever needed at once.
    """

    def __init__(self, size: int, first: int = 0) -> None:
        self.size, self.holders = size, Holders(first + size)
        self._free = list(range(first + size - 1, first - 1, -1))

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        rows = self._free[: -count - 1 : -1]
        del self._free[len(self._free) - count :]
        self.share(rows)
        return rows

    def share(self, rows: Sequence[int]) -> None:
        self.holders.add(rows)

    def release(self, rows: Sequence[int]) -> None:
        self._free += self.holders.remove(rows)
