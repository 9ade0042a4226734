"""Drafters that run on the device right after the target, from its hidden states.

Their caches use the target's blocks, so the prefix cache and pre-emption cover them too. Only the
device knows yet how many drafts stood: an input `x_advance` is added to `x`, and gets that count.
"""

import abc
import weakref
from collections.abc import Mapping, Sequence

import numpy as np

from ortgdn.arrays import Array
from ortgdn.engine.execution.device import Backend, Memory, Tensor
from ortgdn.engine.execution.session import Session
from ortgdn.engine.execution.step_inputs import StepInputs
from ortgdn.engine.execution.words import Words
from ortgdn.engine.scheduling.batch import Piece
from ortgdn.folder import MOST_DRAFT_TOKENS
from ortgdn.fusions.packing.spec import Form
from ortgdn.generate.drafters import DraftedRequest
from ortgdn.generate.sampling import Draft
from ortgdn.reference.sampling import OPTIONS, SETTINGS

_SHARED = ("block_table", "table_starts", "adjustments", "biases")


class Head(abc.ABC):
    """A `Drafter` that is also the runner's `Sequel`. It proposes what it guessed after the last
    step. `taps` are the target's outputs that it reads, which all have one form."""

    most: int
    """The guesses that it can make for a request."""
    lookahead: int
    """The positions past a request's end that it writes."""

    def __init__(self, sessions: Sequence[Session], taps: Mapping[str, Form]) -> None:
        self.sessions, self._taps, self._hidden = sessions, list(taps), next(iter(taps.values()))
        self.length = 0
        """The guesses to make for each request after the next step."""
        self._guesses: weakref.WeakKeyDictionary[DraftedRequest, list[int]]
        self._guesses = weakref.WeakKeyDictionary()
        self._states: list[Memory] = []
        self._rows = 0

    def prepare(self, lanes: int, capacity: int) -> None:  # noqa: B027
        """Its caches are among the engine's pools."""

    def propose(
        self, requests: Mapping[int, DraftedRequest], counts: Mapping[int, int]
    ) -> dict[int, Draft]:
        known = {lane: self._guesses.get(request) for lane, request in requests.items()}
        return {lane: Draft(tokens[: counts[lane]]) for lane, tokens in known.items() if tokens}

    def receive(self, pieces: Sequence[Piece], guesses: Array, requests: int) -> None:
        self._guesses.clear()
        for piece, own in zip(pieces, self._by_request(guesses, requests).tolist(), strict=False):
            if own and piece.chooses and min(own) >= 0:
                self._guesses[piece.seat.request] = own

    def reserve(self, tokens: int, device: Backend) -> bool:
        if tokens <= self._rows:
            return False
        rows = 1 << (tokens - 1).bit_length()
        size = rows * self._hidden.width * int(self._hidden.dtype.itemsize)
        self._states, self._rows = [device.zeros(size) for _ in range(len(self._taps) + 1)], rows
        return True

    def taps(self, tokens: int) -> dict[str, Tensor]:
        return {name: self._state(index, tokens) for index, name in enumerate(self._taps)}

    @abc.abstractmethod
    def inputs(self, pieces: Sequence[Piece], step: StepInputs) -> dict[str, Words]: ...

    @abc.abstractmethod
    def guess_count(self, requests: int) -> int: ...

    @abc.abstractmethod
    def queue(self, tensors: Mapping[str, Tensor], max_length: int) -> None: ...

    @abc.abstractmethod
    def _by_request(self, guesses: Array, requests: int) -> Array: ...

    def _state(self, index: int, rows: int) -> Tensor:
        shape = self._hidden.shape_of(rows * self._hidden.width)
        return Tensor(self._hidden.dtype, shape, self._states[index].address)


class Mtp(Head):
    """Its first run caches a row for each of the step's tokens, and makes the first guess. Each
    further run takes the guess before. The next step overwrites the rows that those leave."""

    most = lookahead = MOST_DRAFT_TOKENS

    def inputs(self, pieces: Sequence[Piece], step: StepInputs) -> dict[str, Words]:
        length = self.length
        ids, offsets, chosen = (step.words[name] for name in ("ids", "cu_seqlens", "rows"))
        requests = len(offsets) - 1
        # A row's token is the one after the target's: in `next_ids`, or among `tokens` before that.
        next_ids, places = [*ids[1:], 0], [*range(len(chosen), len(chosen) + len(ids))]
        rows = [0] * requests
        for index, (seat, done, tokens, chooses, draft, _) in enumerate(pieces):
            start, end, first = offsets[index], offsets[index + 1], step.first_rows[index]
            rows[index] = (start if draft.tokens else end) - 1
            if chooses:
                places[end - 1 - len(draft.tokens) : end] = range(
                    first, first + 1 + len(draft.tokens)
                )
            else:
                known = seat.request.tokens  # a prompt that is only scored has nothing after it
                next_ids[end - 1] = known[min(done + len(tokens), len(known) - 1)]
        ends = _ends(pieces, requests)
        turns = _turns(pieces, ends, length) if self.sessions[0].takes("turns") else {}
        return {
            "next_ids": next_ids,
            "draft_places": places,
            "draft_rows": rows if length else (),
            "ends": [end + step for step in range(length + 1) for end in ends],
            "counting": range(requests + 1),
            "zeros": [0] * requests,
            **_settings(step, requests, 1 if length else 0),
            **turns,
        }

    def guess_count(self, requests: int) -> int:
        return requests * self.length

    def queue(self, tensors: Mapping[str, Tensor], max_length: int) -> None:
        [session], [tap] = self.sessions, self._taps
        accepted, counting, zeros = (tensors[name] for name in ("accepted", "counting", "zeros"))
        [requests], [tokens], [rows] = (
            zeros.shape,
            tensors["ids"].shape,
            tensors["draft_rows"].shape,
        )
        ends, guesses = tensors["ends"], tensors["guesses"]
        session.bind({name: tensors[name] for name in _SHARED})
        session.bind({name: tensors[f"draft_{name}"] for name in ("settings", "options")})
        inputs = {
            **{name: tensors[name] for name in ("cu_seqlens", "past_lengths")},
            "places": tensors["draft_places"],
            "candidates": tensors["tokens"].part(0, tensors["tokens"].shape[0] + tokens),
            "stage": counting.part(0, 1),
            "past_lengths_advance": zeros,
            "rows": tensors["draft_rows"],
            "rows_advance": accepted.part(0, rows),
        }
        for run in range(max(guesses.shape[0] // requests, 1)):
            inputs |= {
                tap: self._state(run % 2, requests if run else tokens),
                "hidden": self._state(1 - run % 2, rows),
                "positions": ends.part((run + 1) * requests, rows),
                "positions_advance": accepted.part(0, rows),
                "guesses": guesses.part(run * requests, rows),
            }
            if later := tensors.get("later_turns"):
                own = later.part(3 * (run - 1) * requests, 3 * requests)
                inputs["turns"] = own if run else tensors["position_ids"].part(0, 3 * tokens)
                inputs["turns_advance"] = accepted if run else zeros.part(0, 1)
            session.bind(inputs)
            session.run(1 if run else max_length)
            inputs = {
                "candidates": inputs["guesses"],
                "places": counting.part(0, requests),
                "cu_seqlens": counting,
                "past_lengths": ends.part(run * requests, requests),
                "stage": counting.part(1, 1),
                "past_lengths_advance": accepted,
                "rows": counting.part(0, requests),
                "rows_advance": zeros,
            }

    def _by_request(self, guesses: Array, requests: int) -> Array:
        return guesses.reshape(-1, requests).T


class DFlash(Head):
    """One session caches the step's tokens, and the other runs a block for each request."""

    def __init__(self, sessions: Sequence[Session], taps: Mapping[str, Form], block: int) -> None:
        super().__init__(sessions, taps)
        self.most, self.lookahead = min(block - 1, MOST_DRAFT_TOKENS), block

    def inputs(self, pieces: Sequence[Piece], step: StepInputs) -> dict[str, Words]:
        length = self.length
        requests = len(step.words["table_starts"]) if length else 0
        rows = [0] * requests
        for index, piece in enumerate(pieces if length else ()):
            rows[index] = max(step.first_rows[index], 0) - bool(piece.draft.tokens)
        return {
            "draft_rows": rows,
            "ends": _ends(pieces, requests) if length else (),
            "block_starts": range(0, (requests + 1) * self.lookahead, self.lookahead),
            **_settings(step, requests, self.most),
        }

    def guess_count(self, requests: int) -> int:
        return self.length and requests * self.most

    def queue(self, tensors: Mapping[str, Tensor], max_length: int) -> None:
        context, block = self.sessions
        context.bind({**tensors, **self.taps(tensors["ids"].shape[0])})
        context.run(max_length)
        if tensors["guesses"].shape[0]:
            block.bind({name: tensors[name] for name in (*_SHARED, "guesses")})
            block.bind({name: tensors[f"draft_{name}"] for name in ("settings", "options", "rows")})
            block.bind(dict.fromkeys(("rows_advance", "past_lengths_advance"), tensors["accepted"]))
            sources = {"candidates": "tokens", "past_lengths": "ends", "cu_seqlens": "block_starts"}
            block.bind({name: tensors[source] for name, source in sources.items()})
            block.run(self.lookahead)

    def _by_request(self, guesses: Array, requests: int) -> Array:
        return guesses.reshape(requests, -1)


def _ends(pieces: Sequence[Piece], requests: int) -> list[int]:
    """The tokens that each request's state will cover, less those that are still to be accepted."""
    ends = [piece.start + (0 if piece.draft.tokens else len(piece.tokens)) for piece in pieces]
    return ends + [0] * (requests - len(ends))


def _turns(pieces: Sequence[Piece], ends: list[int], length: int) -> dict[str, Words]:
    """The rotary positions of the runs after the first, `[length - 1, 3, requests]`."""
    firsts = np.array(ends)
    firsts[: len(pieces)] += [piece.seat.request.position_shift for piece in pieces]
    # Nobody reads the guesses of a request that is still within its prompt.
    runs = np.maximum(firsts, 0) + np.arange(max(length - 1, 0))[:, None]
    return {"later_turns": np.repeat(runs, 3, axis=0).ravel()}


def _settings(step: StepInputs, requests: int, rows_each: int) -> dict[str, Words]:
    """Guesses are chosen like each request's next token, but need no logprobs, mask or proposal."""
    if not (step.words["settings"] and requests and rows_each):
        return {"draft_settings": (), "draft_options": ()}
    rows = np.repeat([*step.first_rows, *[0] * requests][:requests], rows_each)
    options = np.array(step.words["options"], np.int32).reshape(-1, OPTIONS)[rows]
    options[:, [3, 6, 7]] = -1
    settings = np.array(step.words["settings"], np.int32).reshape(-1, SETTINGS)[rows]
    return {"draft_settings": settings.ravel(), "draft_options": options.ravel()}
