"""A batch as the inputs of the step graph. Each input is a run of 32-bit words."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, compress

import numpy as np

from ortgdn.arrays import Array
from ortgdn.engine.execution.sampling_inputs import NO_SAMPLING, SamplingInputs
from ortgdn.engine.execution.words import Words, fill
from ortgdn.engine.scheduling.batch import Piece
from ortgdn.schemas import MOST_CAPTURED

_MOST_PADDED = 4096
"""Tokens: a whole chunk of a prompt. Graphs use the same activations' memory as plain runs."""
_CROWD = 16
"""A step with prompts has many sizes, so it counts more requests than this in such units."""


@dataclass(slots=True)
class StepInputs:
    words: dict[str, Words]
    """Under `ids`, `UNSEEN` still stands for tokens on the device."""
    max_length: int
    short_requests: tuple[int, int]
    """In a step with prompts: so many of the first requests have at most so many tokens."""
    first_rows: list[int]
    """Where each piece's chosen tokens start among the outputs, or -1."""
    scored_rows: list[int]
    """The same for its scores."""
    repeats: bool
    """Whether its sizes are among the few that short steps are padded to."""


class InputWriter:
    def __init__(self, vocab_size: int, *, verifies: bool, pads: bool) -> None:
        self._verifies, self.pads = verifies, pads
        self._sampling = SamplingInputs(vocab_size)

    def write(self, pieces: Sequence[Piece]) -> StepInputs:
        """It works on columns of the pieces, because a loop over 128 is a tenth of a fast step."""
        seats, computed, tokens, chooses, drafts, scored = zip(*pieces, strict=True)
        ids, lengths = [*chain.from_iterable(tokens)], [*map(len, tokens)]
        offsets, longest, scores = [*accumulate(lengths, initial=0)], max(lengths), any(scored)
        slots, blocks = [seat.slot for seat in seats], [seat.blocks for seat in seats]
        *starts, _ = accumulate(map(len, blocks), initial=0)
        plain = all(seat.request.plain for seat in compress(seats, chooses))
        if longest == 1 and all(chooses) and not scores:
            rows, first_rows, scored_rows = offsets[:-1], offsets[:-1], offsets[:-1]
        else:
            rows, first_rows, scored_rows = _rows(pieces, offsets)

        embedding_rows, embeddings = _embeddings(pieces, offsets)
        repeats = self.pads and len(ids) <= _MOST_PADDED and not (scores or embedding_rows)
        row_count, short = 1, _short_requests(lengths) if longest > MOST_CAPTURED else (0, 0)
        if repeats:
            longest, row_count = _pad(ids, offsets, longest, len(rows))
        requests = len(offsets) - 1
        pasts = fill([*computed], requests, 0)
        words: dict[str, Words] = {
            "ids": ids,
            "cu_seqlens": offsets,
            "state_slots": fill(slots, requests, -1),
            "past_lengths": pasts,
            "table_starts": fill(starts, requests, -1),
            "rows": fill(rows, row_count, len(ids) - 1),  # an earlier one costs the last layer more
            "position_ids": _positions(pieces, offsets, pasts),
            "embedding_rows": embedding_rows,
            "embeddings": embeddings,
        }
        if self._verifies:
            guesses, frozen = [-1] * len(rows), [0] * requests
            for index, draft in enumerate(drafts):
                if draft.tokens:
                    first, frozen[index] = first_rows[index], 1
                    guesses[first : first + len(draft.tokens)] = draft.tokens
            words["drafts"] = guesses
            words["first_rows"] = fill(first_rows, requests, -1)
            words["frozen"] = frozen
        words |= NO_SAMPLING if plain and not scores else self._sampling.write(pieces, len(rows))
        words["block_table"] = np.frombuffer(b"".join(blocks), np.int32)
        return StepInputs(words, longest, short, first_rows, scored_rows, repeats)


def _rows(pieces: Sequence[Piece], offsets: list[int]) -> tuple[list[int], list[int], list[int]]:
    """The tokens that need logits, and `StepInputs`' two lists of places among them."""
    rows: list[int] = []
    first_rows, scored_rows = [], []
    for piece, start, end in zip(pieces, offsets, offsets[1:], strict=False):
        scored_rows.append(len(rows))
        if piece.scored:
            rows += range(start, start + len(piece.scored))
        first_rows.append(len(rows) if piece.chooses else -1)
        if piece.chooses:
            rows += range(end - 1 - len(piece.draft.tokens), end)
    return rows, first_rows, scored_rows


def _short_requests(lengths: list[int]) -> tuple[int, int]:
    count = next(index for index, length in enumerate(lengths) if length > MOST_CAPTURED)
    count -= count % _CROWD
    return count, MOST_CAPTURED if max(lengths[:count], default=0) > 1 else 1


def _positions(pieces: Sequence[Piece], offsets: list[int], pasts: list[int]) -> Array:
    """`[3 * T]`. They are the tokens' cache rows, unless a request brought its own."""
    bounds, positions = np.array(offsets), np.empty((3, offsets[-1]), np.int32)
    shifts = np.repeat(np.array(pasts) - bounds[:-1], bounds[1:] - bounds[:-1])
    positions[:] = np.arange(offsets[-1]) + shifts
    for piece, offset in zip(pieces, offsets, strict=False):
        if (request := piece.seat.request).positions is not None:
            own = positions[:, offset : offset + len(piece.tokens)]
            given = request.positions[:, piece.start : piece.start + len(piece.tokens)]
            own += request.position_shift
            own[:, : given.shape[1]] = given
    return positions.ravel()


def _embeddings(pieces: Sequence[Piece], offsets: list[int]) -> tuple[list[int], Words]:
    """The tokens of the step that have rows of their own, and those rows."""
    places: list[int] = []
    parts = []
    for piece, offset in zip(pieces, offsets, strict=False):
        if not ((request := piece.seat.request).embeddings or request.pictures):
            continue
        for first, rows in request.given_rows():
            start = max(first, piece.start)
            end = min(first + len(rows), piece.start + len(piece.tokens))
            if start < end:
                places += range(offset + start - piece.start, offset + end - piece.start)
                parts.append(rows[start - first : end - first])
    return places, np.concatenate(parts).ravel().view(np.int32) if parts else ()


def _pad(ids: list[int], offsets: list[int], longest: int, rows: int) -> tuple[int, int]:
    """Add tokens, and requests without a slot or blocks to own them. Returns a bound on lengths,
    and the padded number of `rows`."""
    if longest <= MOST_CAPTURED:
        fill(ids, _padded(len(ids)), 0)
        longest, rows = MOST_CAPTURED if longest > 1 else 1, len(ids)
    elif (requests := len(offsets) - 1) <= _CROWD:
        fill(ids, _padded(len(ids), 64 if len(ids) > 64 else MOST_CAPTURED), 0)
        longest, rows = len(ids), max(_padded(rows), 1)
    else:
        fill(ids, _padded(max(len(ids), 64), 128 if len(ids) > 512 else 64), 0)
        fill(offsets, _padded(requests, _CROWD) + 2, len(ids))
        return len(ids), _padded(max(rows, requests), _CROWD)
    while offsets[-1] < len(ids):
        offsets.append(min(offsets[-1] + longest, len(ids)))
    fill(offsets, _padded(len(offsets) - 1) + 1, len(ids))
    return longest, rows


def _padded(size: int, unit: int = MOST_CAPTURED) -> int:
    return size if size <= unit else size + -size % unit
