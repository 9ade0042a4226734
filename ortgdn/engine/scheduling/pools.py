"""Who holds which KV block and which state slot."""

from collections.abc import Iterable


class Holders:
    """How many hold each of some numbered rows."""

    def __init__(self, rows: int) -> None:
        self.counts = [0] * rows
        self.held = 0
        """The rows that have any holder."""

    def add(self, rows: Iterable[int]) -> None:
        counts, first = self.counts, 0
        for row in rows:
            first += not counts[row]
            counts[row] += 1
        self.held += first

    def remove(self, rows: Iterable[int]) -> list[int]:
        """Returns those that have lost their last holder."""
        counts, freed = self.counts, []
        for row in rows:
            counts[row] -= 1
            if not counts[row]:
                freed.append(row)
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
        rows = [self._free.pop() for _ in range(count)]
        self.share(rows)
        return rows

    def share(self, rows: Iterable[int]) -> None:
        self.holders.add(rows)

    def release(self, rows: Iterable[int]) -> None:
        self._free += self.holders.remove(rows)
