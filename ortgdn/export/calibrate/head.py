"""How far a change in the last hidden states, or in the head, moves the model's predictions."""

import numpy as np

from ortgdn.arrays import Array
from ortgdn.export.calibrate.products import on_the_host, softmax
from ortgdn.export.matrix import LazyMatrix

_LIKELIEST_TOKENS = 4096
_POSITIONS_A_PASS = 128


class Divergence:
    """From the predictions for `hidden [T, K]`, among the tokens that are likeliest in them."""

    def __init__(self, head: LazyMatrix, hidden: Array) -> None:
        mass = np.zeros(head.rows)
        for start in range(0, len(hidden), _POSITIONS_A_PASS):
            some = hidden[start : start + _POSITIONS_A_PASS]
            logits = np.hstack([some @ rows.T for rows in head.blocks(np.float32)])
            mass += softmax(logits).sum(0)
        self._tokens = np.sort(np.argsort(-mass, kind="stable")[:_LIKELIEST_TOKENS])
        self._hidden, self._head = hidden, head.read(self._tokens, np.float32)
        self._chances = softmax(on_the_host(hidden, self._head))

    def of_hidden(self, hidden: Array) -> float:
        return self._of(on_the_host(hidden - self._hidden, self._head))

    def of_head(self, head: LazyMatrix) -> float:
        return self._of(on_the_host(self._hidden, head.read(self._tokens, np.float32) - self._head))

    def _of(self, change: Array) -> float:
        """The mean KL divergence, to second order in the logits' `change`."""
        change -= (self._chances * change).sum(1, keepdims=True)
        return float((self._chances * np.square(change)).sum(dtype=np.float64)) / 2 / len(change)
