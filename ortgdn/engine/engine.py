"""`Engine`: requests come and go, and each step advances all that are running."""

import os
import threading
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ortgdn.arguments import require_integer, require_type
from ortgdn.engine import loading
from ortgdn.engine.drafting.drafting import Drafting, DraftSource
from ortgdn.engine.execution.device import open_device
from ortgdn.engine.execution.runner import ModelRunner
from ortgdn.engine.request import Request, Update
from ortgdn.engine.request_options import make_request
from ortgdn.engine.scheduling.borders import Borders
from ortgdn.engine.scheduling.scheduler import Limits, Piece, Scheduler
from ortgdn.engine.spec import BLOCK_SIZE
from ortgdn.folder import ModelFolder
from ortgdn.generate.sampling import NOT_FINITE
from ortgdn.library import require_runtime_for_model
from ortgdn.runtime import Device
from ortgdn.tokenizer import Tokenizer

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


class Engine:
    """Runs a folder from `export`, `fuse` or onnxruntime-genai's builder.

    Up to `lanes` requests run at once, and a step takes up to `prefill_chunk` prompt tokens. They
    draw on a KV cache of `kv_tokens` and on `state_slots` recurrent states, both sized from free
    memory by default; the prefix cache keeps what they leave. `draft` and `draft_tokens` are as in
    `Generator`. Every method may be called from any thread.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        device: Device | None = None,
        draft: DraftSource | None = None,
        draft_tokens: int | None = None,
        fixed_drafts: bool = False,
        lanes: int = 32,
        prefill_chunk: int | None = None,
        threads: int | None = None,
        kv_tokens: int | None = None,
        state_slots: int | None = None,
        prefix_cache: bool = True,
        block_size: int = BLOCK_SIZE,
    ) -> None:
        require_type("folder", folder, str | os.PathLike, "a path")
        require_integer("lanes", lanes, 1, _MOST_LANES)
        require_integer("block_size", block_size, 1, 2**16)
        for name, count, most in (
            ("prefill_chunk", prefill_chunk, 2**31),
            ("threads", threads, _MOST_THREADS),
            ("kv_tokens", kv_tokens, 2**30),
            ("state_slots", state_slots, 2**20),
        ):
            if count is not None:
                require_integer(name, count, 1, most)
        self.folder = ModelFolder.open(folder)
        require_runtime_for_model(self.folder.device, self.folder.ops)
        self.tokenizer = Tokenizer(self.folder.path)
        self.device = loading.choose_device(self.folder, device)
        memory = open_device(self.device)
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
        self.drafting.load(
            self,
            model.head,
            lanes=lanes,
            prefill_chunk=prefill_chunk,
            threads=threads,
            kv_tokens=kv_tokens,
            block_size=block_size,
        )
        context = self.folder.context_length
        blocks, slots = loading.pool_sizes(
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
        self.runner = ModelRunner(model, memory, limits, verifies=draft is not None)
        self._borders = Borders.of(self.tokenizer)
        self.scheduler = Scheduler(limits, self._borders)
        self.drafting.prepare(lanes, self.context_length)
        self._live: dict[Request, tuple[int, int]] = {}
        """How many of each request's tokens and characters updates have told."""
        self._changed: dict[Request, None] = {}
        self._added: deque[Request] = deque()
        self._aborted: deque[Request] = deque()
        self._lock = threading.RLock()
        self._steps = 0

    def add(self, prompt: str | Sequence[int], **options: Any) -> Request:
        """Queue a prompt, as text or token ids. The options are those of `make_request`."""
        return self.submit(make_request(self, prompt, **options))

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
        """Run the model once. Gives an update for each request that grew or ended.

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
            checkpoints=len(scheduler.cache.checkpoints),
            blocks=blocks.size,
            used_blocks=blocks.size - blocks.free,
            slots=slots.size,
            used_slots=slots.size - slots.free,
        )

    def clear_cache(self) -> None:
        """Drop every checkpoint."""
        with self._lock:
            while self.scheduler.cache.checkpoints:
                self.scheduler.cache.evict()

    def _step(self) -> list[Update]:
        began, scheduler = time.perf_counter(), self.scheduler
        self._take_orders()
        if scheduler.running or scheduler.waiting:
            copies, pieces = scheduler.schedule(self.drafting.propose(scheduler.running))
            chosen = self.runner.run(copies, pieces, self.drafting.length)
            self._steps += 1
            for index, piece in enumerate(pieces):
                self._settle(piece, chosen[index], index)
            self.drafting.record(pieces, chosen, time.perf_counter() - began)
        return self._report()

    def _take_orders(self) -> None:
        aborts = len(self._aborted)  # each of these was added before
        while self._added:
            self._live[self._added[0]] = len(self._added[0].tokens), 0
            self.scheduler.waiting.append(self._added.popleft())
        for _ in range(aborts):
            if (request := self._aborted[0]) in self._live and not request.finish_reason:
                request.finish("abort")
                self.scheduler.release(request)
                self._changed[request] = None
            self._aborted.popleft()

    def _settle(self, piece: Piece, tokens: list[int], index: int) -> None:
        request = piece.seat.request
        if piece.chooses:
            self._changed[request] = None
            good = tokens if tokens[-1] >= 0 else tokens[:-1]
            taken = request.extend([] if request.error else good)
            if request.sampling.logprobs is not None:
                request.logprobs += self.runner.logprobs(index, taken, request.sampling.logprobs)
            if not request.finish_reason and (request.error or good is not tokens):
                request.finish("error", request.error or _why_no_token(request))
        self.scheduler.advance(piece.seat, len(tokens) if piece.draft.tokens else len(piece.tokens))

    def _report(self) -> list[Update]:
        updates = []
        for request in self._changed:
            tokens, text = self._live[request]
            new = request.tokens[tokens:]
            logprobs = request.logprobs[tokens - len(request.tokens) :] if new else []
            updates.append(
                Update(request, new, request.text[text:], logprobs, request.finish_reason)
            )
        changed, self._changed = self._changed, {}
        for request in changed:
            if request.finish_reason:
                del self._live[request]
            else:
                self._live[request] = len(request.tokens), len(request.text)
        return updates

    def _start_over(self) -> None:
        """After a step that broke off, no state on the device can be trusted."""
        self.scheduler = Scheduler(self.scheduler.limits, self._borders)
        self.scheduler.waiting.extend(
            r for r in self._live if not r.finish_reason and r not in self._added
        )
        self._changed |= {request: None for request in self._live if request.finish_reason}


def _why_no_token(request: Request) -> str:
    restricted = request.token_mask or request.sampling.logit_bias
    return f"no token is allowed, or {NOT_FINITE}" if restricted else NOT_FINITE
