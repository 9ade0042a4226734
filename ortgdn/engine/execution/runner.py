"""Runs steps: `launch` queues one and gives a ticket, and `collect` reads its results."""

import functools
import itertools
import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.engine.execution.device import Backend, Tensor, Work
from ortgdn.engine.execution.pool_memory import PoolMemory
from ortgdn.engine.execution.session import Session
from ortgdn.engine.execution.step_inputs import InputWriter, StepInputs
from ortgdn.engine.execution.words import Mailbox, WordBuffer, Words
from ortgdn.engine.request import Logprob
from ortgdn.engine.scheduling.batch import UNSEEN, Batch, Piece, Seat
from ortgdn.fusions.packing.spec import StepSpec

_MOST_PLANS = 256
_ROUNDED = {"block_table": 1 << 10, "biases": 1 << 10, "adjustments": 1 << 11}
"""Tables that grow from step to step get room in these units, so that few shapes occur."""


class Sequel(Protocol):
    """Work that follows each step on the device, such as a drafting head's."""

    @property
    def sessions(self) -> Sequence[Session]:
        """They get the pools too."""

    def inputs(self, pieces: Sequence[Piece], step: StepInputs) -> dict[str, Words]:
        """Its own words. One named `draft_x` has the form of the step's `x`."""

    def guess_count(self, requests: int) -> int:
        """The words that it will give."""

    def reserve(self, tokens: int, device: Backend) -> bool:
        """Make room for the taps of so many tokens. True if they have moved."""

    def taps(self, tokens: int) -> dict[str, Tensor]:
        """Where the step is to write what it reads."""

    def queue(self, tensors: Mapping[str, Tensor], max_length: int) -> None: ...

    def receive(self, pieces: Sequence[Piece], guesses: Array, requests: int) -> None: ...


@dataclass(slots=True)
class _Plan:
    """Where the inputs and outputs of steps of one shape lie among the words."""

    starts: dict[str, int]
    tensors: dict[str, Tensor]
    start: int
    end: int
    runs: int = 0
    replay: Work | None = None


class Ticket(NamedTuple):
    """A step that is launched. It must be collected before the next but one is."""

    pieces: Sequence[Piece]
    inputs: StepInputs
    plan: _Plan
    mailbox: Mailbox

    def read(self, output: str) -> Array:
        start, shape = self.plan.starts[output], self.plan.tensors[output].shape
        return self.mailbox.words[start : start + math.prod(shape)].reshape(shape)


@dataclass(slots=True)
class Outcome:
    """What a step gave for one piece."""

    tokens: list[int]
    """Its accepted drafts and one more, if it chooses."""
    logprobs: Sequence[Logprob] = ()
    scores: Sequence[Logprob] = ()
    failed: bool = False
    """Whether a row had no token. `tokens` ends before it."""


class ModelRunner:
    def __init__(
        self, session: Session, spec: StepSpec, device: Backend, sequel: Sequel | None, **rows: int
    ) -> None:
        """`rows` has the number of blocks and of slots."""
        self._session, self._spec, self._device, self._sequel = session, spec, device, sequel
        self.writer = InputWriter(spec.vocab_size, verifies=spec.verifies, pads=device.queues)
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self._words = WordBuffer(device)
        self._chosen: dict[Seat, int] = {}
        """Where the last step leaves each token, counted back from the border."""
        self.waited = 0.0
        """All the seconds for which `collect` has waited for the device."""
        self._pools = PoolMemory(spec, device, **rows)
        for each in (session, *(sequel.sessions if sequel else ())):
            each.bind(self._pools.tensors)

    def launch(self, batch: Batch) -> Ticket:
        for copy in batch.copies:
            self._pools.copy(*copy)
        pieces, sequel = batch.pieces, self._sequel
        inputs, guesses = self.writer.write(pieces), 0
        if sequel:
            inputs.words = sequel.inputs(pieces, inputs) | inputs.words
            guesses = sequel.guess_count(len(inputs.words["table_starts"]))
            if sequel.reserve(len(inputs.words["ids"]), self._device):
                self._plans.clear()
        plan = self._plan_for(inputs, guesses)
        ticket = Ticket(pieces, inputs, plan, self._words.next_mailbox())
        self._fill(ticket)
        try:
            self._words.upload(ticket.mailbox, plan.end)
            with self._session.host_weights.guard.queuing():
                self._run(plan, inputs)
            self._words.download(ticket.mailbox, plan.start)
        finally:
            ticket.mailbox.arrived.set()
        rows = len(inputs.words["rows"])
        self._chosen = {p.seat: rows - r for p, r in zip(pieces, inputs.first_rows, strict=False)}
        return ticket

    def collect(self, ticket: Ticket) -> list[Outcome]:
        """Wait for a step. Gives an outcome for each piece."""
        pieces, inputs = ticket.pieces, ticket.inputs
        asked = time.perf_counter()
        ticket.mailbox.arrived.wait()
        self.waited += time.perf_counter() - asked
        self._session.host_weights.guard.check()
        if self._sequel:
            self._sequel.receive(pieces, ticket.read("guesses"), len(inputs.words["table_starts"]))
        tokens = ticket.read("tokens").tolist()
        if inputs.max_length == 1 and not inputs.words["settings"] and -1 not in tokens:
            return [
                Outcome([tokens[row]] if row >= 0 else [])
                for row in inputs.first_rows[: len(pieces)]
            ]
        rows = zip(pieces, inputs.first_rows, inputs.scored_rows, strict=False)
        return [_outcome(ticket, tokens, *each) for each in rows]

    def _fill(self, ticket: Ticket) -> None:
        """The graph finds its tokens among the words: in `ids`, or in the last step's outputs."""
        given, starts, words = ticket.inputs.words, ticket.plan.starts, ticket.mailbox.words
        places = np.arange(starts["ids"], starts["ids"] + len(given["ids"]), dtype=np.int32)
        border, chosen = self._words.border, self._chosen
        unseen = {
            offset: border - chosen[piece.seat]
            for piece, offset in zip(ticket.pieces, given["cu_seqlens"], strict=False)
            if piece.tokens[0] == UNSEEN
        }
        if unseen:
            places[[*unseen]] = [*unseen.values()]
        latest = [starts["nothing"] if index < 0 else places[index] for index in given["latest"]]
        derived: dict[str, Words] = {"places": places, "latest": latest, "nothing": [-1]}
        for name, values in (given | derived).items():
            if size := len(values):
                words[(start := starts[name]) : start + size] = values

    def _run(self, plan: _Plan, inputs: StepInputs) -> None:
        """A shape runs plainly once, which lets the runtime allocate, and is recorded next time."""
        plan.runs += 1
        work = functools.partial(self._queue, plan, inputs.max_length, inputs.short_requests)
        if inputs.repeats and plan.runs == 2:
            if self._device.quiet.acquire(blocking=False):
                try:
                    plan.replay = self._device.record(work)
                finally:
                    self._device.quiet.release()
            else:
                plan.runs -= 1  # a step does not wait for the vision tower
        (plan.replay or work)()

    def _queue(self, plan: _Plan, max_length: int, short_requests: tuple[int, int]) -> None:
        self._session.bind(plan.tensors)
        if self._sequel:
            self._session.bind(self._sequel.taps(plan.tensors["ids"].shape[0]))
        self._session.run(max_length, short_requests)
        if self._sequel:
            self._sequel.queue(plan.tensors, max_length)

    def _plan_for(self, inputs: StepInputs, guesses: int) -> _Plan:
        sizes = {name: len(values) for name, values in inputs.words.items()}
        sizes |= {name: _room(sizes[name], unit) for name, unit in _ROUNDED.items()}
        sizes |= {n: _room(sizes[n], self._spec.words[n].width) for n in ("masks", "proposals")}
        key = (inputs.max_length, *inputs.short_requests, guesses, *sizes.values())
        if not (plan := self._plans.pop(key, None)):
            plan = self._lay_out(sizes | {"places": sizes["ids"], "nothing": 1}, guesses)
        if inputs.repeats:
            if len(self._plans) == _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = plan
        return plan

    def _lay_out(self, inputs: dict[str, int], guesses: int) -> _Plan:
        forms, buffer = self._spec.words, self._words
        described = inputs["positions"]
        outputs = {
            "guesses": guesses,
            "accepted": inputs.get("first_rows", 0),
            **{name: described * forms[name].width for name in ("logprobs", "alternatives")},
            "tokens": inputs["rows"],  # last, so that a sequel's first input continues it
        }
        if buffer.reserve(sum(outputs.values()), sum(inputs.values())):
            self._plans.clear()
        sizes, first = outputs | inputs, buffer.border - sum(outputs.values())
        *starts, end = itertools.accumulate(sizes.values(), initial=first)
        tensors = {"words": Tensor(ir.DataType.INT32, (buffer.size,), buffer.address(0))}
        for (name, size), start in zip(sizes.items(), starts, strict=True):
            form = self._spec.form(name.removeprefix("draft_"))
            tensors[name] = Tensor(form.dtype, form.shape_of(size), buffer.address(start))
        return _Plan(dict(zip(sizes, starts, strict=True)), tensors, first, end)


def _outcome(ticket: Ticket, tokens: list[int], piece: Piece, first: int, scored: int) -> Outcome:
    request, end = piece.seat.request, first + piece.chooses
    for draft in piece.draft.tokens:
        if tokens[end - 1] != draft:
            break
        end += 1
    chosen, wanted = tokens[first:end], request.sampling.logprobs
    if failed := -1 in chosen:
        chosen.pop()
    logprobs = () if wanted is None else _logprobs(ticket, first, chosen, wanted)
    if not piece.scored:
        return Outcome(chosen, logprobs, (), failed)
    forced = tokens[scored : scored + len(piece.scored)]
    if -1 in forced:
        return Outcome([], failed=True)
    scores = [
        # Only a token that the model rules out can fail to win.
        each if each.token == token else Logprob(token, -math.inf, each.alternatives)
        for each, token in zip(
            _logprobs(ticket, scored, forced, request.prompt_alternatives or 0),
            piece.scored,
            strict=True,
        )
    ]
    return Outcome(chosen, logprobs, scores, failed)


def _logprobs(ticket: Ticket, first: int, tokens: Sequence[int], wanted: int) -> list[Logprob]:
    rows = slice(first, first + len(tokens))
    logprobs = ticket.read("logprobs")[rows, : 1 + wanted].view(np.float32).tolist()
    alternatives = ticket.read("alternatives")[rows, :wanted].tolist()
    return [
        Logprob(token, own, [pair for pair in zip(others, theirs, strict=True) if pair[0] >= 0])
        for token, (own, *theirs), others in zip(tokens, logprobs, alternatives, strict=True)
    ]


def _room(size: int, unit: int) -> int:
    """At least `size`: 0, or `unit` times a power of two, so that few shapes occur."""
    return size and unit << ((size - 1) // unit).bit_length()
