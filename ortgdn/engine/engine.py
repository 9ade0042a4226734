"""`Engine`: requests come and go, and each step advances all that are running."""

import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from ortgdn.arguments import require_integer, require_type
from ortgdn.engine import loading, sizing
from ortgdn.engine.drafting.model_drafter import ModelDrafter, require_same_tokens
from ortgdn.engine.drafting.rounds import Drafting, DraftSource, Round
from ortgdn.engine.execution.device import open_device
from ortgdn.engine.execution.runner import ModelRunner, Outcome, Ticket
from ortgdn.engine.request import Request, Update
from ortgdn.engine.request_options import RequestMaker
from ortgdn.engine.scheduling.batch import Piece
from ortgdn.engine.scheduling.scheduler import Limits, Scheduler
from ortgdn.engine.seeing.encoder import Encoder
from ortgdn.engine.seeing.sight import CACHE_BYTES, Sight
from ortgdn.folder import ModelFolder
from ortgdn.fusions.packing.spec import BLOCK_SIZE
from ortgdn.generate.drafters import Drafter, NgramDrafter
from ortgdn.library import require_runtime_for_model
from ortgdn.runtime import Device
from ortgdn.tokenizer import Tokenizer
from ortgdn.vision.sizes import MOST_SOURCE_PIXELS

_MOST_THREADS, _MOST_LANES = 1024, 2**16
_PREFILL_CHUNK = {"cpu": 512, "cuda": 4096}
_LONG_PROMPT = {"cpu": 128, "cuda": 4096}


@dataclass(frozen=True)
class Statistics:
    running: int
    waiting: int
    steps: int
    preemptions: int
    checkpoints: int
    blocks: int
    used_blocks: int
    """By requests and checkpoints, like `used_slots`."""
    slots: int
    used_slots: int


class _Flight(NamedTuple):
    """A step that is launched and not yet collected."""

    ticket: Ticket
    round: Round
    began: float


class Engine:
    """Runs a folder from `export`, `fuse` or onnxruntime-genai's builder.

    Up to `lanes` requests run at once, or with None as many as memory holds, and a step takes up to
    `prefill_chunk` prompt tokens. They draw on a KV cache of `kv_tokens` and on `state_slots`
    recurrent states, both sized from free memory by default; the prefix cache keeps what they
    leave. `draft` and `draft_tokens` are as in `Generator`. With `overlap`, which is the default on
    CUDA, the device runs one step while the host deals with the one before. An image is scaled down
    to `max_pixels`. Every method may be called from any thread.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        device: Device | None = None,
        draft: DraftSource | None = None,
        draft_tokens: int | None = None,
        fixed_drafts: bool = False,
        lanes: int | None = 32,
        prefill_chunk: int | None = None,
        threads: int | None = None,
        kv_tokens: int | None = None,
        state_slots: int | None = None,
        prefix_cache: bool = True,
        block_size: int = BLOCK_SIZE,
        overlap: bool | None = None,
        max_pixels: int | None = None,
    ) -> None:
        require_type("folder", folder, str | os.PathLike, "a path")
        require_integer("block_size", block_size, 1, 2**16)
        for name, count, most in (
            ("lanes", lanes, _MOST_LANES),
            ("prefill_chunk", prefill_chunk, 2**31),
            ("threads", threads, _MOST_THREADS),
            ("kv_tokens", kv_tokens, 2**30),
            ("state_slots", state_slots, 2**20),
            ("max_pixels", max_pixels, MOST_SOURCE_PIXELS),
        ):
            if count is not None:
                require_integer(name, count, 1, most)
        self.folder = ModelFolder.open(folder)
        require_runtime_for_model(self.folder.device, self.folder.ops)
        self.tokenizer = Tokenizer(self.folder.path)
        self.device = loading.choose_device(self.folder, device)
        memory = open_device(self.device)
        self.overlap = memory.queues if overlap is None else overlap
        self.drafting = Drafting(self.folder, draft, draft_tokens, fixed=fixed_drafts)

        model = loading.load(
            self.folder,
            memory,
            head=self.drafting.head,
            threads=threads,
            verify_tokens=self.drafting.verify_tokens,
            block_size=block_size,
        )
        lookahead = model.head.lookahead if model.head else 0
        lanes = lanes or sizing.lanes_that_fit(model.spec, memory)
        if draft is not None:
            sizes = {"lanes": lanes, "prefill_chunk": prefill_chunk, "kv_tokens": kv_tokens}
            options = {"threads": threads, "block_size": block_size, "overlap": overlap}
            self.drafting.use(model.head or self._open_drafter(draft, **sizes, **options))
        context = self.folder.context_length
        blocks, slots = sizing.pool_sizes(
            model.spec,
            memory,
            lanes=lanes,
            context=context + lookahead,
            prefix_cache=prefix_cache,
            kv_tokens=kv_tokens and kv_tokens + lookahead,
            state_slots=state_slots,
        )
        limits = Limits(
            lanes=lanes,
            prefill_chunk=prefill_chunk or _PREFILL_CHUNK[self.device],
            blocks=blocks,
            block_size=block_size,
            slots=slots,
            prefix_cache=prefix_cache,
            lookahead=lookahead,
            long_prompt=_LONG_PROMPT[self.device],
        )
        self.context_length = min(context, blocks * block_size - lookahead)
        """The longest that a request can grow: the model's limit, or the KV cache's."""
        self.lanes = lanes
        width, kept = model.spec.embedding_size, CACHE_BYTES if prefix_cache else 0
        self.sight = Sight(self.folder, self.tokenizer, width, max_pixels, kept)
        self.encoder = Encoder(self.sight, memory, threads)
        self.make_request = RequestMaker(
            self.folder, self.tokenizer, self.context_length, self.sight
        )
        self.runner = ModelRunner(
            model.session, model.spec, memory, model.head, blocks=blocks, slots=slots + 1
        )
        self.scheduler = Scheduler(limits)
        self.drafting.prepare(lanes, self.context_length)
        self._flight: _Flight | None = None
        self._collected = 0.0
        self._live: dict[Request, int] = {}
        """How many of each request's tokens updates have told."""
        self._changed: dict[Request, None] = {}
        self._added: deque[Request] = deque()
        self._aborted: deque[Request] = deque()
        self._lock = threading.RLock()
        self._steps = 0

    def add(self, prompt: str | Sequence[int], **options: Any) -> Request:
        """Queue a prompt, as text or token ids. The options are those of `make_request`."""
        return self.submit(self.make_request(prompt, **options))

    def submit(self, request: Request) -> Request:
        """Queue what `make_request` made."""
        self._added.append(request)
        return request

    def abort(self, request: Request) -> None:
        """End a request at the start of the next step, unless it has ended."""
        require_type("request", request, Request, "one that `add` returned")
        if not request.finish_reason:
            self._aborted.append(request)

    @property
    def busy(self) -> bool:
        """Whether `step` has anything to do."""
        return bool(self._added or self._live)

    def step(self) -> list[Update]:
        """Run the model once. Gives an update for each request that grew or ended, which with
        `overlap` is the work of the step before.

        If it raises, the requests stay, and the next step starts to compute them again.
        """
        with self._lock:
            try:
                return self._step()
            except BaseException:
                self._start_over()
                raise

    def statistics(self) -> Statistics:
        scheduler = self.scheduler
        blocks, slots = scheduler.blocks, scheduler.slots
        return Statistics(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._added),
            steps=self._steps,
            preemptions=scheduler.preemptions,
            checkpoints=len(scheduler.cache.states),
            blocks=blocks.size,
            used_blocks=blocks.size - blocks.free,
            slots=slots.size,
            used_slots=slots.size - slots.free,
        )

    def clear_cache(self) -> None:
        """Drop every checkpoint, and the rows of earlier images."""
        self.sight.forget()
        with self._lock:
            while self.scheduler.cache.states:
                self.scheduler.cache.evict()

    def _open_drafter(self, source: DraftSource, **options: Any) -> Drafter:
        if source == "ngram":
            return NgramDrafter()
        if not isinstance(source, str | os.PathLike):
            return source
        require_same_tokens(ModelFolder.open(source), self.folder, self.tokenizer)
        return ModelDrafter(Engine(source, device=self.device, **options))

    def _step(self) -> list[Update]:
        self.drafting.plan(len(self.scheduler.running))
        if self._flight and self._must_wait_for(self._flight.ticket.pieces):
            self._collect(None)
        self._take_orders()
        self._collect(self._launch())
        if not self.overlap:
            self._collect(None)
        return self._report()

    def _must_wait_for(self, pieces: Sequence[Piece]) -> bool:
        """Whether the host needs any piece's tokens to plan the next step."""
        drafting = self.drafting.length
        return any(
            drafting or piece.draft.tokens or piece.seat.request.reads_reply
            for piece in pieces
            if piece.chooses
        )

    def _take_orders(self) -> None:
        aborts = len(self._aborted)  # each of these was added before
        while self._added:
            self._live[self._added[0]] = len(self._added[0].tokens)
            self.scheduler.waiting.append(self._added.popleft())
        for _ in range(aborts):
            if (request := self._aborted[0]) in self._live and not request.finish_reason:
                request.finish("abort", request.error)
                self.scheduler.release(request)
                self._changed[request] = None
            self._aborted.popleft()
        for picture, problem in self.encoder.failures().items():
            for request, seat in list(self.scheduler.running.items()):
                if picture in request.awaited(seat.computed).values():
                    request.finish("error", problem)
                    self.scheduler.release(request)
                    self._changed[request] = None

    def _launch(self) -> _Flight | None:
        began = time.perf_counter()
        drafted = self.drafting.propose(self.scheduler.running)
        batch = self.scheduler.schedule(drafted.drafts)
        self.encoder.want(self.scheduler.awaited)
        if not batch.pieces:
            if self.scheduler.awaited and not (self._flight or self._changed):
                self.encoder.wait()
            return None
        flight = _Flight(self.runner.launch(batch), drafted, began)
        self._steps += 1
        return flight

    def _collect(self, following: _Flight | None) -> None:
        """Settle the step in flight, if there is one, and put `following` in its place."""
        flight, self._flight = self._flight, following
        if not flight:
            return
        pieces, outcomes = flight.ticket.pieces, self.runner.collect(flight.ticket)
        for piece, outcome in zip(pieces, outcomes, strict=True):
            if self.scheduler.holds(piece.seat):
                self._settle(piece, outcome)
        began, self._collected = max(flight.began, self._collected), time.perf_counter()
        chosen = [len(outcome.tokens) for outcome in outcomes]
        self.drafting.record(flight.round, pieces, chosen, self._collected - began)

    def _settle(self, piece: Piece, outcome: Outcome) -> None:
        request = piece.seat.request
        if outcome.scores:
            request.prompt_logprobs[piece.start :] = outcome.scores
        taken = request.extend(() if request.error else outcome.tokens)
        if outcome.logprobs:
            request.logprobs += outcome.logprobs[:taken]
        if not request.finish_reason and (request.error or outcome.failed):
            request.finish("error", request.error or _why_no_token(request))
        elif not piece.chooses and piece.start + len(piece.tokens) == request.limit:
            request.finish("length")  # it was only to be scored
        if taken or request.finish_reason:
            self._changed[request] = None
        self.scheduler.collected(piece, len(outcome.tokens))

    def _report(self) -> list[Update]:
        updates = [request.update_since(self._live[request]) for request in self._changed]
        changed, self._changed = self._changed, {}
        for request in changed:
            if request.finish_reason:
                del self._live[request]
            else:
                self._live[request] = len(request.tokens)
        return updates

    def _start_over(self) -> None:
        """After a step that broke off, no state on the device can be trusted."""
        self.scheduler, self._flight = Scheduler(self.scheduler.limits), None
        unseen = set(self._added)
        for request, told in self._live.items():
            if request.finish_reason or told < len(request.tokens):
                self._changed[request] = None
            if not request.finish_reason and request not in unseen:
                self.scheduler.waiting.append(request)


def _why_no_token(request: Request) -> str:
    cause = "the model's logits are not finite: export it with another --dtype"
    restricted = request.token_mask or request.sampling.logit_bias
    return f"no token is allowed, or {cause}" if restricted else cause
