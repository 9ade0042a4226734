"""Which tokens of which requests run next. It never touches the model or a device."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ortgdn.engine.request import Request
from ortgdn.engine.scheduling.borders import Borders
from ortgdn.engine.scheduling.pools import Pool
from ortgdn.engine.scheduling.prefix_cache import (
    TOKEN_BYTES,
    Checkpoint,
    Key,
    PrefixCache,
    key_of,
    shared_length,
)
from ortgdn.engine.spec import PoolKind
from ortgdn.generate.sampling import Draft

ZERO_SLOT = 0
"""Holds the state before any token, and is in no pool."""
NO_DRAFT = Draft()
_SHORTEST_CHECKPOINT = 16
_LEAST_GAIN = 64
"""A checkpoint within a prompt costs a step, so it must spare a later request this many tokens."""
_FORK_SLACK = 16
"""Two prompts often share a few more tokens by chance than the next one will."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    lanes: int
    prefill_chunk: int
    """Prompt tokens a step. Each decoding request adds its own token and drafts."""
    blocks: int
    block_size: int
    slots: int
    prefix_cache: bool = True
    long_prompt: int = _LEAST_GAIN
    """From this length on, a further step is a small price for a checkpoint that a repeat hits."""
    lookahead: int = 0
    """Positions past a step's tokens that a drafter writes in a request's blocks."""


class Copy(NamedTuple):
    kind: PoolKind
    source: int
    target: int


@dataclass(eq=False, slots=True)
class Seat:
    """What a running request holds."""

    request: Request
    lane: int
    slot: int
    blocks: list[int]
    computed: int
    """The tokens that its state and blocks cover."""
    prompt: Key
    marks: set[int] = field(default_factory=set)
    """Where to save checkpoints."""
    guesses: Sequence[int] = ()
    """A head's, from the last step."""

    @property
    def decoding(self) -> bool:
        return self.request.prompt_length <= self.computed == len(self.request.tokens) - 1

    def mark(self, position: int) -> None:
        """Ask for a checkpoint there, unless it gains too little on one before."""
        if not any(
            position - _LEAST_GAIN < mark <= position for mark in (self.computed, *self.marks)
        ):
            self.marks.add(position)


class Piece(NamedTuple):
    """A request's part in a step."""

    seat: Seat
    tokens: list[int]
    """From `seat.computed` on, the drafts included."""
    draft: Draft
    chooses: bool
    """Whether it reaches the request's end, and so gives new tokens."""


class Scheduler:
    """First come, first served. When blocks run out, checkpoints go first, and then the youngest
    request returns to the head of the queue, to be computed again."""

    def __init__(self, limits: Limits, borders: Borders = Borders()) -> None:  # noqa: B008
        self.limits, self._borders = limits, borders
        self.blocks, self.slots = Pool(limits.blocks), Pool(limits.slots, first=ZERO_SLOT + 1)
        self.cache = PrefixCache(self.blocks, self.slots)
        self.waiting: deque[Request] = deque()
        self.running: dict[Request, Seat] = {}
        self.preemptions = 0
        self._copies: list[Copy] = []

    def schedule(self, drafts: Mapping[Request, Draft]) -> tuple[list[Copy], list[Piece]]:
        """The next step, and the copies to make before it, in order."""
        preemptions = self.preemptions
        pieces = list(self._decode(drafts))
        if self.waiting and self.preemptions == preemptions:
            self._admit()
        if len(pieces) < len(self.running):
            pieces += self._prefill({piece.seat for piece in pieces})
        copies, self._copies = self._copies, []
        return copies, pieces

    def advance(self, seat: Seat, count: int) -> None:
        """A step has taken the seat's state through `count` more tokens."""
        seat.computed += count
        if seat.request.finish_reason:
            self.release(seat.request)
        elif seat.computed in seat.marks and (key := self._unsaved(seat)):
            seat.marks.remove(seat.computed)
            if self.cache.make_room(self.slots, 1):
                [slot] = self.slots.take(1)
                self._copies.append(Copy("slots", seat.slot, slot))
                self.cache.add(key, slot, seat.blocks[: self._blocks_for(seat.computed)])
                self.slots.release([slot])

    def release(self, request: Request) -> None:
        """Forget a request. The state that it reached stays as a checkpoint."""
        if not (seat := self.running.pop(request, None)):
            if request in self.waiting:
                self.waiting.remove(request)
            return
        if key := self._unsaved(seat):
            self.cache.add(key, seat.slot, seat.blocks[: self._blocks_for(seat.computed)])
        self.slots.release([seat.slot])
        self.blocks.release(seat.blocks)

    def preempt(self, request: Request) -> None:
        self.release(request)
        self.waiting.appendleft(request)
        self.preemptions += 1

    def _decode(self, drafts: Mapping[Request, Draft]) -> Iterator[Piece]:
        for request, seat in list(self.running.items()):
            if not seat.decoding or request not in self.running:
                continue
            draft = drafts.get(request, NO_DRAFT)
            if not self._grow(seat, len(draft.tokens)):
                draft = NO_DRAFT
                while request in self.running and not self._grow(seat, 0):
                    self.preempt(next(reversed(self.running)))
            if request in self.running:
                yield Piece(seat, [request.tokens[-1], *draft.tokens], draft, True)

    def _prefill(self, decoding: set[Seat]) -> Iterator[Piece]:
        budget = self.limits.prefill_chunk
        for request, seat in self.running.items():
            if budget and seat not in decoding:
                start, length = seat.computed, len(request.tokens)
                end = min(start + budget, length, *(mark for mark in seat.marks if mark > start))
                budget -= end - start
                yield Piece(seat, request.tokens[start:end], NO_DRAFT, end == length)

    def _admit(self) -> None:
        lanes = min(self.limits.lanes, self.limits.slots)
        followers: list[Request] = []
        while self.waiting and len(self.running) + len(followers) < lanes:
            key = key_of(self.waiting[0].tokens)
            checkpoint = self.cache.find(key)
            if self._follows(key, checkpoint.length if checkpoint else 0):
                followers.append(self.waiting.popleft())
            elif self._seat(self.waiting[0], key, checkpoint):
                self.waiting.popleft()
            else:
                break
        self.waiting.extendleft(reversed(followers))

    def _follows(self, key: Key, cached: int) -> bool:
        """Whether to wait for a running request to compute the start of this prompt."""
        for seat in self.running.values() if self.limits.prefix_cache else ():
            if seat.decoding or len(self.running) + 2 > self.limits.slots:
                continue
            shared = shared_length(key[:-TOKEN_BYTES], [seat.prompt], cached + _LEAST_GAIN)
            if shared > seat.computed:
                seat.mark(shared)
            least = max(seat.computed + 1, cached + _LEAST_GAIN)
            if any(least <= mark <= shared for mark in seat.marks):
                return True
        return False

    def _seat(self, request: Request, key: Key, checkpoint: Checkpoint | None) -> bool:
        """Start a request, if there are blocks for all its tokens."""
        cached = checkpoint.length if checkpoint else 0
        whole, part = divmod(cached, self.limits.block_size)
        shared = checkpoint.blocks[:whole] if checkpoint else []
        missing = self._blocks_for(len(request.tokens) + self.limits.lookahead) - whole
        if self.blocks.free < missing:
            held = set(shared).union(*(seat.blocks for seat in self.running.values()))
            if self.blocks.size - len(held) < missing:
                return False
        lane = min(
            set(range(len(self.running) + 1)) - {seat.lane for seat in self.running.values()}
        )
        seat = Seat(request, lane, ZERO_SLOT, shared, cached, key)
        if self.limits.prefix_cache:
            self._mark(seat)
        # Making room may evict the checkpoint, but nothing writes its rows before these copies.
        self.blocks.share(shared)
        self.cache.make_room(self.blocks, missing)
        self.cache.make_room(self.slots, 1)
        seat.blocks += self.blocks.take(missing)
        [seat.slot] = self.slots.take(1)
        self._copies.append(Copy("slots", checkpoint.slot if checkpoint else ZERO_SLOT, seat.slot))
        if checkpoint and part:
            self._copies.append(Copy("blocks", checkpoint.blocks[whole], seat.blocks[whole]))
        if len(request.tokens) == request.prompt_length:
            request.cached_tokens = cached
        self.running[request] = seat
        return True

    def _mark(self, seat: Seat) -> None:
        """A state is valid only where it was saved, so guess where later prompts will part."""
        key, length, cached = seat.prompt, len(seat.request.tokens), seat.computed
        seat.mark(self._borders.first_message(key))
        if (reply := self._borders.reply(key)) >= _LEAST_GAIN:
            seat.marks.add(reply)
        others = [*self.cache.checkpoints, *(other.prompt for other in self.running.values())]
        if fork := min(shared_length(key, others, cached + _LEAST_GAIN), length - 1):
            marks = len(seat.marks)
            seat.mark(fork)
            if len(seat.marks) > marks and fork - cached >= 4 * _LEAST_GAIN:
                seat.marks.add(fork - _FORK_SLACK)
        if length - cached >= self.limits.long_prompt:
            seat.mark(length - 1)
        if all(mark < length - _FORK_SLACK for mark in seat.marks):
            seat.marks.add(length)
        seat.marks = {mark for mark in seat.marks if mark > cached}

    def _grow(self, seat: Seat, drafts: int) -> bool:
        missing = self._blocks_for(seat.computed + 1 + drafts + self.limits.lookahead) - len(
            seat.blocks
        )
        if missing > 0 and self.cache.make_room(self.blocks, missing):
            seat.blocks += self.blocks.take(missing)
            return True
        return missing <= 0

    def _unsaved(self, seat: Seat) -> Key | None:
        """The key of the seat's state, if that is worth a checkpoint and has none."""
        request = seat.request
        if not self.limits.prefix_cache or request.error:
            return None
        if not _SHORTEST_CHECKPOINT <= seat.computed <= len(request.tokens):
            return None  # accepted drafts may run past a stop
        key = key_of(request.tokens[: seat.computed])
        return None if self.cache.touch(key) else key

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.block_size)
