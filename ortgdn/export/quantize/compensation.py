"""Rounding in which each weight makes up for the errors of those before it.

With `G` the Gram matrix of a matrix's inputs, a row whose weights are off by `e` gives outputs that
are off by `e G e` in square. Written as `sum of cost[j] * (e[j] + feedback[j, :j] . e[:j])^2`, each
term is made small by one weight's rounding, in turn. This is GPTQ's step, without its inverse.
"""

import numpy as np
import numpy.typing as npt

from ortgdn.arrays import Array
from ortgdn.export.quantize.rounding import Scheme, dequantise, quantise_block

_LEAST_DAMPING, _DAMPING_FOR_A_TOKEN_A_COLUMN = 0.01, 0.5
_RIDGE = 1e-4
"""Of an input's energy: less than that is taken for rounding noise."""


def is_singular(gram: Array) -> bool:
    """Whether most inputs follow from the others, which says more of the text than of the model."""
    energy = np.diagonal(gram)
    if not (np.isfinite(gram).all() and np.median(energy) > 0):
        return True
    norms = np.sqrt(np.where(energy > 0, energy, 1))
    correlation = gram / norms / norms[:, None]
    correlation[np.diag_indices_from(gram)] += _RIDGE
    try:
        unexplained = np.square(np.diagonal(np.linalg.cholesky(correlation)))
    except np.linalg.LinAlgError:
        return True
    return bool(np.median(unexplained) < 5 * _RIDGE)


class Compensation:
    """For inputs whose `gram` `[K, K]` sums so many `tokens`, and is not singular.

    Blocks go in the order of their inputs' energy, as do the columns within each, so that the
    weights that matter most have most others after them. A block stays whole: there is no `g_idx`.
    """

    def __init__(self, gram: Array, tokens: float, scheme: Scheme) -> None:
        self._scheme, energy = scheme, np.diagonal(gram)
        blocks = energy.reshape(-1, scheme.block)
        self._blocks = np.argsort(-blocks.sum(1), kind="stable")
        within = np.argsort(-blocks[self._blocks], kind="stable")
        self._order = (within + scheme.block * self._blocks[:, None]).ravel()

        backwards = self._order[::-1]
        damped = gram.take(backwards, 0).take(backwards, 1)
        # The fewer the tokens, the less their correlations are trusted. The mean energy would be
        # no measure: a few inputs of a real model have thousands of times the others'.
        damping = _LEAST_DAMPING + _DAMPING_FOR_A_TOKEN_A_COLUMN * len(gram) / tokens
        damped[np.diag_indices_from(gram)] += damping * (energy[backwards] + np.median(energy)) / 2
        factor = np.ascontiguousarray(np.linalg.cholesky(damped)[::-1, ::-1].T)
        roots = np.diagonal(factor).copy()
        factor /= roots[:, None]
        for own in self._spans():
            # Earlier blocks' errors move a whole block at once, before its grid is chosen.
            factor[own, : own.start] = np.linalg.inv(factor[own, own]) @ factor[own, : own.start]
        self._feedback, self._costs = factor, np.square(roots / roots.max())

    def quantise(self, weights: Array, scale_type: npt.DTypeLike) -> list[Array]:
        """As `rounding.quantise`."""
        errors, results = weights.take(self._order, 1), []
        for own in self._spans():
            moved = errors[:, own] + errors[:, : own.start] @ self._feedback[own, : own.start].T
            feedback, costs = self._feedback[own, own], self._costs[own]
            results.append(quantise_block(moved, self._scheme, scale_type, feedback, costs))
            errors[:, own] -= dequantise(*results[-1])
        orders = self._order, self._blocks, self._blocks
        return [
            np.hstack(parts).take(np.argsort(order), 1)
            for parts, order in zip(zip(*results, strict=True), orders, strict=True)
        ]

    def _spans(self) -> list[slice]:
        size = self._scheme.block
        return [slice(start, start + size) for start in range(0, len(self._order), size)]
