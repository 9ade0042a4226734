"""Which scheme each matrix of a model gets."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.export.options import BLOCK_SIZES, ExportOptions
from ortgdn.export.quantize.rounding import Scheme

Role = Literal[
    "exact", "gate", "input", "output", "down", "experts", "embedding", "head", "tied head"
]
"""What a matrix is for. An `input` reads the residual stream, and an `output` or a feed-forward
block's `down` adds to it. An `exact` one is small, and steers routing or the state's decay. A
`gate` mixes the residual's streams, and has 8 bits at the least."""
Shapes = Sequence[tuple[int, int]]

MOST_BITS_A_WEIGHT = 5
_GATHERED = ("embedding", "tied head")
"""These are symmetric: the gather and the product lay zero points out differently."""
_FINE, _COARSE, _WIDE = BLOCK_SIZES


@dataclass(frozen=True)
class _Request:
    role: Role
    shapes: Shapes


@dataclass(frozen=True)
class Calibrated:
    """What a calibration has settled."""

    schemes: Mapping[str, Scheme]
    parts: Mapping[str, Callable[[Array], list[Array]]]
    """For each matrix that it rounded, what gives the codes, scales and zero points of rows."""


class Recipe:
    """Gives schemes while a graph is built. After `spend`, the next build gets better ones."""

    def __init__(self, options: ExportOptions, calibrated: Calibrated | None = None) -> None:
        self._bits = {None: None, "int4": 4, "int8": 8, "fp8": 8}[options.quantize]
        self._fp8 = options.quantize == "fp8"
        self._plain, self._block = options.recipe == "plain", options.block_size
        self.on_cuda = options.device == "cuda"
        self.searches = self._bits == 4 and not self._plain
        self._requests: dict[str, _Request] = {}
        self._schemes = dict(calibrated.schemes if calibrated else {})
        self.parts = calibrated.parts if calibrated else {}

    def rounds_to_fp8(self, role: Role) -> bool:
        """The other roles get int8, which loses less, and gains nothing from FP8 arithmetic."""
        return self._fp8 and role in ("input", "output", "down", "experts")

    def scheme(self, name: str, role: Role, *shapes: tuple[int, int]) -> Scheme | None:
        """The one scheme of the matrices of these shapes, or None if they stay as they are."""
        if self._bits is None or role == "exact" or (self._plain and role == "embedding"):
            return None
        if role == "gate":  # its rank need not be a multiple of the other matrices' blocks
            block = math.gcd(self._block or _COARSE, *(columns for _, columns in shapes))
            return Scheme(8, block) if block >= _FINE else None
        request = self._requests[name] = _Request(role, shapes)
        first = self._fitted(request, self._bits, _COARSE if self.searches else _FINE)
        return self._schemes.setdefault(name, first)

    def spend(self, spare_bits: int, scale_bits: int) -> None:
        """Improve schemes in the order of what a bit gains, as far as `spare_bits` go."""

        def named(*roles: Role) -> list[str]:
            return [name for name, request in self._requests.items() if request.role in roles]

        def size(name: str, scheme: Scheme) -> int:
            return self.size(name, scheme, scale_bits)

        heads = named("head", "tied head")
        for names, bits, block in (
            (heads, 8, _WIDE),
            (named("down")[:1], 8, _WIDE),
            (heads + named("down", "output"), 4, _FINE),
            (named("input", "experts"), 4, _FINE),
        ):
            better = {
                name: self._fitted(self._requests[name], bits, block)
                for name in names
                if self._schemes[name].bits == 4
            }
            cost = sum(size(n, new) - size(n, self._schemes[n]) for n, new in better.items())
            if cost <= spare_bits:
                spare_bits -= cost
                self._schemes |= better

    def role(self, name: str) -> Role | None:
        """None for a matrix whose scheme is no matter of choice."""
        return self._requests[name].role if name in self._requests else None

    def current(self, name: str) -> Scheme:
        return self._schemes[name]

    def choices(self, name: str) -> list[Scheme]:
        """The schemes that a matrix can have, from the smallest on."""
        kinds = (4, _WIDE), (4, _COARSE), (4, _FINE), (8, _WIDE)
        return list(dict.fromkeys(self._fitted(self._requests[name], *kind) for kind in kinds))

    def size(self, name: str, scheme: Scheme, scale_bits: int) -> int:
        return sum(scheme.size_in_bits(*shape, scale_bits) for shape in self._requests[name].shapes)

    def for_experts(self, scheme: Scheme, shapes: Shapes) -> Scheme:
        """`scheme`, in blocks of half the size if the stock op can read only those."""
        if self.is_misread(scheme, shapes) and scheme.block > _FINE:
            return replace(scheme, block=scheme.block // 2)
        return scheme

    def is_misread(self, scheme: Scheme, shapes: Shapes) -> bool:
        """CUDA's `QMoE` takes 4-bit zero points only if each row has an even number of blocks."""
        odd = any(columns // scheme.block % 2 for _, columns in shapes)
        return self.on_cuda and scheme.bits == 4 and scheme.zero_points and odd

    def _fitted(self, request: _Request, bits: int, block: int) -> Scheme:
        """With the block size that was asked for, or else the largest up to `block` that fits."""
        least = self._block or _FINE
        for _, columns in request.shapes:
            if columns % least:
                raise OrtgdnError(
                    f"cannot quantise a layer with {columns} inputs, which is not a multiple "
                    f"of {least}: export with a smaller block size, or without quantisation"
                )
        block = self._block or math.gcd(block, *(columns for _, columns in request.shapes))
        searched = self.searches and bits == 4
        scheme = Scheme(bits, block, searched and request.role not in _GATHERED, searched)
        return self.for_experts(scheme, request.shapes) if request.role == "experts" else scheme
