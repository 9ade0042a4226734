"""Which tokens of which requests run next. It never touches the model or a device."""

import bisect
import heapq
import itertools
from array import array
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ortgdn.engine.keys import ENTRY, Key, shared_length
from ortgdn.engine.request import Request
from ortgdn.engine.scheduling.batch import NO_DRAFT, UNSEEN, Batch, Copy, Piece, Seat
from ortgdn.engine.scheduling.marks import LEAST_GAIN, mark, mark_prompt
from ortgdn.engine.scheduling.pools import Holders, Pool
from ortgdn.engine.scheduling.prefix_cache import CachedState, PrefixCache
from ortgdn.engine.scheduling.queue import Queue
from ortgdn.generate.sampling import Draft
from ortgdn.vision.pictures import Picture

ZERO_SLOT = 0
"""Holds the state before any token, and is in no pool."""
MOST_SCORED = 256
"""Prompt tokens that a step scores. Each needs a whole row of logits."""
_SHORTEST_CHECKPOINT = 16
_MOST_BLOCKED = 4
"""How many requests that do not fit yet a later one may pass."""


@dataclass(frozen=True, kw_only=True)
class Limits:
    lanes: int
    prefill_chunk: int
    """Prompt tokens a step. Each decoding request adds its own token and drafts."""
    blocks: int
    block_size: int
    slots: int
    prefix_cache: bool = True
    long_prompt: int = LEAST_GAIN
    """From this length on, a further step is a small price for a checkpoint that a repeat hits."""
    lookahead: int = 0
    """Positions past a step's tokens that a drafter writes in a request's blocks."""


class Scheduler:
    """Requests start in the order in which they came. When blocks run out, checkpoints go first,
    and then the youngest request returns to the head of the queue, to be computed again.

    It plans a step while the one before may still run, unless that one verifies drafts. A device
    does its work in order, so memory can be handed on as soon as its last use is planned.
    """

    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.blocks, self.slots = Pool(limits.blocks), Pool(limits.slots, first=ZERO_SLOT + 1)
        self.cache = PrefixCache(self.blocks, self.slots)
        self.waiting = Queue()
        self.running: dict[Request, Seat] = {}
        self.preemptions = 0
        self.awaited: list[list[Picture]] = []
        """The pictures of each request that the last step left out for lack of their rows."""
        self._seated_blocks = Holders(limits.blocks)
        """Those that no eviction can free."""
        self._free_lanes = list(range(min(limits.lanes, limits.slots)))
        self._prefilling: dict[Seat, None] = {}
        self._saved: dict[Request, list[CachedState]] = {}
        self._copies: list[Copy] = []
        self._turn = 0

    def schedule(self, drafts: Mapping[Request, Draft]) -> Batch:
        """The next step, which from now on counts as launched."""
        preemptions = self.preemptions
        pieces = list(self._decode(drafts))
        if self.waiting.changed and self.preemptions == preemptions:
            self._admit()
        pieces += self._prefill()
        if not pieces:
            return Batch([], [])  # the copies wait for a step that runs
        batch, self._copies = Batch(self._copies, pieces), []
        for piece in pieces:
            self._advance(piece)
        return batch

    def holds(self, seat: Seat) -> bool:
        """False once its request has ended or been pre-empted: its steps' results are then void."""
        return self.running.get(seat.request) is seat

    def collected(self, piece: Piece, chosen: int) -> None:
        """A piece has given so many tokens, and its request has taken what it wants of them."""
        seat = piece.seat
        if piece.chooses:
            seat.unseen -= 1
            seat.computed -= len(piece.draft.tokens) + 1 - chosen
        if seat.request.finish_reason:
            self.release(seat.request)

    def release(self, request: Request) -> None:
        """Forget a request. The state that it reached stays as a checkpoint, unless it failed."""
        if not self._unseat(request):
            self.waiting.remove(request)
        saved = self._saved.pop(request, ())
        for state in saved if request.error else ():
            self.cache.remove(state)

    def preempt(self, request: Request) -> None:
        self._unseat(request)
        self.waiting.prepend([request])
        self.preemptions += 1

    def _decode(self, drafts: Mapping[Request, Draft]) -> Iterator[Piece]:
        running, block_size, lookahead = self.running, self.limits.block_size, self.limits.lookahead
        for request, seat in list(running.items()):
            if not seat.decoding or seat.length >= request.limit or request not in running:
                continue
            draft = drafts.get(request, NO_DRAFT)
            fits = seat.computed + len(draft.tokens) + lookahead < len(seat.blocks) * block_size
            if not fits and not self._grow(seat, len(draft.tokens)):
                draft = NO_DRAFT
                while self.holds(seat) and not self._grow(seat, 0):
                    self.preempt(next(reversed(self.running)))
                if not self.holds(seat):
                    return
            last = UNSEEN if seat.unseen else request.tokens[-1]
            yield Piece(seat, seat.computed, [last, *draft.tokens], True, draft)

    def _prefill(self) -> Iterator[Piece]:
        """The oldest prompt is sure of half the chunk. The rest goes to those nearest their end."""
        seats, self.awaited = [], []
        for seat in self._prefilling:
            if seat.request.pictures and (awaited := seat.request.awaited(seat.computed)):
                self.awaited.append([*awaited.values()])
            else:
                seats.append(seat)
        if not seats:
            return
        self._turn ^= 1  # who gets the odd token
        counts, budget, rows = dict.fromkeys(seats, 0), self.limits.prefill_chunk, MOST_SCORED
        nearest = sorted(seats, key=lambda seat: seat.length - seat.computed)
        for place, seat in enumerate((seats[0], *nearest)):
            end = min([seat.length, *seat.marks])
            most = min(budget, rows) if seat.scores else budget
            most = most if place else (most + self._turn) // 2
            count = min(end - seat.computed - counts[seat], most)
            counts[seat] += count
            budget, rows = budget - count, rows - seat.scores * count
        for seat, count in counts.items():
            request, start, end = seat.request, seat.computed, seat.computed + count
            chooses = end == seat.length < request.limit
            scored = request.tokens[start + 1 : end + 1] if seat.scores else ()
            if count:
                yield Piece(seat, start, request.tokens[start:end], chooses, scored=scored)

    def _advance(self, piece: Piece) -> None:
        seat = piece.seat
        seat.computed += len(piece.tokens)
        seat.unseen += piece.chooses
        if seat.decoding:
            return
        if seat.computed == len(seat.request.tokens):
            seat.decoding = True
            del self._prefilling[seat]
            if seat.length == seat.request.limit:
                return  # it is about to end, and its own slot then becomes the checkpoint
        if seat.computed in seat.marks:
            seat.marks.remove(seat.computed)
            if (key := self._unsaved(seat)) and self.cache.make_room(self.slots, 1):
                [slot] = self.slots.take(1)
                self._copies.append(Copy("slots", seat.slot, slot))
                self._save(seat, key, slot)
                self.slots.release([slot])
            self.waiting.reached(seat.request, seat.computed)

    def _admit(self) -> None:
        """A request that does not fit yet may be overtaken, by as many as there are lanes."""
        line, blocked = self.waiting.line, list[Request]()
        while self._free_lanes and len(blocked) < min(len(line), _MOST_BLOCKED + 1):
            request = next(itertools.islice(line, len(blocked), None))
            if self._start(request):
                for earlier in blocked:
                    line[earlier] += 1
            else:
                blocked.append(request)
            if any(line[earlier] >= self.limits.lanes for earlier in blocked):
                break
        self.waiting.changed = False

    def _start(self, request: Request) -> bool:
        """Seat a request, or have it follow another. False if it stays in line."""
        if not self.limits.prefix_cache:
            return self._seat(request, None) is not None
        prompt, usable = request.prompt_key, request.skippable
        states, shared = self.cache.match(prompt.salt, request.key(len(request.tokens)))
        while states and states[-1].length > usable:
            states.pop()
        cached = states[-1].length if states else 0
        opening = prompt.key[: (cached + LEAST_GAIN) * ENTRY]
        for leader in self._prefilling:
            theirs = leader.request.prompt_key
            if theirs.salt == prompt.salt and theirs.key.startswith(opening):
                common = shared_length(prompt.key, theirs.key)
                shared = max(shared, common)
                if self._follow(request, leader, cached, min(common, usable)):
                    return True
        self._touch(request, states)
        if seat := self._seat(request, states[-1] if states else None):
            mark_prompt(seat, shared, self.limits.long_prompt)
        return seat is not None

    def _follow(self, request: Request, leader: Seat, cached: int, shared: int) -> bool:
        """Wait for `leader` to compute the start of the prompt, if that gains enough."""
        least = max(leader.computed + 1, cached + LEAST_GAIN)
        if shared < least or len(self.running) + 2 > self.limits.slots:
            return False
        if shared <= max(leader.request.awaited(leader.computed), default=-1):
            return False  # the leader waits for a picture that this request does not have
        mark(leader, shared)
        if useful := [position for position in leader.marks if least <= position <= shared]:
            self.waiting.follow(request, leader.request, max(useful))
        return bool(useful)

    def _touch(self, request: Request, states: list[CachedState]) -> None:
        """Besides the latest checkpoint, later prompts will need the earliest, which other
        conversations share, and the one from which the next question starts."""
        end = bisect.bisect(states, request.prompt_key.question_end, key=lambda s: s.length)
        for state in (*states[-1:], *states[:1], *states[:end][-1:]):
            self.cache.touch(state)

    def _seat(self, request: Request, state: CachedState | None) -> Seat | None:
        """Start a request from a checkpoint, if there are blocks for all its tokens."""
        cached = state.length if state else 0
        whole, part = divmod(cached, self.limits.block_size)
        blocks = array("i", state.blocks[:whole] if state else ())
        missing = self._blocks_for(len(request.tokens) + self.limits.lookahead) - whole
        self._seated_blocks.add(blocks)
        if not self._has_room(missing):
            self._seated_blocks.remove(blocks)
            return None
        # Making room may evict the checkpoint, but nothing writes its rows before these copies.
        self.blocks.share(blocks)
        blocks.extend(self._take_blocks(missing))
        self.cache.make_room(self.slots, 1)
        [slot] = self.slots.take(1)
        self._copies.append(Copy("slots", state.slot if state else ZERO_SLOT, slot))
        if state and part:
            self._copies.append(Copy("blocks", state.blocks[whole], blocks[whole]))
        if len(request.tokens) == request.prompt_length and not request.prompt_logprobs:
            request.cached_tokens = cached
        seat = Seat(request, heapq.heappop(self._free_lanes), slot, blocks, cached, request.scoring)
        del self.waiting.line[request]
        self.running[request], self._prefilling[seat] = seat, None
        return seat

    def _unseat(self, request: Request) -> bool:
        if not (seat := self.running.pop(request, None)):
            return False
        if key := self._unsaved(seat):
            self._save(seat, key, seat.slot)
        self._prefilling.pop(seat, None)
        heapq.heappush(self._free_lanes, seat.lane)
        self.slots.release([seat.slot])
        self.blocks.release(seat.blocks)
        self._seated_blocks.remove(seat.blocks)
        self.waiting.left(request)
        return True

    def _grow(self, seat: Seat, drafts: int) -> bool:
        end = seat.computed + 1 + drafts + self.limits.lookahead
        missing = self._blocks_for(end) - len(seat.blocks)
        if missing > 0 and self._has_room(missing):
            seat.blocks.extend(self._take_blocks(missing))
            return True
        return missing <= 0

    def _has_room(self, blocks: int) -> bool:
        return self._seated_blocks.held + blocks <= self.blocks.size

    def _take_blocks(self, count: int) -> list[int]:
        self.cache.make_room(self.blocks, count)
        blocks = self.blocks.take(count)
        self._seated_blocks.add(blocks)
        return blocks

    def _unsaved(self, seat: Seat) -> Key | None:
        """The key of the seat's state, if that is worth a checkpoint and has none."""
        request = seat.request
        if not self.limits.prefix_cache or request.error:
            return None
        if not _SHORTEST_CHECKPOINT <= seat.computed <= len(request.tokens):
            return None  # it was fed tokens that the request has not taken, such as drafts
        key = request.key(seat.computed)
        states = self.cache.match(request.prompt_key.salt, key).states
        if states and states[-1].length == seat.computed:
            self.cache.touch(states[-1])
            return None
        return key

    def _save(self, seat: Seat, key: Key, slot: int) -> None:
        blocks = seat.blocks[: self._blocks_for(seat.computed)]
        state = self.cache.add(seat.request.prompt_key.salt, key, slot, blocks)
        self._saved.setdefault(seat.request, []).append(state)

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.limits.block_size)
