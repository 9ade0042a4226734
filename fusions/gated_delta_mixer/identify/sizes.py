"""The batch sizes and lengths at which a region can be tried, and the shapes that follow."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from ortgdn.fusions.gated_delta_mixer.region import Region
from ortgdn.graph.dims import static_dims
from ortgdn.graph.flow import Flow, Kind

Declared = int | str | None

LONGEST_PAST = 70
_BATCH, _TOKENS = "<batch>", "<tokens>"
_CHUNK = 64
_SMALL_BATCH, _SMALL_LENGTH = 4, 130
"""Past these static sizes, smaller ones are tried first, in case the nodes allow any."""


@dataclass(frozen=True)
class Size:
    batch: int
    length: int
    past: int = 5
    """Stands for every dimension that is not known to be the batch or the length."""
    masks_span_past: bool = False
    """Whether a token axis that is not known to be the length covers earlier tokens too."""
    captures: bool = True
    """The position of the capture switch, where a region has one."""

    def order(self) -> tuple[int, int, int, bool]:
        return self.length, self.batch, self.past, self.captures

    def __str__(self) -> str:
        return f"{self.batch} x {self.length} tokens"


class Sizes:
    """What the graph declares about the token axes of one region."""

    def __init__(self, region: Region, flow: Flow) -> None:
        self._region = region
        declared = [static_dims(source.value) for source in region.sources]
        declared.append(_token_input_dims(flow))
        pairs = [dims[:2] for dims in declared if dims and region.token_axes == 2]
        self._batch_names: set[Declared] = {pair[0] for pair in pairs} - {None}
        self._length_names: set[Declared] = {pair[1] for pair in pairs} - {None}
        self.batch, self.length = (
            next((dim for dim in names if isinstance(dim, int)), None)
            for names in (self._batch_names, self._length_names)
        )

    def key(self) -> object:
        """Equal for regions that are tried at the same sizes, with the same outer shapes."""
        shapes = self.outer_shapes(Size(-1, -2, -3)).values()
        return self.batch, self.length, *(tuple(shape) for shape in shapes)

    def starts(self) -> list[tuple[int, int]]:
        """Sizes among which one should run, cheapest first."""
        batches, lengths = [1, 2], [5, 1, *range(_CHUNK, 9 * _CHUNK, _CHUNK), *range(2, _CHUNK)]
        if self.batch is not None:
            batches = [self.batch] if self.batch <= _SMALL_BATCH else [2, self.batch]
        if self.length is not None:
            lengths = [self.length] if self.length <= _SMALL_LENGTH else [5, self.length]
        return [(batch, length) for batch in batches for length in lengths]

    def around(self, start: Size) -> list[tuple[int, int]]:
        """Sizes that fill a chunk and cross chunk borders, as far as the graph is not static."""
        whole_chunks = -(-start.length // _CHUNK) * _CHUNK
        sizes = [(2, 5), (3, start.length), (1, 1), (2, 2), (3, 1), (1, 16)]
        sizes += [(1, whole_chunks + more) for more in (1 - _CHUNK, -1, 0, 1)]
        sizes += [(1, _CHUNK + 1), (1, 2 * _CHUNK + 2)]
        fitted = [
            (
                start.batch if start.batch == self.batch else batch,
                start.length if start.length == self.length else length,
            )
            for batch, length in sizes
        ]
        return list(dict.fromkeys([*fitted, (start.batch, start.length)]))

    def outer_shapes(self, size: Size) -> dict[ir.Value, NDArray[np.int64]]:
        """A value for each shape that the region reads from outside."""
        known: dict[Declared, int] = {_BATCH: size.batch}
        known[_TOKENS] = size.length + size.past * size.masks_span_past
        known |= dict.fromkeys(self._batch_names, size.batch)
        known |= dict.fromkeys(self._length_names, size.length)
        return {
            value: np.array(
                [
                    dim if isinstance(dim, int) else known.get(dim, known.get(guess, size.past))
                    for dim, guess in outer_dims(value)
                ],
                np.int64,
            )
            for value in self._region.outer_shapes
        }


def outer_dims(shape: ir.Value) -> list[tuple[Declared, str | None]]:
    """For each element of a `Shape` result, the declared dimension and what its axis suggests."""
    node = shape.producer()
    assert node is not None
    assert node.inputs[0] is not None
    dims = static_dims(node.inputs[0])
    if dims is None:
        dims = [None] * 3
    guesses: list[str | None] = [_BATCH, _TOKENS] if len(dims) <= 3 else [_BATCH]
    if len(dims) == 3 and dims[0] in (3, 4) and not isinstance(dims[2], int):
        guesses.insert(0, None)  # multimodal position ids
    pairs = list(zip(dims, guesses + [None] * len(dims), strict=False))
    return pairs[node.attributes.get_int("start") : node.attributes.get_int("end")]


def _token_input_dims(flow: Flow) -> list[Declared] | None:
    """The shape of the model's token ids or embeddings, for graphs that declare no others."""

    def is_embedded(value: ir.Value) -> bool:
        return any(
            node.op_type.startswith("Gather")
            and index == 1
            and flow.kind(flow.operands(node)[0]) == Kind.CONSTANT
            for node, index in value.uses()
        )

    def is_residual(value: ir.Value) -> bool:
        floating = value.dtype is not None and value.dtype.is_floating_point()
        return floating and any(
            node.op_type in ("Add", "QuantizeLinear") or node.op_type.startswith("Skip")
            for node in value.consumers()
        )

    for value in flow.main.inputs:
        dims = static_dims(value) or []
        if (len(dims) == 2 and is_embedded(value)) or (len(dims) == 3 and is_residual(value)):
            return dims
    return None
