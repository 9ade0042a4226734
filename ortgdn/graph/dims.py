"""The shape that a graph declares for a value, and what `Reshape` makes of one."""

import math
from collections.abc import Iterable, Sequence

import onnx_ir as ir


def static_dims(value: ir.Value) -> list[int | str | None] | None:
    """The declared shape, with the sizes that some exporters write as strings made integers."""
    if value.shape is None:
        return None
    dims = [dim if isinstance(dim, int) else dim.value for dim in value.shape]
    return [int(dim) if isinstance(dim, str) and dim.isdecimal() else dim for dim in dims]


def reshape_target(shape: Sequence[int], target: Iterable[int], allowzero: int = 0) -> list[int]:
    """The shape that `Reshape` gives."""
    wanted = [int(size) for size in target]
    dims = [d if d or allowzero else shape[i] for i, d in enumerate(wanted)]
    dims = [math.prod(shape) // max(-math.prod(dims), 1) if d < 0 else d for d in dims]
    if math.prod(dims) != math.prod(shape):
        raise ValueError(f"{list(shape)} cannot become {wanted}")
    return dims
