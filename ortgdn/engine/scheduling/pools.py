"""Who holds which KV block and which state slot."""

from collections.abc import Iterable


class Pool:
    """Numbered rows with a count of holders each.

    The row freed last is taken first, so no more memory is touched than was ever needed at once.
    """

    def __init__(self, size: int, first: int = 0) -> None:
        self.size = size
        self._free = list(range(first + size - 1, first - 1, -1))
        self._holders = [0] * (first + size)

    @property
    def free(self) -> int:
        return len(self._free)

    def take(self, count: int) -> list[int]:
        rows = [self._free.pop() for _ in range(count)]
        self.share(rows)
        return rows

    def share(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._holders[row] += 1

    def release(self, rows: Iterable[int]) -> None:
        for row in rows:
            self._holders[row] -= 1
            if not self._holders[row]:
                self._free.append(row)
