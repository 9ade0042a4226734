"""Ending a text, as it comes, before the first of some stop strings."""

from collections.abc import Iterable

from ortgdn.arguments import require_type
from ortgdn.errors import OrtgdnError


def stop_strings(stop: str | Iterable[str] | None) -> list[str]:
    """From a caller's argument."""
    require_type("stop", stop, Iterable | None, "text or a list of texts")
    stops = [stop] if isinstance(stop, str) else list(stop or ())
    for text in stops:
        require_type("a stop string", text, str, "text; token ids go in stop_tokens")
        if not text:
            raise OrtgdnError("a stop string is empty: give it at least one character")
    return stops


class StopFinder:
    def __init__(self, stops: list[str]) -> None:
        self.found: str | None = None
        self._stops, self._held = stops, ""

    def add(self, piece: str, may_stop: bool) -> str:
        """The text that is now sure to come before any stop string.

        Only one that ends in this piece counts, and only if the text `may_stop` there.
        """
        held, stops = self._held + piece, self._stops
        places = ((held.find(s, max(len(self._held) - len(s) + 1, 0)), s) for s in stops)
        if may_stop and (found := [(at + len(stop), at, stop) for at, stop in places if at >= 0]):
            _, at, self.found = min(found)
            self._held = ""
            return held[:at]
        starts = (
            at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stops)
        )
        sure = next(starts, len(held))
        self._held = held[sure:]
        return held[:sure]

    def release(self) -> str:
        """The end of the text, which was held back as the start of a stop string."""
        held, self._held = self._held, ""
        return held
