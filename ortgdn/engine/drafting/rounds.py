"""The engine's side of speculative decoding: how much to ask of the drafter in each round."""

import itertools
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ortgdn.arguments import require_integer, require_type, token_ids
from ortgdn.engine.drafting.heads import Head
from ortgdn.engine.drafting.planner import DraftPlanner
from ortgdn.engine.request import Request
from ortgdn.engine.scheduling.batch import Piece, Seat
from ortgdn.errors import OrtgdnError
from ortgdn.folder import HEAD_FILES, MOST_DRAFT_TOKENS, ModelFolder
from ortgdn.generate.drafters import Drafter
from ortgdn.generate.sampling import Draft

DraftSource = str | os.PathLike[str] | Drafter


class Round(NamedTuple):
    drafts: Mapping[Request, Draft]
    """Empty ones count as misses."""
    length: int | None
    """What was asked. None if a head made these drafts when fewer were asked of it."""


class Drafting:
    def __init__(
        self, folder: ModelFolder, source: DraftSource | None, most: int | None, *, fixed: bool
    ) -> None:
        expected = "ngram, mtp, dflash, a folder or an object with prepare and propose"
        require_type("draft", source, str | os.PathLike | Drafter | None, expected)
        if most is not None:
            require_integer("draft_tokens", most, 1)
        if source is not None and most is not None and most > MOST_DRAFT_TOKENS:
            raise OrtgdnError(f"draft_tokens is {most}, but a step can verify {MOST_DRAFT_TOKENS}")
        self._vocab_size = folder.vocab_size
        self.most = 0 if source is None else most or folder.draft_tokens or MOST_DRAFT_TOKENS
        self.custom = isinstance(source, Drafter)
        """Whether the drafter is the caller's. It then decides itself how much to draft."""
        self.head = source if isinstance(source, str) and source in HEAD_FILES else None
        self.length = 0
        """What is asked of the drafter in this round."""
        self._fixed = fixed or self.custom
        self._planner: DraftPlanner | None = None
        self._drafter: Drafter | None = None
        self._settled = True

    @property
    def verify_tokens(self) -> int:
        """A verify step also runs the token before the drafts."""
        return self.most and self.most + 1

    def use(self, drafter: Drafter) -> None:
        self._drafter = drafter
        if isinstance(drafter, Head):
            self.most = drafter.length = min(self.most, drafter.most)
        self.length = self.most
        self._planner = None if self._fixed else DraftPlanner(self.most)

    def prepare(self, lanes: int, capacity: int) -> None:
        if self._drafter:
            self._drafter.prepare(lanes, capacity)

    def plan(self, lanes: int) -> None:
        """Choose the next round's length."""
        if self._planner:
            length = self._planner.choose(lanes) if self._settled else self.length
            self._settled, self.length = not self.head or length <= self.length, length
        if isinstance(self._drafter, Head):
            self._drafter.length = self.length

    def propose(self, running: Mapping[Request, Seat]) -> Round:
        """Unless `length` is 0, all steps must have been collected."""
        if not (self._drafter and self.length):
            return Round({}, 0)
        # The target adds a token of its own. A mask for a later token would need the earlier ones.
        requests = {
            seat.lane: request
            for request, seat in running.items()
            if seat.decoding and request.remaining > 1 and not request.token_mask
        }
        counts = {lane: min(self.length, r.remaining - 1) for lane, r in requests.items()}
        given = self._drafter.propose(requests, counts) if requests else {}
        if self.custom:
            require_type("what a drafter proposes", given, Mapping, "a mapping from lane to Draft")
        drafts = {
            request: _without_placeholders(self._checked(given[lane], counts[lane]), request)
            for lane, request in requests.items()
            if lane in given
        }
        return Round(drafts, self.length if self._settled else None)

    def record(
        self, made: Round, pieces: Sequence[Piece], chosen: Sequence[int], seconds: float
    ) -> None:
        """`chosen` has the number of tokens that each piece gave."""
        if not self._planner:
            return
        for piece, count in zip(pieces, chosen, strict=True):
            if count and piece.seat.request in made.drafts:
                self._planner.record_draft(len(piece.draft.tokens), count - 1)
        decoding = all(len(piece.tokens) == 1 + len(piece.draft.tokens) for piece in pieces)
        if decoding and made.length is not None:
            self._planner.record_round(len(pieces), made.length, seconds)

    def _checked(self, draft: Draft, count: int) -> Draft:
        if not self.custom:
            return draft
        require_type("a drafter's guess", draft, Draft, "a Draft")
        size = self._vocab_size
        tokens = token_ids("a draft", draft.tokens, size)[:count]
        distributions = list(draft.distributions[:count])
        if distributions and np.shape(distributions) != (len(tokens), size):
            raise OrtgdnError(f"a draft needs no distributions, or one of {size} for each token")
        return Draft(tokens, distributions)


def _without_placeholders(draft: Draft, request: Request) -> Draft:
    """A drafter may copy them from the prompt. To cut a sampled draft so would bias the reply."""
    if not request.pictures or len(draft.distributions):
        return draft
    pads = {request.tokens[start] for start in request.pictures}
    return Draft([*itertools.takewhile(lambda token: token not in pads, draft.tokens)])
