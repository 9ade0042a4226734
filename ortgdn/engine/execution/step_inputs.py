"""A step's pieces as the inputs of the step graph. Each input is a run of 32-bit words."""

import collections
import struct
import weakref
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ortgdn.engine.request import Request
from ortgdn.engine.scheduling.scheduler import Piece
from ortgdn.errors import OrtgdnError
from ortgdn.reference.elementwise import Array
from ortgdn.schemas import MOST_CAPTURED

Words = Any
"""A list, an `array` or a NumPy array. Floats are given by their bits."""
SETTINGS, OPTIONS = 6, 8
"""The widths of `Sample`'s inputs of these names."""
_UNUSED_OPTIONS = [0, 0, 0, -1, 0, 0, -1, -1]
_NO_SAMPLING: dict[str, Words] = dict.fromkeys(
    ("settings", "options", "positions", "adjustments", "biases", "masks", "proposals"), ()
)
_MOST_PADDED = 4096
"""Tokens: a whole chunk of a prompt. Graphs use the same activations' memory as plain runs."""
_FLOAT = np.finfo(np.float32)


@dataclass(slots=True)
class StepInputs:
    words: dict[str, Words]
    max_length: int
    first_rows: list[int]
    """Of each piece, in `Sample`'s outputs."""
    repeats: bool
    """Whether its sizes are among the few that short steps are padded to."""


class Packer:
    def __init__(self, vocab_size: int, *, verifies: bool, pads: bool) -> None:
        self._vocab_size, self._verifies, self._pads = vocab_size, verifies, pads
        self._choosers: weakref.WeakKeyDictionary[Request, _Chooser] = weakref.WeakKeyDictionary()

    def pack(self, pieces: Sequence[Piece]) -> StepInputs:
        ids: list[int] = []
        table: list[int] = []
        rows: list[int] = []
        offsets, slots, pasts, starts, first_rows = [0], [], [], [], []
        longest, plain = 0, True
        for seat, tokens, draft, chooses in pieces:
            ids += tokens
            offsets.append(len(ids))
            slots.append(seat.slot)
            pasts.append(seat.computed)
            starts.append(len(table))
            table += seat.blocks
            first_rows.append(len(rows) if chooses else -1)
            if chooses:
                rows += range(len(ids) - 1 - len(draft.tokens), len(ids))
                plain = plain and seat.request.plain
            longest = max(longest, len(tokens))

        repeats = self._pads and len(ids) <= _MOST_PADDED
        if repeats:
            longest = _pad(ids, offsets, longest)
        row_count = (
            len(ids)
            if repeats and longest <= MOST_CAPTURED
            else _padded(len(rows))
            if repeats
            else 1
        )
        requests = len(offsets) - 1
        words = {
            "ids": ids,
            "cu_seqlens": offsets,
            "state_slots": _fill(slots, requests, -1),
            "past_lengths": _fill(pasts, requests, 0),
            "table_starts": _fill(starts, requests, -1),
            "rows": _fill(rows, max(row_count, 1), 0),
        }
        if self._verifies:
            drafts = [t for piece in pieces if piece.chooses for t in (*piece.draft.tokens, -1)]
            captured = [len(piece.tokens) if piece.draft.tokens else 0 for piece in pieces]
            words["drafts"] = _fill(drafts, len(rows), -1)
            words["first_rows"] = _fill(first_rows, requests, -1)
            words["capture_count"] = words["frozen"] = _fill(captured, requests, 0)
        words |= _NO_SAMPLING if plain else self._sampling(pieces, len(rows))
        words["block_table"] = table
        return StepInputs(words, longest, first_rows, repeats)

    def _sampling(self, pieces: Sequence[Piece], rows: int) -> dict[str, Words]:
        settings: list[int] = []
        options: list[int] = []
        positions: list[int] = []
        adjustments, biases = array("i"), array("f")
        masks: list[Array] = []
        proposals: list[Array] = []
        for seat, _, draft, chooses in pieces:
            if not chooses:
                continue
            request = seat.request
            if not (chooser := self._choosers.get(request)):
                chooser = self._choosers[request] = _Chooser(request, self._vocab_size)
            chooser.catch_up(request)
            own = [*chooser.options, len(biases), len(chooser.biases), -1]
            adjustments += chooser.adjustments
            biases += chooser.biases
            if (mask := self._mask(request)) is not None:
                own[-1] = len(masks)
                masks.append(mask)
            for row in range(1 + len(draft.tokens)):
                proposes = row < min(len(draft.distributions), len(draft.tokens))
                settings += chooser.settings
                options += (*own, len(proposals) if proposes else -1)
                positions.append(len(request.tokens) + row)
                if proposes:
                    proposals.append(draft.distributions[row])
        options += _UNUSED_OPTIONS * (rows - len(positions))
        settings += _GREEDY * (rows - len(positions))
        return {
            "settings": settings,
            "options": options,
            "positions": _fill(positions, rows, 0),
            "adjustments": adjustments,
            "biases": array("i", biases.tobytes()),
            "masks": np.concatenate(masks) if masks else (),
            "proposals": np.array(proposals, np.float32).ravel().view(np.int32)
            if proposals
            else (),
        }

    def _mask(self, request: Request) -> Array | None:
        """A mask that fails ends its request alone."""
        if request.token_mask is None:
            return None
        size = -(-self._vocab_size // 32)
        try:
            mask = np.asarray(request.token_mask(request.new_tokens)).ravel()
            if mask.dtype not in (np.int32, np.uint32) or len(mask) != size:
                raise OrtgdnError(f"it must give {size} int32 words")
        except Exception as error:  # the caller's code
            request.error = f"the token mask failed: {error}"
            return None
        return mask.astype(np.int32)


class _Chooser:
    """What `Sample` takes for one request, kept up to date as its tokens come."""

    def __init__(self, request: Request, vocab_size: int) -> None:
        s = self._sampling = request.sampling
        self.settings = _bits(
            min(s.temperature, float(_FLOAT.max)),
            max(s.top_p, float(_FLOAT.tiny)),
            s.min_p,
            s.presence_penalty,
            s.frequency_penalty,
            s.repetition_penalty,
        )
        seed = struct.unpack("2i", struct.pack("Q", request.noise_seed))
        self.options = (min(s.top_k, vocab_size), *seed, -1 if s.logprobs is None else s.logprobs)
        self.adjustments, self.biases = array("i"), array("f")
        self._places: dict[int, int] = {}
        self._counted = request.prompt_length
        for token, bias in (s.logit_bias or {}).items():
            self.biases[self._place(int(token))] = bias
        if s.repetition_penalty != 1:
            for token in set(request.tokens[: request.prompt_length]):
                self.adjustments[2 * self._place(token) + 1] = 0

    def catch_up(self, request: Request) -> None:
        if self._sampling.penalises:
            for token, count in collections.Counter(request.tokens[self._counted :]).items():
                at = 2 * self._place(token) + 1
                self.adjustments[at] = max(self.adjustments[at], 0) + count
            self._counted = len(request.tokens)

    def _place(self, token: int) -> int:
        if token not in self._places:
            self._places[token] = len(self.biases)
            self.adjustments.extend((token, -1))
            self.biases.append(0)
        return self._places[token]


def _bits(*settings: float) -> tuple[int, ...]:
    return struct.unpack(f"{SETTINGS}i", struct.pack(f"{SETTINGS}f", *settings))


_GREEDY = _bits(0, 1, 0, 0, 0, 1)


def _pad(ids: list[int], offsets: list[int], longest: int) -> int:
    """Add tokens, and requests without a slot or blocks to own them. Returns a bound on lengths."""
    prefills = longest > MOST_CAPTURED
    _fill(ids, _padded(len(ids), 64 if prefills and len(ids) > 64 else MOST_CAPTURED), 0)
    longest = len(ids) if prefills else MOST_CAPTURED if longest > 1 else 1
    while offsets[-1] < len(ids):
        offsets.append(min(offsets[-1] + longest, len(ids)))
    _fill(offsets, _padded(len(offsets) - 1) + 1, len(ids))
    return longest


def _padded(size: int, unit: int = MOST_CAPTURED) -> int:
    return size if size <= unit else size + -size % unit


def _fill(values: list[int], size: int, filler: int) -> list[int]:
    if len(values) < size:
        values += [filler] * (size - len(values))
    return values
