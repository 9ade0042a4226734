"""What the scheduler hands on: the work of one step."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ortgdn.engine.request import Request
from ortgdn.generate.sampling import Draft
from ortgdn.schemas.step import PoolKind

UNSEEN = -1
"""Stands for the token that the step before chooses, which only the device has yet."""
NO_DRAFT = Draft()


@dataclass(eq=False, slots=True)
class Seat:
    """What a running request holds. It counts the steps that are launched, collected or not."""

    request: Request
    lane: int
    slot: int
    blocks: "array[int]"
    computed: int
    """The tokens that its state and blocks cover."""
    scores: bool = False
    """Whether its prompt's tokens are to be scored."""
    decoding: bool = False
    """Whether all the tokens that it came with are launched."""
    unseen: int = 0
    """Tokens that steps have chosen for it, and that are not yet among the request's."""
    marks: set[int] = field(default_factory=set)
    """Where to save checkpoints."""

    @property
    def length(self) -> int:
        return len(self.request.tokens) + self.unseen


class Piece(NamedTuple):
    """A request's part in a step."""

    seat: Seat
    start: int
    tokens: list[int]
    """From `start` on, the drafts included."""
    chooses: bool
    """Whether it reaches the request's end, and so gives new tokens."""
    draft: Draft = NO_DRAFT
    scored: Sequence[int] = ()
    """The tokens whose log probability is wanted, one to follow each of its first."""


class Copy(NamedTuple):
    kind: PoolKind
    source: int
    target: int


class Batch(NamedTuple):
    copies: list[Copy]
    """To make first, in order."""
    pieces: list[Piece]
