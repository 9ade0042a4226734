"""Choosing tokens from logits."""

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.elementwise import Float64, widen
from ortgdn.schemas import MOST_ALTERNATIVES

SETTINGS, OPTIONS = 6, 8
"""The widths of the inputs of these names."""


def sample(
    logits: Array,
    drafts: Array | None = None,
    first_rows: Array | None = None,
    settings: Array | None = None,
    options: Array | None = None,
    positions: Array | None = None,
    adjustments: Array | None = None,
    biases: Array | None = None,
    masks: Array | None = None,
    proposals: Array | None = None,
    latest: Array | None = None,
) -> tuple[Float64, Float64, Float64, Float64]:
    """Returns `tokens` `[R]`, `accepted` `[B]`, `logprobs` `[R, 21]`, `alternatives` `[R, 20]`."""
    rows, size = logits.shape[-2], logits.shape[-1]
    given = widen(logits).reshape(rows, size)
    drafts = np.full(rows, -1) if drafts is None else drafts
    latest = np.full(rows, -1) if latest is None else latest
    described = 0 if settings is None else len(settings)
    tokens = np.array([_best(x) for x in given], int)
    logprobs = np.zeros((described, 1 + MOST_ALTERNATIVES))
    alternatives = np.zeros((described, MOST_ALTERNATIVES))
    for row in np.flatnonzero(tokens[:described] >= 0):
        assert settings is not None
        assert options is not None
        assert positions is not None
        temperature, top_p, min_p, presence, frequency, repetition = widen(settings[row])
        top_k, _, _, wanted, first, count, mask, proposal = options[row]

        counts, bias = np.full(size, -1), np.zeros(size)
        if adjustments is not None and biases is not None:
            listed, times = adjustments[first : first + count].T
            counts[listed], bias[listed] = times, biases[first : first + count]
        for token in (*_leading(drafts[:row][::-1]), *_leading(latest[row : row + 1])):
            counts[token] = max(counts[token], 0) + 1
        x = given[row]
        x = np.where(counts < 0, x, np.where(x > 0, x / repetition, x * repetition))
        x = x - np.where(counts > 0, presence + counts * frequency, 0) + bias
        if masks is not None and mask >= 0:
            x[masks[mask].repeat(32)[:size] >> np.arange(size) % 32 & 1 == 0] = -np.inf

        tokens[row] = _best(x)
        if temperature > 0 and tokens[row] >= 0:
            p = distribution(x, temperature, top_k, top_p, min_p)
            seed = options[row, 1:3].view(np.uint64)
            uniform = _uniform(seed, positions[row], size + 1)
            if proposals is not None and proposal >= 0 and (draft := drafts[row]) >= 0:
                q = proposals[proposal]
                stands = uniform[size] * q[draft] < p[draft]
                p = (np.arange(size) == draft) * 1.0 if stands else np.maximum(p - q, 0)
            tokens[row] = np.argmax(p / -np.log1p(-uniform[:size]))
        if wanted >= 0 and tokens[row] >= 0:
            normalised = given[row] - np.logaddexp.reduce(given[row])
            order = np.argsort(-given[row], kind="stable")[:wanted]
            alternatives[row, :wanted], logprobs[row, 1 : 1 + wanted] = -1, -np.inf
            alternatives[row, : len(order)] = order
            logprobs[row, : 1 + len(order)] = normalised[[tokens[row], *order]]

    standing = np.where(tokens == drafts, drafts, -1)
    accepted = [
        1 + len(_leading(standing[row:])) if 0 <= row < rows and drafts[row] >= 0 else 0
        for row in (() if first_rows is None else first_rows)
    ]
    return widen(tokens), np.array(accepted, float), logprobs, alternatives


def distribution(
    logits: Array, temperature: float, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> Float64:
    """The probability of each token, at a positive temperature."""
    x = widen(logits)
    weights = np.exp((x - x.max()) / temperature)
    order = np.argsort(-x)
    if 0 < top_k < len(x):
        weights[x < x[order[top_k - 1]]] = 0
    if top_p < 1:
        sums = np.cumsum(weights[order])
        weights[x < x[order[np.searchsorted(sums, top_p * sums[-1])]]] = 0
    weights[weights < min_p] = 0
    probabilities: Float64 = weights / weights.sum()
    return probabilities


def _best(x: Float64) -> int:
    return int(x.argmax()) if np.isfinite(x.max()) else -1


def _leading(tokens: Array) -> Array:
    """Those before the first -1."""
    return tokens[: int(np.argmax(np.append(tokens, -1) < 0))]


def _uniform(seed: Array, position: int, count: int) -> Float64:
    """A number between 0 and 1 for each token, by SplitMix64."""

    def mix(x: Array, index: Array) -> Array:
        x = x + (index.astype(np.uint64) + 1) * np.uint64(0x9E3779B97F4A7C15)
        x = (x ^ x >> 30) * np.uint64(0xBF58476D1CE4E5B9)
        x = (x ^ x >> 27) * np.uint64(0x94D049BB133111EB)
        return np.asarray(x ^ x >> 31)

    stream = mix(mix(seed, np.zeros(1)), np.array([position]))
    return np.minimum((widen(mix(stream, np.arange(count)) >> 32) + 0.5) / 2**32, 1 - 2.0**-24)
