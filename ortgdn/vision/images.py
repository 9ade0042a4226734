"""Reading an image with Pillow, to transformers' pixels."""

import contextlib
import io
import math
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.vision.pictures import Visual, key_of_files
from ortgdn.vision.settings import VisionSettings
from ortgdn.vision.sizes import MOST_SOURCE_PIXELS, Size, fitted, require_decodable
from ortgdn.vision.sources import Reader

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
"""Some of Pillow's others start programs, or decode as soon as they are opened."""
_HUGE_PIXELS = 2**24
_ONE_HUGE_AT_A_TIME = threading.Lock()


class Still(Visual):
    def __init__(self, source: Any, read: Reader, settings: VisionSettings, most: int) -> None:
        self._frame, self._settings = Frame(source, read), settings
        self._limits = settings.token_side, settings.min_pixels, most
        # Turning it upright will not change these.
        self.tokens = math.prod(fitted(self._frame.size, *self._limits)) // settings.token_side**2
        self.source_pixels = math.prod(self._frame.size)
        self.key = key_of_files([self._frame.data], "image", most)

    def decode(self) -> Iterator[Array]:
        with self._frame.upright() as image:
            size = fitted((image.height, image.width), *self._limits)
            pixels = scaled(image, size, self._settings)
        yield pixels[None]


class Frame:
    """A Pillow image, an array of pixels, or a source of an image file. Nothing is decoded yet."""

    def __init__(self, source: Any, read: Reader) -> None:
        self.data = source if isinstance(source, Image.Image | np.ndarray) else read(source)
        with _failing_to_decode():
            image = self._open()
        self.size: Size = image.height, image.width
        require_decodable(self.size)

    @contextlib.contextmanager
    def upright(self) -> Iterator[Image.Image]:
        """In RGB, as its EXIF data turn it, and with white behind it."""
        huge = math.prod(self.size) > _HUGE_PIXELS
        with _ONE_HUGE_AT_A_TIME if huge else contextlib.nullcontext():
            with _failing_to_decode():
                image = _on_white(_in_bytes(ImageOps.exif_transpose(self._open())))
            yield image

    def _open(self) -> Image.Image:
        if isinstance(self.data, Image.Image):
            return self.data
        if isinstance(self.data, np.ndarray):
            if self.data.dtype != np.uint8 or self.data.shape[2:] not in ((), (3,), (4,)):
                raise OrtgdnError("an array must be uint8 [height, width, 3], with 4, or grey")
            return Image.fromarray(self.data)
        Image.init()
        return Image.open(io.BytesIO(self.data), formats=[f for f in _FORMATS if f in Image.OPEN])


def scaled(image: Image.Image, size: Size, settings: VisionSettings) -> Array:
    return np.asarray(image.resize((size[1], size[0]), settings.resample))


def _in_bytes(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would turn all but the darkest of 16-bit greys white."""
    if image.mode in ("I", "F"):
        raise OrtgdnError("its 32-bit values have no set range: save it with 8 or 16 bits")
    if not image.mode.startswith("I;16"):
        return image
    values = np.asarray(image)
    greys = (values >> 8).astype(np.uint8)
    greys[values == image.info.get("transparency", -1)] = 255
    return Image.fromarray(greys)


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


@contextlib.contextmanager
def _failing_to_decode() -> Iterator[None]:
    try:
        yield
    except (OrtgdnError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        raise OrtgdnError(f"it is damaged, or not one of {', '.join(_FORMATS)}") from error
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise OrtgdnError(
            f"it has more pixels than the limit of {MOST_SOURCE_PIXELS:,}: scale it down"
        ) from error
    except Exception as error:  # each format's reader raises its own
        raise OrtgdnError(f"it is cut off or damaged ({error!s:.200})") from error
