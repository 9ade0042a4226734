"""Where the tokens lie in a tensor."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError

MIXES = "may mix tokens"


@dataclass(frozen=True)
class Tokens:
    """An axis that runs over the tokens of a call."""

    each: int = 1
    """Its length for one token."""
    last: int | None = None
    """If set, it has only so many of the last tokens, as on the way to logits."""

    def count(self, tokens: int) -> int:
        return tokens if self.last is None else min(tokens, self.last)


Dim = int | Tokens
Dims = tuple[Dim, ...]


class Layout(NamedTuple):
    """An activation has exactly one `Tokens` among its dims, and a weight none."""

    dtype: ir.DataType
    dims: Dims

    @property
    def axis(self) -> int | None:
        return next((i for i, dim in enumerate(self.dims) if isinstance(dim, Tokens)), None)

    @property
    def tokens(self) -> Tokens | None:
        return next((dim for dim in self.dims if isinstance(dim, Tokens)), None)

    @property
    def pattern(self) -> tuple[int, ...]:
        """The shape with -1 for the tokens."""
        return tuple(-1 if isinstance(dim, Tokens) else dim for dim in self.dims)

    @property
    def is_row(self) -> bool:
        """Whether it is `[T, width]` or `[1, T, width]`."""
        return self.pattern[:-1] in ((-1,), (1, -1)) and (self.tokens or Tokens(0)).each == 1

    def shape(self, tokens: int) -> tuple[int, ...]:
        """In a call with so many tokens."""
        return tuple(d.each * d.count(tokens) if isinstance(d, Tokens) else d for d in self.dims)

    def size(self, axis: int) -> int:
        """Of an axis along which a node works, which must not be the tokens'."""
        if isinstance(dim := self.dims[axis], Tokens):
            raise DeclinedError(MIXES)
        return dim

    def resized(self, axis: int, *dims: Dim) -> "Layout":
        """With `dims` in the place of an axis that is not the tokens'."""
        self.size(axis := range(len(self.dims))[axis])
        return self._replace(dims=(*self.dims[:axis], *dims, *self.dims[axis + 1 :]))

    def cut(self, last: int | None) -> "Layout":
        dims = (replace(d, last=last) if isinstance(d, Tokens) else d for d in self.dims)
        return self._replace(dims=tuple(dims))


def broadcast(*all_dims: Dims) -> Dims:
    """As NumPy does, if tokens meet only themselves."""
    rank, result = max(map(len, all_dims)), list[Dim]()
    for column in zip(*((1,) * (rank - len(dims)) + dims for dims in all_dims), strict=True):
        if len(sizes := set(column) - {1}) > 1:
            raise DeclinedError(MIXES)
        result.append(sizes.pop() if sizes else 1)
    if sum(isinstance(dim, Tokens) for dim in result) > 1:
        raise DeclinedError(MIXES)
    return tuple(result)


def reshaped(source: Layout, counts: Sequence[int], shapes: Sequence[Sequence[int]]) -> Layout:
    """`source` in another form, which has these shapes in calls with these numbers of tokens."""
    if source.tokens is None:
        return source._replace(dims=tuple(shapes[0]))
    outer = math.prod(source.shape(0)[: source.axis])
    fitting = []
    for axis in range(len(shapes[0])):
        tokens = replace(source.tokens, each=shapes[0][axis] // source.tokens.count(counts[0]))
        layout = source._replace(dims=(*shapes[0][:axis], tokens, *shapes[0][axis + 1 :]))
        same = all(layout.shape(n) == tuple(s) for n, s in zip(counts, shapes, strict=True))
        if same and math.prod(shapes[0][:axis]) == outer:
            fitting.append((tokens.each, -axis, layout))
    if not fitting:
        raise DeclinedError(MIXES)
    return min(fitting)[2]  # there are several only if a single token is left
