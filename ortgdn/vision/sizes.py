"""The size at which the tower sees a picture."""

import math

from ortgdn.errors import OrtgdnError

MOST_SOURCE_PIXELS = 2**26
"""Of an image or a frame before it is scaled: a 64-megapixel photo's."""
_MOST_ELONGATED = 200

Size = tuple[int, int]
"""Height and width."""


def require_decodable(size: Size) -> None:
    height, width = size
    if height * width > MOST_SOURCE_PIXELS:
        raise OrtgdnError(
            f"it has {width}x{height} pixels, and the limit is {MOST_SOURCE_PIXELS:,}: "
            "scale it down"
        )
    if not 0 < max(size) <= _MOST_ELONGATED * min(size):
        raise OrtgdnError(
            f"it has {width}x{height} pixels, but no side may be over {_MOST_ELONGATED} times "
            "the other"
        )


def fitted(size: Size, unit: int, least: int, most: int, frames: int = 1) -> Size:
    """Multiples of `unit` near `size`, for which all frames have `least` to `most` pixels.

    The arithmetic is transformers' to the last bit, since a side's rounding can hang on that.
    """
    area = frames * math.prod(size)
    height, width = (round(side / unit) * unit for side in size)  # halves go to even
    if frames * height * width > most:
        shrink = math.sqrt(area / most)
        height, width = (math.floor(side / shrink / unit) * unit for side in size)
    elif frames * height * width < min(least, most):
        grow = math.sqrt(min(least, most) / area)
        height, width = (math.ceil(side * grow / unit) * unit for side in size)
    return max(height, unit), max(width, unit)
