"""A matrix rounded in each scheme that it may get, and the error that each leaves."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from ortgdn.arrays import Array
from ortgdn.export.calibrate.products import blas_threads
from ortgdn.export.matrix import LazyMatrix, computed
from ortgdn.export.quantize.compensation import Compensation, is_singular
from ortgdn.export.quantize.packing import one_a_byte, two_a_byte
from ortgdn.export.quantize.rounding import Scheme, dequantise, quantise
from ortgdn.machine import cores

_ROWS_A_PIECE = 256
_MOST_HELD_TOKENS = 384
_MOST_FOR_ONE_CORE = 4096
"""The rows of a Gram matrix that is factorised in about a second."""


@dataclass(frozen=True)
class Seen:
    """What a matrix's inputs were."""

    gram: Array | None
    """`[K, K]`, or None if they were too few to learn from."""
    tokens: float
    """How many it sums."""
    held: Array
    """`[T, K]`: others, which it does not."""
    ridge: float = 0
    """What a weight's squared error costs of itself, for each token. The `gram` includes it."""


class Outcome(NamedTuple):
    error: float
    """The outputs' squared error on the held inputs."""
    searched_error: float
    compensated: float
    """How many weights did better for it. The others are searched."""


class RowFile:
    """The int4 rows of a matrix, in a file."""

    def __init__(self, path: Path, matrix: LazyMatrix, scheme: Scheme, scales: npt.DTypeLike):
        self.path, self._shape, self._scale_type = path, (matrix.rows, matrix.columns), scales
        blocks = matrix.columns // scheme.block
        self._ends = np.cumsum([matrix.columns // 2, blocks * np.dtype(scales).itemsize, blocks])
        path.touch()

    def write(self, first: int, codes: Array, scales: Array, zero_points: Array) -> None:
        with self.path.open("r+b") as stream:
            stream.seek(first * int(self._ends[-1]))
            stream.write(np.hstack([two_a_byte(codes), scales.view(np.uint8), zero_points]).data)

    def parts(self, rows: Array) -> list[Array]:
        table = np.memmap(self.path, np.uint8, "r", shape=(self._shape[0], int(self._ends[-1])))
        packed, scales, zero_points = np.split(np.asarray(table[rows]), self._ends[:-1], axis=1)
        return [one_a_byte(packed), scales.copy().view(self._scale_type), zero_points.copy()]

    def matrix(self) -> LazyMatrix:
        return computed(*self._shape, lambda rows: dequantise(*self.parts(rows)))


class Candidates:
    def __init__(
        self, matrix: LazyMatrix, schemes: Sequence[Scheme], scales: npt.DTypeLike, stem: Path
    ) -> None:
        self.matrix, self.schemes, self._scale_type = matrix, schemes, scales
        self.stored = {
            scheme: RowFile(stem.with_suffix(f".{scheme.block}"), matrix, scheme, scales)
            for scheme in schemes
            if scheme.bits == 4  # plain rounding is good enough for 8
        }
        self._outcomes: dict[Scheme, dict[int, Outcome]] = {scheme: {} for scheme in schemes}

    def outcome(self, scheme: Scheme) -> Outcome:
        """Of all rows. Threads may have rounded them in any order, which must not sway the sum."""
        return Outcome(*np.sum([each for _, each in sorted(self._outcomes[scheme].items())], 0))

    def round(
        self, rows: range, seen: Seen, scheme: Scheme, compensation: Compensation | None, wide: bool
    ) -> None:
        """Store these rows: searched, unless the `compensation` does better on the held inputs."""
        held = seen.held[:: -(-len(seen.held) // _MOST_HELD_TOKENS) or 1].copy()
        part = self.matrix.take(np.asarray(rows))

        def error(weights: Array, parts: list[Array]) -> float:
            wrong = dequantise(*parts)
            wrong -= weights
            own = seen.ridge * len(held) * np.square(wrong).sum() if seen.ridge else 0
            return float(np.square(held @ wrong.T).sum(dtype=np.float64) + own)

        def piece(indices: Array) -> tuple[float, float]:
            weights = part.read(indices, np.float32)
            parts = quantise(weights, scheme, self._scale_type)
            errors = (error(weights, parts),) * 2
            if compensation:
                parts = compensation.quantise(weights, self._scale_type)
                errors = error(weights, parts), errors[1]
            if scheme in self.stored:
                self.stored[scheme].write(rows[indices[0]], *parts)
            return errors

        if wide:
            errors = list(part.pieces(piece, _ROWS_A_PIECE))
        else:
            starts = range(_ROWS_A_PIECE, len(rows), _ROWS_A_PIECE)
            errors = list(map(piece, np.split(np.arange(len(rows)), starts)))
        ours, searched = np.sum(errors, axis=0)
        if compensation and not ours < searched:
            self.round(rows, seen, scheme, None, wide)
        else:
            compensated = part.rows * part.columns if compensation else 0
            self._outcomes[scheme][rows.start] = Outcome(ours, searched, compensated)


def round_all(matrices: Sequence[Candidates], seen: Seen, rows: range | None = None) -> None:
    """Round matrices that share their inputs and schemes: on all cores, or some `rows` on one."""
    is_large = rows is None and matrices[0].matrix.columns > _MOST_FOR_ONE_CORE

    def factorising() -> contextlib.AbstractContextManager[object]:
        return blas_threads(cores()) if is_large else contextlib.nullcontext()

    with factorising():
        gram = seen.gram
        if gram is not None and (
            seen.tokens < len(gram) or not len(seen.held) or is_singular(gram)
        ):
            gram = None
    for scheme in matrices[0].schemes:
        compensation = None
        if gram is not None and scheme.bits == 4:
            with factorising():
                compensation = Compensation(gram, seen.tokens, scheme)
        for each in matrices:
            each.round(rows or range(each.matrix.rows), seen, scheme, compensation, rows is None)
