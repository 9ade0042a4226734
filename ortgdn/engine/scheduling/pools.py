"""Who holds which KV block and which state slot."""

from collections.abc import Sequence

import numpy as np

_FEW_ROWS = 48
"""For so many, a loop takes less time than calling NumPy."""


class Holders:
    """How many hold each of some numbered rows. No call may name a row twice."""

    def __init__(self, rows: int) -> None:
        self.counts = np.zeros(rows, np.int32)
        self._view = self.counts.data
        self.held = 0
        """The rows that have any holder."""

    def add(self, rows: Sequence[int]) -> None:
        self.held += len(self._change(rows, by=1, to=1))

    def remove(self, rows: Sequence[int]) -> list[int]:
        """Returns those that have lost their last holder."""
        freed = self._change(rows, by=-1, to=0)
        self.held -= len(freed)
        return freed

    def _change(self, rows: Sequence[int], by: int, to: int) -> list[int]:
        """Returns the rows whose count has come `to` that."""
        if len(rows) <= _FEW_ROWS:
            view = self._view
            for row in rows:
                view[row] += by
            return [row for row in rows if view[row] == to]
        places = np.asarray(rows, np.intp)
        self.counts[places] = counts = self.counts[places] + by
        reached: list[int] = places[counts == to].tolist()
        return reached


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
