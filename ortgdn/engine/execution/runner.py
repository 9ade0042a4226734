"""Runs steps: the words that travel to and from the device, and CUDA graphs."""

import ctypes
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortgdn.engine.execution.device import Cpu, Tensor, Work
from ortgdn.engine.execution.pool_memory import PoolMemory
from ortgdn.engine.execution.step_inputs import OPTIONS, SETTINGS, Packer, StepInputs
from ortgdn.engine.loading import LoadedModel
from ortgdn.engine.request import Logprob
from ortgdn.engine.scheduling.scheduler import Copy, Limits, Piece
from ortgdn.reference.elementwise import Array
from ortgdn.reference.sampling import MOST_ALTERNATIVES

_WORD = 4
_FLOATS = frozenset({"settings", "biases", "proposals", "logprobs"})
_MOST_PLANS = 256


@dataclass(slots=True)
class _Plan:
    """Where the inputs and outputs of steps of one shape lie among the words."""

    starts: dict[str, int]
    tensors: dict[str, Tensor]
    inputs: int
    """Where the outputs end."""
    size: int
    runs: int = 0
    replay: Work | None = None


class ModelRunner:
    def __init__(self, model: LoadedModel, device: Cpu, limits: Limits, *, verifies: bool) -> None:
        self._session, self._head, self._device = model.session, model.head, device
        spec = model.spec
        self.packer = Packer(spec.vocab_size, verifies=verifies, pads=device.records)
        self.replays = 0
        """Steps that ran as a CUDA graph."""
        self._widths = {
            "settings": SETTINGS,
            "options": OPTIONS,
            "adjustments": 2,
            "masks": -(-spec.vocab_size // 32),
            "proposals": spec.vocab_size,
            "logprobs": 1 + MOST_ALTERNATIVES,
            "alternatives": MOST_ALTERNATIVES,
        }
        self._plans: dict[tuple[int, ...], _Plan] = {}
        self._reserve(1 << 16)

        self._pools = PoolMemory(spec, device, blocks=limits.blocks, slots=limits.slots + 1)
        for session in (self._session, *(self._head.sessions if self._head else ())):
            session.bind(self._pools.tensors)

    def run(
        self, copies: Sequence[Copy], pieces: Sequence[Piece], guesses: int = 0
    ) -> list[list[int]]:
        """For each piece, its accepted drafts and one more token, which is -1 if there is none.

        A head leaves so many `guesses` at what follows in each piece's seat.
        """
        for copy in copies:
            self._pools.copy(*copy)
        inputs, head = self.packer.pack(pieces), self._head
        requests = len(inputs.words["table_starts"])
        if head:
            inputs.words = head.inputs(pieces, inputs, guesses) | inputs.words
            if head.reserve(len(inputs.words["ids"]), self._device):
                self._plans.clear()
        self._plan = plan = self._plan_for(
            inputs, requests * head.guess_count(guesses) if head else 0
        )
        self._first_rows, words = inputs.first_rows, self._words
        for name, values in inputs.words.items():
            if size := len(values):
                words[(start := plan.starts[name]) : start + size] = values
        self._launch(plan, inputs)
        self._device.wait()

        if head:
            made = head.by_request(self._read("guesses"), requests)[:, :guesses].tolist()
            for piece, own in zip(pieces, made, strict=False):
                piece.seat.guesses = own if min(own, default=0) >= 0 else []
        tokens = self._read("tokens").tolist()
        chosen: list[list[int]] = []
        for piece, first in zip(pieces, inputs.first_rows, strict=False):
            row = first
            for draft in piece.draft.tokens:
                if tokens[row] != draft:
                    break
                row += 1
            chosen.append(tokens[first : row + 1] if piece.chooses else [])
        return chosen

    def logprobs(self, piece: int, tokens: Sequence[int], wanted: int) -> list[Logprob]:
        """Of the tokens that the last step chose for its `piece`-th piece."""
        logprobs, alternatives = self._read("logprobs").view(np.float32), self._read("alternatives")
        found = []
        for row, token in enumerate(tokens, self._first_rows[piece]):
            own, *others = logprobs[row, : 1 + wanted].tolist()
            pairs = zip(alternatives[row, :wanted].tolist(), others, strict=True)
            found.append(Logprob(token, own, [pair for pair in pairs if pair[0] >= 0]))
        return found

    def _read(self, output: str) -> Array:
        start, shape = self._plan.starts[output], self._plan.tensors[output].shape
        return self._words[start : start + math.prod(shape)].reshape(shape)

    def _launch(self, plan: _Plan, inputs: StepInputs) -> None:
        """A shape runs plainly once, which lets the runtime allocate, and is recorded next time."""
        plan.runs += 1
        work = functools.partial(self._queue, plan, inputs.max_length)
        if inputs.repeats and plan.runs == 2:
            plan.replay = self._device.record(work)
        self.replays += plan.replay is not None
        (plan.replay or work)()

    def _queue(self, plan: _Plan, max_length: int) -> None:
        host, memory, border = self._host.address, self._memory.address, plan.inputs * _WORD
        self._device.copy(memory + border, host + border, plan.size * _WORD - border)
        self._session.bind(plan.tensors)
        if self._head:
            self._session.bind(self._head.taps(plan.tensors["ids"].shape[0]))
        self._session.run(max_length)
        if self._head:
            self._head.queue(plan.tensors, max_length)
        self._device.copy(host, memory, border)

    def _plan_for(self, inputs: StepInputs, guesses: int) -> _Plan:
        sizes = {name: len(values) for name, values in inputs.words.items()}
        sizes["block_table"] = _room(sizes["block_table"], 1 << 10)
        if sizes["settings"]:
            sizes["biases"] = _room(sizes["biases"], 1 << 10)
            sizes["adjustments"] = 2 * sizes["biases"]
            for name in ("masks", "proposals"):
                sizes[name] = _room(sizes[name], self._widths[name])
        key = (inputs.max_length, guesses, *sizes.values())
        if not (plan := self._plans.pop(key, None)):
            plan = self._lay_out(sizes, guesses)
        if inputs.repeats:
            if len(self._plans) == _MOST_PLANS:
                del self._plans[next(iter(self._plans))]
            self._plans[key] = plan
        return plan

    def _lay_out(self, inputs: dict[str, int], guesses: int) -> _Plan:
        described = inputs["settings"] // SETTINGS
        outputs = {
            "guesses": guesses,
            "accepted": inputs.get("first_rows", 0),
            **{name: described * self._widths[name] for name in ("logprobs", "alternatives")},
            "tokens": inputs["rows"],  # last, so that a head's first input continues it
        }
        sizes = outputs | inputs
        *starts, total = itertools.accumulate(sizes.values(), initial=0)
        if total > len(self._words):
            self._reserve(2 * total)
        tensors = {}
        for (name, size), start in zip(sizes.items(), starts, strict=True):
            kind = name.removeprefix("draft_")
            dtype = ir.DataType.FLOAT if kind in _FLOATS else ir.DataType.INT32
            shape = (size // width, width) if (width := self._widths.get(kind)) else (size,)
            tensors[name] = Tensor(dtype, shape, self._memory.address + start * _WORD)
        return _Plan(dict(zip(sizes, starts, strict=True)), tensors, starts[len(outputs)], total)

    def _reserve(self, words: int) -> None:
        self._plans.clear()
        memory = self._device.zeros(words * _WORD)
        host = self._device.twin(memory, words * _WORD)
        view = np.ctypeslib.as_array((ctypes.c_int32 * words).from_address(host.address))
        self._memory, self._host, self._words = memory, host, view


def _room(size: int, unit: int) -> int:
    """At least `size`: 0, or `unit` times a power of two, so that few shapes occur."""
    return size and unit << ((size - 1) // unit).bit_length()
