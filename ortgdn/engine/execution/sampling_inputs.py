"""The inputs that tell a step how to choose each row's token."""

import collections
import functools
import struct
import weakref
from array import array
from collections.abc import Sequence, Set

import numpy as np

from ortgdn.arrays import Array
from ortgdn.engine.execution.words import Words
from ortgdn.engine.request import FixedMask, Request, mask_words
from ortgdn.engine.scheduling.batch import UNSEEN, Piece
from ortgdn.errors import OrtgdnError

NO_SAMPLING: dict[str, Words] = dict.fromkeys(
    ("settings", "options", "positions", "latest", "adjustments", "biases", "masks", "proposals"),
    (),
)
"""Every row is greedy."""
_FLOAT = np.finfo(np.float32)
_FORCE = 1e38
"""A bias with which a token wins. Log probabilities are taken before biases, so that scores it."""


def _bits(*settings: float) -> tuple[int, ...]:
    return struct.unpack(f"{len(settings)}i", struct.pack(f"{len(settings)}f", *settings))


_GREEDY = _bits(0, 1, 0, 0, 0, 1)


class SamplingInputs:
    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._choosers: weakref.WeakKeyDictionary[Request, _Chooser] = weakref.WeakKeyDictionary()

    def write(self, pieces: Sequence[Piece], count: int) -> dict[str, Words]:
        """For `count` rows. `latest` has the index in `ids` of a token that is not counted yet."""
        rows, offset = _Rows(), 0
        for piece in pieces:
            for token in piece.scored:
                first = rows.adjust(array("i", (token, -1)), array("f", [_FORCE]))
                rows.add(_GREEDY, (0, 0, 0, piece.seat.request.prompt_alternatives or 0, first, 1))
            if piece.chooses:
                self._choose(piece, rows, offset)
            offset += len(piece.tokens)
        while len(rows.positions) < count:
            rows.add(_GREEDY, (0, 0, 0, -1, 0, 0))
        return rows.words()

    def _choose(self, piece: Piece, rows: "_Rows", offset: int) -> None:
        request, draft = piece.seat.request, piece.draft
        if not (chooser := self._choosers.get(request)):
            chooser = self._choosers[request] = _Chooser(request, self._vocab_size)
        chooser.catch_up(request)
        first = rows.adjust(chooser.adjustments, chooser.biases)
        options = (*chooser.options, first, len(chooser.biases))
        mask, end = self._mask(request), piece.start + len(piece.tokens) - len(draft.tokens)
        latest = offset if piece.tokens[0] == UNSEEN else -1
        for row in range(1 + len(draft.tokens)):
            proposal = draft.distributions[row] if row < len(draft.distributions) else None
            allowed = mask if end + row >= request.least else self._without_stops(request, mask)
            rows.add(chooser.settings, options, end + row, latest, allowed, proposal)

    def _mask(self, request: Request) -> Array | None:
        """A mask that fails ends its request alone."""
        if isinstance(request.token_mask, FixedMask):
            return request.token_mask.words
        if request.token_mask is None:
            return None
        size = mask_words(self._vocab_size)
        try:
            mask = np.asarray(request.token_mask(request.new_tokens)).ravel()
            if mask.dtype not in (np.int32, np.uint32) or len(mask) != size:
                raise OrtgdnError(f"it must give {size} int32 words")
        except Exception as error:  # the caller's code
            request.error = f"the token mask failed: {error}"
            return None
        return mask.astype(np.int32)

    def _without_stops(self, request: Request, mask: Array | None) -> Array:
        """A mask that allows nothing else may still end the reply."""
        others = _all_but(frozenset(request.stop_tokens), self._vocab_size)
        return others if mask is None else both if (both := mask & others).any() else mask


@functools.lru_cache(16)
def _all_but(tokens: Set[int], vocab_size: int) -> Array:
    return FixedMask.of([t for t in range(vocab_size) if t not in tokens], vocab_size).words


class _Rows:
    def __init__(self) -> None:
        self.positions: list[int] = []
        self._settings: list[int] = []
        self._options: list[int] = []
        self._latest: list[int] = []
        self._adjustments, self._biases = array("i"), array("f")
        self._masks: dict[int, tuple[int, Array]] = {}
        self._proposals: list[Array] = []

    def adjust(self, adjustments: "array[int]", biases: "array[float]") -> int:
        """Returns the index of the first."""
        self._adjustments += adjustments
        self._biases += biases
        return len(self._biases) - len(biases)

    def add(
        self,
        settings: Sequence[int],
        options: Sequence[int],
        position: int = 0,
        latest: int = -1,
        mask: Array | None = None,
        proposal: Array | None = None,
    ) -> None:
        self._settings += settings
        self._options += options
        self._options += (
            -1 if mask is None else self._masks.setdefault(id(mask), (len(self._masks), mask))[0],
            -1 if proposal is None else len(self._proposals),
        )
        self.positions.append(position)
        self._latest.append(latest)
        if proposal is not None:
            self._proposals.append(proposal)

    def words(self) -> dict[str, Words]:
        masks = [mask for _, mask in self._masks.values()]
        return {
            "settings": self._settings,
            "options": self._options,
            "positions": self.positions,
            "latest": self._latest,
            "adjustments": self._adjustments,
            "biases": array("i", self._biases.tobytes()),
            "masks": np.concatenate(masks) if masks else (),
            "proposals": np.array(self._proposals, np.float32).ravel().view(np.int32),
        }


class _Chooser:
    """One request's settings, and its counts of tokens, kept up to date as those come."""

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
