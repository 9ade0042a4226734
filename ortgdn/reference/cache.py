"""The caches of attention and its indexer, padded or paged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.batch import request_spans
from ortgdn.reference.elementwise import Float64, widen


@dataclass(frozen=True)
class Requests:
    """Where tokens lie in a paged cache. A padded row is a request whose cache is one block."""

    cu_seqlens: Array
    past_lengths: Array
    block_table: Array
    table_starts: Array
    ends: Array
    grows_to: int | None = None

    @classmethod
    def read(
        cls, tokens: Sequence[int], padded: Sequence[Array | None], packed: Sequence[Array | None]
    ) -> "Requests":
        """From `seqlens_k` and `total_sequence_length`, or else the first four fields."""
        seqlens_k, total = padded
        if seqlens_k is not None and total is not None:
            (batch, width), ends = tokens, seqlens_k.ravel() + 1
            offsets, own = np.arange(batch + 1) * width, np.arange(batch)
            return cls(offsets, np.maximum(ends - width, 0), own, own, ends, total.item())
        offsets, pasts, table, starts = (x for x in packed if x is not None)
        return cls(offsets, pasts, table, starts, pasts + np.diff(offsets))

    def cache(self, past: Array) -> Float64:
        """Before the new tokens are written."""
        cache = widen(past)
        return cache if self.grows_to is None else _grown(cache, self.past_lengths, self.grows_to)

    def each(self, block_size: int) -> Iterator[tuple[slice, Array, int, Array, Array]]:
        """Its tokens, their cache rows, its end, and the block and the place in it of every row."""
        spans = request_spans(self.cu_seqlens[-1], len(self.ends), self.cu_seqlens)
        for span, past, start, end in zip(
            spans, self.past_lengths, self.table_starts, self.ends, strict=True
        ):
            if start >= 0 and span.start < span.stop:
                held = np.arange(past + span.stop - span.start)
                blocks = self.block_table[start + held // block_size]
                yield span, held[past:], end, blocks, held % block_size


def _grown(cache: Float64, pasts: Array, length: int) -> Float64:
    """Each row's past, and then zeros up to `length` at least."""
    held = np.arange(cache.shape[2])[:, None] < pasts.reshape(-1, 1, 1, 1)
    growth = max(length - cache.shape[2], 0)
    return np.pad(np.where(held, cache, 0), [(0, 0), (0, 0), (0, growth), (0, 0)])
