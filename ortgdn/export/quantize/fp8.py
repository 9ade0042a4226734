"""An FP8 matrix's tensors: a release's own bytes, or weights that are rounded here."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.export.matrix import LazyMatrix
from ortgdn.export.quantize.packing import streamed_together
from ortgdn.export.quantize.rounding import round_to_fp8
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.fp8 import FP8, TILE, Tiling
from ortgdn.graph.streamed import StreamedTensor

_PIECE_ELEMENTS = 2**20
_NAN = 0x7F


class Fp8Matrix:
    def __init__(
        self, matrix: LazyMatrix, tiling: Tiling, parts: Callable[[Array], tuple[Array, Array]]
    ) -> None:
        self.matrix, self.tiling, self._parts = matrix, tiling, parts

    @classmethod
    def rounded(
        cls, matrices: Sequence[LazyMatrix], tilings: Sequence[Tiling]
    ) -> list["Fp8Matrix"]:
        """In the `tilings`' tiles or, unless all are whole ones, all with a scale for each row."""

        def one(matrix: LazyMatrix, tiling: Tiling) -> "Fp8Matrix":
            def parts(rows: Array) -> tuple[Array, Array]:
                return round_to_fp8(matrix.read(rows, np.float32).reshape(-1, *tiling.grid[1:]))

            return cls(matrix, tiling, parts)

        if not all(tiling.fits for tiling in tilings):
            tilings = [replace(tiling, sharing="row") for tiling in tilings]
        return list(map(one, matrices, tilings))

    @classmethod
    def released(
        cls, name: str, matrices: Sequence[LazyMatrix], tilings: Sequence[Tiling]
    ) -> list["Fp8Matrix"]:
        """The same with the release's codes and scales. Empty if they fit neither way."""
        stored = [matrix.fp8 for matrix in matrices if matrix.fp8]
        if len(stored) < len(matrices):
            return []
        if not all(
            s.tiled and _keeps_tiles(s.scales, t) for s, t in zip(stored, tilings, strict=True)
        ):
            if any(each.scales.columns > 1 for each in stored):
                return []
            tilings = [replace(tiling, sharing="row") for tiling in tilings]

        def one(codes: LazyMatrix, scales: LazyMatrix, tiling: Tiling) -> "Fp8Matrix":
            def parts(rows: Array) -> tuple[Array, Array]:
                piece = codes.read(rows, np.uint8)
                if (piece & _NAN).max() == _NAN:
                    raise OrtgdnError(f"{name} has weights that are NaN: the checkpoint is damaged")
                firsts = rows.reshape(-1, tiling.tile[0], tiling.interleaved)[:, 0]
                return piece, scales.read(firsts.ravel(), np.float32)

            return cls(codes, tiling, parts)

        return [one(s.codes, s.scales, t) for s, t in zip(stored, tilings, strict=True)]

    def tensors(self) -> dict[str, StreamedTensor]:
        tiling = self.tiling
        forms = {"codes": (FP8, tiling.shape), "scales": (FLOAT, tiling.scales_shape)}
        return streamed_together(self._pieces, forms)

    def _pieces(self) -> Iterator[tuple[Array, Array]]:
        band = self.tiling.tile[0] * self.tiling.interleaved
        bands = max(_PIECE_ELEMENTS // (band * self.matrix.columns), 1)
        for codes, scales in self.matrix.pieces(self._parts, bands * band):
            yield codes.view(FP8.numpy()), scales


def _keeps_tiles(scales: LazyMatrix, tiling: Tiling) -> bool:
    """Whether the rows, as they have been rearranged, still share their scales tile by tile."""

    def shared(rows: Array) -> bool:
        bits = scales.read(rows, np.float32).view(np.uint32)
        bands = bits.reshape(-1, TILE, tiling.interleaved * scales.columns)
        return bool((bands == bands[:, :1]).all())

    return tiling.fits and all(scales.pieces(shared, 32 * TILE))
