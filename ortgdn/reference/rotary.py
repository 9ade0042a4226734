"""Rotary positions, with one axis or three."""

import numpy as np

from ortgdn.arrays import Array
from ortgdn.reference.elementwise import Float64, widen


def mrope_axes(pairs: int, mrope_layout: str, mrope_height: int, mrope_width: int) -> Array:
    """The axis that each column of the rotary tables follows: 0 for time, 1 height, 2 width."""
    columns = np.arange(pairs)
    if mrope_layout == "sectioned":
        of_width = columns >= pairs - mrope_width
        of_height = columns >= pairs - mrope_width - mrope_height
    else:
        of_width = (columns % 3 == 2) & (columns < 3 * mrope_width)
        of_height = (columns % 3 == 1) & (columns < 3 * mrope_height)
    return np.select([of_width, of_height], [2, 1])


def angles(cos: Array, sin: Array, ids: Array, sections: tuple[str, int, int]) -> Float64:
    """`[n, 2 * R]`: the cosines and then the sines, at the positions `[n]` or `[3, n]`."""
    pairs = cos.shape[1]
    positions = np.broadcast_to(ids, (3, ids.shape[-1]))[mrope_axes(pairs, *sections)].T
    return np.hstack([widen(table[positions, np.arange(pairs)]) for table in (cos, sin)])


def rotate(x: Float64, turns: Float64) -> Float64:
    """`[n, heads, D]`, by its `angles`."""
    (c, s), channels = np.split(turns[:, None], 2, axis=-1), turns.shape[1]
    first, second, rest = np.split(x, [channels // 2, channels], axis=-1)
    return np.concatenate([first * c - second * s, second * c + first * s, rest], axis=-1)
