"""What later requests may refer to, as JSON in memory. The least recently used goes first."""

import threading
from typing import Any

from cachetools import LRUCache
from pydantic_core import to_json

_BYTES_AN_ENTRY = 400
"""Beside its JSON."""


class Store:
    """Any thread may call it."""

    def __init__(self, most_bytes: int) -> None:
        self._entries: LRUCache[str, bytes] = LRUCache(most_bytes, _size)
        self._lock = threading.Lock()

    def put(self, key: str, value: Any) -> None:
        if _size(data := to_json(value)) <= self._entries.maxsize:
            with self._lock:
                self._entries[key] = data

    def get(self, key: str) -> bytes | None:
        with self._lock:
            return self._entries.get(key)

    def drop(self, key: str) -> None:
        with self._lock:
            self._entries.pop(key, None)


def _size(data: bytes) -> int:
    return len(data) + _BYTES_AN_ENTRY
