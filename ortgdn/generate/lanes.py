"""The device state of a batch of independent sequences, and the steps that move it."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortgdn.folder import MOST_DRAFT_TOKENS, VERIFY_LOGITS
from ortgdn.generate.decoder import Decoder
from ortgdn.generate.device import Array, Buffer, Call

LaneTokens = Mapping[int, Sequence[int]]
"""New tokens by lane. A lane that is left out is idle, and keeps its state."""
_States = Mapping[str, Buffer]

_WIDEST_STEP = MOST_DRAFT_TOKENS + 1
_PREFILL_CHUNK = {"cpu": 512, "cuda": 4096}
_CAPACITY_STEP = 512


@dataclass(frozen=True)
class Logits:
    """A step's logits, on the device and valid until the next step.

    Both methods give, by lane, one entry for each of its last tokens that the model has logits for.
    """

    buffer: Buffer
    argmax: Call
    spans: Mapping[int, tuple[int, slice]]

    def best(self) -> dict[int, Array]:
        """The most likely next tokens. Only these leave the device."""
        self.argmax.run()
        return self._by_lane(self.argmax.outputs["tokens"].read())

    def values(self) -> dict[int, Array]:
        rows = self._by_lane(self.buffer.read())
        return {lane: logits.astype(np.float32, copy=False) for lane, logits in rows.items()}

    def _by_lane(self, array: Array) -> dict[int, Array]:
        return {lane: array[span] for lane, span in self.spans.items()}


class Lanes:
    """`count` sequences of up to `capacity` tokens. Each owns one row of every state tensor."""

    def __init__(self, decoder: Decoder, count: int, capacity: int) -> None:
        self.decoder, self.count, self.capacity = decoder, count, capacity
        self.calls = 0
        """Runs of the model so far."""
        self._lengths = np.zeros(count, np.int64)
        self._peeked = np.zeros(count, np.int64)
        self._mask_width = capacity + _WIDEST_STEP
        self._caches = {}
        for cache in decoder.caches:
            # A mask as wide as the cache would be read as onnxruntime-genai's fixed-width kind.
            heads = decoder.row_shape(cache.past)[0]
            shape = (count, heads, self._mask_width + 1, decoder.folder.head_size)
            self._caches[cache.past] = Buffer.zeros(
                decoder.device, decoder.dtype(cache.past), shape
            )
        self._states = self._zero_states(count)
        self._initial = self._zero_states(1)
        self._updates = {
            state.update: self._empty(state.update, count, *decoder.row_shape(state.update))
            for state in decoder.recurrent
            if state.update
        }
        self._steps: dict[Hashable, tuple[Call, Call]] = {}
        self._commits: dict[int, Call] = {}

    def prefill(self, lane: int, tokens: Sequence[int], chunk: int | None = None) -> Logits:
        """Start `lane` afresh with `tokens`, `chunk` at a time. Gives the last token's logits."""
        chunk = chunk or _PREFILL_CHUNK[self.decoder.device]
        self._peeked[:] = 0
        own = _rows(self._states, lane, lane + 1)
        for start in range(0, len(tokens), chunk):
            piece = tokens[start : start + chunk]
            source = own if start else self._initial
            call = self._bind(lane, 1, len(piece), start + len(piece), source, own, repeated=False)
            self._run(call, {0: piece}, np.array([start]))
            self.calls += 1
        self._lengths[lane] = len(tokens)
        logits = call.outputs[self.decoder.logits]
        _, width, vocab_size = logits.shape
        last = dataclasses.replace(logits, shape=(width, 1, vocab_size)).rows(width - 1, width)
        return Logits(last, self._bind_argmax(last), {lane: (0, slice(None))})

    def advance(self, tokens: LaneTokens) -> Logits:
        """Append up to 8 tokens to each of some lanes. Whatever was peeked is forgotten."""
        self._peeked[:] = 0
        return self._step(tokens, self._states, self._states, self._lengths)

    def peek(self, tokens: LaneTokens) -> Logits:
        """Like `advance`, on a copy of the state. A further peek goes on from this one, with the
        same lanes or fewer."""
        source = self._peek_states if self._peeked.any() else self._states
        return self._step(tokens, source, self._peek_states, self._peeked)

    def commit(self, accepted: Mapping[int, int]) -> None:
        """Keep each lane's first `accepted` tokens of the one peek before, and drop the rest."""
        counts = np.zeros(self._batch_size(accepted), np.int32)
        for lane, count in accepted.items():
            assert 0 <= count <= self._peeked[lane] <= self.decoder.verify_tokens
            counts[lane] = count
        if len(counts) not in self._commits:
            self._commits[len(counts)] = self._bind_commit(len(counts))
        call = self._commits[len(counts)]
        call.inputs["accepted"].write(counts)
        call.run()
        self._lengths[: len(counts)] += counts  # the KV cache needs only its length cut back
        self._peeked[:] = 0

    @functools.cached_property
    def _peek_states(self) -> _States:
        return self._zero_states(self.count)

    def _zero_states(self, rows: int) -> _States:
        decoder = self.decoder
        return {
            name: Buffer.zeros(
                decoder.device, decoder.dtype(name), (rows, *decoder.row_shape(name))
            )
            for name in (state.past for state in decoder.recurrent)
        }

    def _empty(self, name: str, *shape: int) -> Buffer:
        return Buffer.empty(self.decoder.device, self.decoder.dtype(name), shape)

    def _batch_size(self, lanes: Mapping[int, object]) -> int:
        """The leading lanes to run. Each shape is a CUDA graph to record, so there are few."""
        highest = max(lanes)
        if self.decoder.session.replays:
            return min(1 << highest.bit_length(), self.count)
        return highest + 1

    def _step(self, tokens: LaneTokens, source: _States, target: _States, added: Array) -> Logits:
        """Run from the `source` states into `target`, and count the tokens in `added`."""
        rows, width = self._batch_size(tokens), max(map(len, tokens.values()))
        past = (self._lengths + self._peeked)[:rows]
        assert width <= _WIDEST_STEP
        assert all(past[lane] + len(new) <= self.capacity for lane, new in tokens.items())
        mask_width = int(past.max()) + width
        if replays := self.decoder.session.replays:
            width = min(
                size for size in (1, self.decoder.verify_tokens, _WIDEST_STEP) if size >= width
            )
            mask_width = self._mask_width

        key = (rows, width, source is self._states, target is self._states)
        if key not in self._steps:
            views = _rows(source, 0, rows), _rows(target, 0, rows)
            call = self._bind(0, rows, width, mask_width, *views, repeated=True)
            if replays:
                self._run(call, {}, past)  # records the graph while every lane is idle
            self._steps[key] = call, self._bind_argmax(call.outputs[self.decoder.logits])
        call, argmax = self._steps[key]
        if not replays:
            call.rebind("attention_mask", self._empty("attention_mask", rows, mask_width))
        self._run(call, tokens, past)
        self.calls += 1
        for lane, new in tokens.items():
            added[lane] += len(new)
        spans = {lane: (lane, slice(-len(new), None)) for lane, new in tokens.items()}
        return Logits(call.outputs[self.decoder.logits], argmax, spans)

    def _run(self, call: Call, tokens: LaneTokens, past: Array) -> None:
        """Rows are padded on the left, so that each one's last token has the last logits."""
        ids = np.zeros(call.inputs["input_ids"].shape, np.int64)
        mask = np.arange(call.inputs["attention_mask"].shape[1]) < past[:, None]
        for row, new in tokens.items():
            ids[row, -len(new) :] = new
            mask[row, -len(new) :] = True
        call.inputs["input_ids"].write(ids)
        call.inputs["attention_mask"].write(mask)
        if positions := call.inputs.get("position_ids"):
            positions.write(
                np.broadcast_to(past[:, None] + np.arange(ids.shape[1]), positions.shape)
            )
        call.run()

    def _bind(
        self,
        first: int,
        rows: int,
        width: int,
        mask_width: int,
        source: _States,
        target: _States,
        *,
        repeated: bool,
    ) -> Call:
        """A step of `width` tokens for `rows` lanes from `first`."""
        decoder = self.decoder
        caches = _rows(self._caches, first, first + rows)
        inputs = {
            "input_ids": self._empty("input_ids", rows, width),
            "attention_mask": self._empty("attention_mask", rows, mask_width),
            **caches,
            **source,
        }
        if "position_ids" in decoder:  # other builders' models take them, some on three axes
            axes = (3,) * (len(decoder.row_shape("position_ids")) - 1)
            inputs["position_ids"] = self._empty("position_ids", *axes, rows, width)
        outputs = {
            "logits": self._empty("logits", rows, *decoder.row_shape("logits", width)),
            **{cache.present: caches[cache.past] for cache in decoder.caches},
            **{state.present: target[state.past] for state in decoder.recurrent},
            **_rows(self._updates, first, first + rows),
        }
        if VERIFY_LOGITS in decoder:
            shape = decoder.row_shape(VERIFY_LOGITS, min(width, decoder.verify_tokens))
            outputs[VERIFY_LOGITS] = self._empty(VERIFY_LOGITS, rows, *shape)
        return Call(decoder.session, inputs, outputs, repeated=repeated)

    def _bind_argmax(self, logits: Buffer) -> Call:
        tokens = Buffer.empty(logits.device, ir.DataType.INT64, logits.shape[:2])
        return Call(self.decoder.argmax, {"logits": logits}, {"tokens": tokens}, repeated=False)

    def _bind_commit(self, rows: int) -> Call:
        states = _rows(self._states, 0, rows)
        accepted = Buffer.empty(self.decoder.device, ir.DataType.INT32, [rows])
        inputs = {"accepted": accepted, **states, **_rows(self._updates, 0, rows)}
        outputs = {state.present: states[state.past] for state in self.decoder.recurrent}
        call = Call(self.decoder.commit, inputs, outputs, repeated=True)
        if call.replays:
            accepted.write(np.zeros(rows))
            call.run()  # records the graph while nothing is accepted
        return call


def _rows(buffers: _States, start: int, stop: int) -> dict[str, Buffer]:
    return {name: buffer.rows(start, stop) for name, buffer in buffers.items()}


def lanes_for(decoder: Decoder, count: int, capacity: int, *, reuse: Lanes | None) -> Lanes:
    """Lanes at least that large: `reuse`, with its recorded graphs, if it is."""
    if reuse is not None and reuse.count >= count and reuse.capacity >= capacity:
        return reuse
    rounded = -(-capacity // _CAPACITY_STEP) * _CAPACITY_STEP
    return Lanes(decoder, count, min(rounded, decoder.folder.context_length))
