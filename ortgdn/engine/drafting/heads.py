"""Drafters that run on the device right after the target, from its hidden states.

Their caches use the target's blocks, so the prefix cache and pre-emption cover them too. Only the
device knows yet how many drafts stood: an input `x_advance` is added to `x`, and gets that count.
"""

import abc
from collections.abc import Mapping, Sequence

import numpy as np

from ortgdn.engine.execution.device import Cpu, Memory, Tensor
from ortgdn.engine.execution.session import Session
from ortgdn.engine.execution.step_inputs import OPTIONS, SETTINGS, StepInputs, Words
from ortgdn.engine.scheduling.scheduler import Piece
from ortgdn.folder import MOST_DRAFT_TOKENS
from ortgdn.reference.elementwise import Array

_SHARED = ("block_table", "table_starts", "adjustments", "biases")


class Head(abc.ABC):
    """`taps` names the target's outputs that it reads, each `hidden`'s width and type."""

    most: int
    """The guesses that it can make for a request."""
    lookahead: int
    """The positions past a request's end that it writes."""

    def __init__(self, sessions: Sequence[Session], taps: Sequence[str], hidden: Tensor) -> None:
        self.sessions, self._taps, self._hidden = sessions, taps, hidden
        self._states: list[Memory] = []
        self._rows = 0

    def reserve(self, rows: int, device: Cpu) -> bool:
        """Make room for the hidden states of so many tokens. True if they have moved."""
        if rows <= self._rows:
            return False
        rows = 1 << (rows - 1).bit_length()
        size = rows * self._hidden.shape[-1] * int(self._hidden.dtype.itemsize)
        self._states, self._rows = [device.zeros(size) for _ in range(len(self._taps) + 1)], rows
        return True

    def taps(self, rows: int) -> dict[str, Tensor]:
        return {name: self._state(index, rows) for index, name in enumerate(self._taps)}

    @abc.abstractmethod
    def inputs(self, pieces: Sequence[Piece], step: StepInputs, length: int) -> dict[str, Words]:
        """What it needs to follow a step, and then to make `length` guesses for each request."""

    @abc.abstractmethod
    def guess_count(self, length: int) -> int:
        """The guesses that it gives for each request when asked for `length`."""

    @abc.abstractmethod
    def queue(self, tensors: Mapping[str, Tensor], max_length: int) -> None: ...

    @abc.abstractmethod
    def by_request(self, guesses: Array, requests: int) -> Array: ...

    def _state(self, index: int, rows: int) -> Tensor:
        shape = (1, rows, self._hidden.shape[-1])
        return Tensor(self._hidden.dtype, shape, self._states[index].address)


class Mtp(Head):
    """Its first run caches a row for each of the step's tokens, and makes the first guess. Each
    further run takes the guess before. The next step overwrites the rows that those leave."""

    most = lookahead = MOST_DRAFT_TOKENS

    def inputs(self, pieces: Sequence[Piece], step: StepInputs, length: int) -> dict[str, Words]:
        ids, offsets, chosen = (step.words[name] for name in ("ids", "cu_seqlens", "rows"))
        requests = len(offsets) - 1
        # A row's token is the one after the target's: in `next_ids`, or among `tokens` before that.
        next_ids, places = [*ids[1:], 0], [*range(len(chosen), len(chosen) + len(ids))]
        rows = [0] * requests
        for index, (seat, tokens, draft, chooses) in enumerate(pieces):
            start, end, first = offsets[index], offsets[index + 1], step.first_rows[index]
            rows[index] = (start if draft.tokens else end) - 1
            if chooses:
                places[end - 1 - len(draft.tokens) : end] = range(
                    first, first + 1 + len(draft.tokens)
                )
            else:
                next_ids[end - 1] = seat.request.tokens[seat.computed + len(tokens)]
        ends = _ends(pieces, requests)
        return {
            "next_ids": next_ids,
            "places": places,
            "draft_rows": rows if length else (),
            "ends": [end + step for step in range(length + 1) for end in ends],
            "counting": range(requests + 1),
            "zeros": [0] * requests,
            **_settings(step, requests, 1 if length else 0),
        }

    def guess_count(self, length: int) -> int:
        return length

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
            **{name: tensors[name] for name in ("places", "cu_seqlens", "past_lengths")},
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

    def by_request(self, guesses: Array, requests: int) -> Array:
        return guesses.reshape(-1, requests).T


class DFlash(Head):
    """One session caches the step's tokens, and the other runs a block for each request."""

    def __init__(
        self, sessions: Sequence[Session], taps: Sequence[str], hidden: Tensor, block: int
    ) -> None:
        super().__init__(sessions, taps, hidden)
        self.most, self.lookahead = min(block - 1, MOST_DRAFT_TOKENS), block

    def inputs(self, pieces: Sequence[Piece], step: StepInputs, length: int) -> dict[str, Words]:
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

    def guess_count(self, length: int) -> int:
        return length and self.most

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

    def by_request(self, guesses: Array, requests: int) -> Array:
        return guesses.reshape(requests, -1)


def _ends(pieces: Sequence[Piece], requests: int) -> list[int]:
    """The tokens that each request's state will cover, less those that are still to be accepted."""
    ends = [
        seat.computed + (0 if draft.tokens else len(tokens)) for seat, tokens, draft, _ in pieces
    ]
    return ends + [0] * (requests - len(ends))


def _settings(step: StepInputs, requests: int, rows_each: int) -> dict[str, Words]:
    """Guesses are chosen like each request's next token, but need no logprobs, mask or proposal."""
    if not (step.words["settings"] and requests and rows_each):
        return {"draft_settings": (), "draft_options": ()}
    rows = np.repeat([*step.first_rows, *[0] * requests][:requests], rows_each)
    options = np.array(step.words["options"], np.int32).reshape(-1, OPTIONS)[rows]
    options[:, [3, 6, 7]] = -1
    settings = np.array(step.words["settings"], np.int32).reshape(-1, SETTINGS)[rows]
    return {"draft_settings": settings.ravel(), "draft_options": options.ravel()}
