"""The engine's side of speculative decoding: which drafter, and how much to ask of it."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ortgdn.arguments import require_integer, require_type, token_ids
from ortgdn.engine.drafting.drafters import Drafter, ModelDrafter, NgramDrafter
from ortgdn.engine.drafting.heads import Head
from ortgdn.engine.drafting.planner import DraftPlanner
from ortgdn.engine.request import Request
from ortgdn.engine.scheduling.scheduler import Piece, Seat
from ortgdn.errors import OrtgdnError
from ortgdn.folder import HEAD_FILES, MOST_DRAFT_TOKENS, ModelFolder
from ortgdn.generate.sampling import Draft
from ortgdn.tokenizer import Tokenizer

if TYPE_CHECKING:
    from ortgdn.engine.engine import Engine

DraftSource = str | os.PathLike[str] | Drafter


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
        self._folder, self._source = folder, source
        self.most = 0 if source is None else most or folder.draft_tokens or MOST_DRAFT_TOKENS
        self.custom = isinstance(source, Drafter)
        """Whether the drafter is the caller's. It then decides itself how much to draft."""
        self.head = source if isinstance(source, str) and source in HEAD_FILES else None
        self.length = 0
        """What is asked of the drafter in this step."""
        self._fixed = fixed or self.custom
        self._planner: DraftPlanner | None = None
        self._drafter: Drafter | None = None
        self._asked: set[Request] = set()
        self._settled = True
        """False in a step whose drafts a head made when fewer were asked of it."""

    @property
    def verify_tokens(self) -> int:
        """A verify step also runs the token before the drafts."""
        return self.most and self.most + 1

    def load(self, target: "Engine", head: Head | None, **options: Any) -> None:
        """`options` are those of the engine that a drafting model gets."""
        source = self._source
        self.most = self.length = min(self.most, head.most) if head else self.most
        if self.most and not self._fixed:
            self._planner = DraftPlanner(self.most)
        if head:
            return
        if source == "ngram":
            self._drafter = NgramDrafter()
        elif isinstance(source, str | os.PathLike):
            _require_same_tokens(ModelFolder.open(source), target)
            self._drafter = ModelDrafter(type(target)(source, device=target.device, **options))
        else:
            self._drafter = source

    def prepare(self, lanes: int, capacity: int) -> None:
        if self._drafter:
            self._drafter.prepare(lanes, capacity)

    def propose(self, running: Mapping[Request, Seat]) -> dict[Request, Draft]:
        if not self.most:
            return {}
        if self._planner:
            length = self._planner.choose(len(running)) if self._settled else self.length
            self._settled, self.length = not self.head or length <= self.length, length
        # The target adds a token of its own. A mask for a later token would need the earlier ones.
        requests = {
            seat.lane: request
            for request, seat in running.items()
            if self.length and seat.decoding and request.remaining > 1 and not request.token_mask
        }
        counts = {lane: min(self.length, r.remaining - 1) for lane, r in requests.items()}
        if not self._drafter:
            guesses = {r: running[r].guesses[: counts[lane]] for lane, r in requests.items()}
            self._asked = {request for request, tokens in guesses.items() if tokens}
            return {request: Draft(list(tokens)) for request, tokens in guesses.items()}
        drafts = self._drafter.propose(requests, counts) if requests else {}
        self._asked = set(requests.values())
        return {
            request: self._checked(drafts[lane], counts[lane])
            for lane, request in requests.items()
            if lane in drafts
        }

    def record(self, pieces: Sequence[Piece], chosen: Sequence[list[int]], seconds: float) -> None:
        if not self._planner:
            return
        for piece, tokens in zip(pieces, chosen, strict=True):
            if piece.seat.request in self._asked:
                self._planner.record_draft(len(piece.draft.tokens), len(tokens) - 1)
        if self._settled and all(
            len(piece.tokens) == 1 + len(piece.draft.tokens) for piece in pieces
        ):
            self._planner.record_round(len(pieces), self.length, seconds)

    def _checked(self, draft: Draft, count: int) -> Draft:
        if not self.custom:
            return draft
        require_type("a drafter's guess", draft, Draft, "a Draft")
        size = self._folder.vocab_size
        tokens = token_ids("a draft", draft.tokens, size)[:count]
        distributions = list(draft.distributions[:count])
        if distributions and np.shape(distributions) != (len(tokens), size):
            raise OrtgdnError(f"a draft needs no distributions, or one of {size} for each token")
        return Draft(tokens, distributions)


def _require_same_tokens(folder: ModelFolder, target: "Engine") -> None:
    """A later release of a family may add tokens, in rows that the earlier one left unused."""
    smaller, larger = sorted(
        (Tokenizer(folder.path).vocabulary(), target.tokenizer.vocabulary()), key=len
    )
    if not smaller.items() <= larger.items() or folder.vocab_size != target.folder.vocab_size:
        raise OrtgdnError(
            f"the drafter {folder.path} has another vocabulary than {target.folder.path}: "
            "use a model with the same tokenizer, or the ngram drafter"
        )
