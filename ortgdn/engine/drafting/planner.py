"""How many tokens to draft, from what rounds have cost and how many drafts have stood."""

from collections import defaultdict, deque

_LENGTHS = (0, 1, 2, 3, 5)
_SAMPLES = 5
"""A cost is the least of so many rounds, which hides those that record a CUDA graph."""
_TRIALS = 3
_MEMORY = 0.97
"""What remains of the acceptance record after each draft that was verified."""
_PROBE_SHARE = 0.01
"""Of all time, what may be lost on rounds that keep the estimates fresh."""


class DraftPlanner:
    """Each draft is taken to stand with one probability if all before it do."""

    def __init__(self, most: int) -> None:
        self._lengths = sorted({most, *(length for length in _LENGTHS if length < most)})
        self._costs: dict[tuple[int, int], deque[float]] = defaultdict(
            lambda: deque(maxlen=_SAMPLES)
        )
        self._stood, self._tried = 1.6, 2.0
        self._allowance = 0.0
        self._probes = 0

    def choose(self, lanes: int) -> int:
        """The drafts for each of so many requests in the next round."""
        rate, size = self._stood / self._tried, lanes.bit_length()
        costs, cost = {}, 0.0
        for length in self._lengths:  # until it is known, a longer round is hoped to cost no more
            seen = self._costs[size, length]
            cost = min(seen) if len(seen) >= _TRIALS else cost
            costs[length] = cost
        if not costs[0]:
            return 0
        gains = {length: sum(rate**i for i in range(length + 1)) for length in self._lengths}
        best = max(self._lengths, key=lambda length: gains[length] / costs[length])
        at = self._lengths.index(best)
        neighbours = [self._lengths[i] for i in (at + 1, at - 1) if 0 <= i < len(self._lengths)]
        probe = neighbours[self._probes % len(neighbours)]
        loss = max(costs[probe] - costs[best] * gains[probe] / gains[best], 0.2 * costs[best])
        if self._allowance < loss:
            return best
        self._allowance = 0
        self._probes += 1
        return probe

    def record_round(self, lanes: int, length: int, seconds: float) -> None:
        self._costs[lanes.bit_length(), length].append(seconds)
        self._allowance += _PROBE_SHARE * seconds

    def record_draft(self, drafted: int, accepted: int) -> None:
        """A drafter that had no guess has missed."""
        self._stood = _MEMORY * self._stood + accepted
        self._tried = _MEMORY * self._tried + accepted + (accepted < max(drafted, 1))
