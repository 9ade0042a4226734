"""The n-gram block's lookup and mixer, and the commit of their states."""

from collections.abc import Iterator

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.batch import request_spans, state_row, unpadded
from ortgdn.reference.elementwise import Float64, activate, sigmoid, widen
from ortgdn.reference.norm import rms_norm


def ngram_embedding(
    input_ids: Array,
    multipliers: Array,
    vocab_sizes: Array,
    head_offsets: Array,
    table: Array,
    codebook: Array | None,
    scales: Array | None,
    past_ids: Array,
    lengths: Array | None = None,
    cu_seqlens: Array | None = None,
    state_slots: Array | None = None,
    frozen: Array | None = None,
    *,
    eos_token_id: int,
    state_update_capacity: int = 0,
) -> tuple[Float64, Float64, Float64]:
    """Returns `output`, `present_ids` and `ids_update`."""
    ids, order = input_ids.ravel(), len(multipliers)
    size = table.shape[1] * (1 if codebook is None else codebook.shape[1])
    output = np.zeros((len(ids), len(vocab_sizes), size))
    histories = _Histories(past_ids, input_ids.shape, cu_seqlens, state_update_capacity)
    for span, joined in histories.advance(
        widen(ids - eos_token_id)[:, None], lengths, state_slots, frozen
    ):
        known = joined[:, 0].astype(np.int64) + eos_token_id
        for t, token in enumerate(range(span.start, span.stop)):
            gram = known[t : t + order][::-1].copy()
            gram[1:][np.cumsum(gram[1:] == eos_token_id) > 0] = eos_token_id
            hashes = np.bitwise_xor.accumulate(gram * multipliers)[1:]
            rows = hashes.repeat(len(vocab_sizes) // (order - 1)) % vocab_sizes + head_offsets
            values = table[rows] if codebook is None else codebook[table[rows]]
            output[token] = widen(values).reshape(len(rows), size)
            if scales is not None:
                output[token] *= widen(scales[rows]).repeat(size // scales.shape[1], 1)
    shape = (*input_ids.shape, len(vocab_sizes) * size)
    return output.reshape(shape), histories.present, histories.update


def ngram_mixer(
    input: Array,
    key: Array,
    value: Array,
    key_gain: Array,
    query_gain: Array,
    conv_gain: Array,
    conv_weight: Array,
    past_conv: Array,
    lengths: Array | None = None,
    cu_seqlens: Array | None = None,
    state_slots: Array | None = None,
    frozen: Array | None = None,
    *,
    epsilon: float = 1e-6,
    dilation: int = 1,
    state_update_capacity: int = 0,
) -> tuple[Float64, Float64, Float64]:
    """Returns `output`, `present_conv` and `conv_update`."""
    (streams, hidden), width = key_gain.shape, key_gain.size
    x, k = (widen(each).reshape(-1, streams, hidden) for each in (input, key))
    overlap = rms_norm(k, key_gain, epsilon) * rms_norm(x, query_gain, epsilon)
    score = np.sum(overlap, -1, keepdims=True) / hidden**0.5
    gate = sigmoid(np.sign(score) * np.sqrt(np.maximum(np.abs(score), 1e-6)))
    gated = gate * widen(value).reshape(-1, 1, hidden)

    output = np.zeros((len(x), width))
    histories = _Histories(past_conv, input.shape[:-1], cu_seqlens, state_update_capacity)
    for span, joined in histories.advance(
        rms_norm(gated, conv_gain, epsilon).reshape(-1, width), lengths, state_slots, frozen
    ):
        local = np.zeros_like(output[span])
        for tap, weight in enumerate(widen(conv_weight[:, 0]).T):
            local += weight * joined[tap * dilation :][: len(local)]
        output[span] = (x + gated)[span].reshape(-1, width) + activate(local, "silu")
    return output.reshape(input.shape), histories.present, histories.update


def history_commit(
    accepted: Array, state_slots: Array | None, *layers: Array
) -> tuple[Float64, ...]:
    """Returns the state of each layer, given its state and its update."""
    states = [widen(state) for state in layers[::2]]
    for state, update in zip(states, layers[1::2], strict=True):
        for i, count in enumerate(accepted.tolist()):
            if (row := state_row(state_slots, i, len(state))) is not None:
                state[row] = np.concatenate([state[row], widen(update[i, :count])])[count:]
    return tuple(states)


class _Histories:
    """States that hold each request's last rows."""

    def __init__(
        self, past: Array, tokens: tuple[int, ...], offsets: Array | None, capacity: int
    ) -> None:
        self._spans = request_spans(int(np.prod(tokens)), tokens[0], offsets)
        self.present = widen(past)
        self.update = np.zeros((len(self._spans), capacity, past.shape[2]))

    def advance(
        self, rows: Float64, lengths: Array | None, slots: Array | None, frozen: Array | None
    ) -> Iterator[tuple[slice, Float64]]:
        """Each request's real tokens, and their `rows` behind its past ones."""
        for i, span in enumerate(self._spans):
            if (slot := state_row(slots, i, len(self.present))) is None:
                continue
            real = unpadded(span, lengths, i)
            new, capacity = rows[real], self.update.shape[1]
            joined = np.concatenate([self.present[slot], new])
            self.update[i, : len(new)] = new[:capacity]
            if frozen is None or not frozen[i]:
                self.present[slot] = joined[len(new) :]
            yield real, joined
