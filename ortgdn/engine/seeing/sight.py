"""From a prompt's images and videos to its pictures. Any thread may do this."""

import contextlib
import functools
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import cachetools

from ortgdn.arguments import require_integer, require_number, require_type
from ortgdn.errors import OrtgdnError
from ortgdn.folder import ModelFolder
from ortgdn.modelfile.origin import version_of
from ortgdn.runtime import Device
from ortgdn.tokenizer import Tokenizer
from ortgdn.vision.layout import Layout, Placeholders
from ortgdn.vision.parts import Part, media_part
from ortgdn.vision.pictures import Picture, Visual
from ortgdn.vision.settings import DEFAULT_PIXEL_CAP, VisionSettings
from ortgdn.vision.sources import Access, Reader
from ortgdn.vision.tower import Tower

CACHE_BYTES = 2**29
_MOST_VISUALS, _MOST_TOKENS = 2048, 2**22
_MOST_STRANGERS_PIXELS = 2**31
"""To decode for one prompt."""


class Sight:
    """It reads nothing of the tower's before the first image."""

    def __init__(
        self,
        folder: ModelFolder,
        tokenizer: Tokenizer,
        row_size: int | None,
        max_pixels: int | None,
        cache_bytes: int,
    ) -> None:
        self._folder, self._placeholders = folder.absolute(), Placeholders(tokenizer)
        self.row_size = row_size or 0
        """Of the model's embeddings. 0 if rows cannot replace them."""
        self._max_pixels = max_pixels
        file = self._folder.tower
        self._version = version_of(file) if file and file.is_file() else None
        self._lock = threading.Lock()
        self._recent: cachetools.LRUCache[tuple[bytes, bytes], Sequence[Picture]]
        self._recent = cachetools.LRUCache(cache_bytes, functools.partial(_bytes, self.row_size))
        self._alive: weakref.WeakValueDictionary[tuple[bytes, bytes], Picture]
        self._alive = weakref.WeakValueDictionary()

    @functools.cached_property
    def settings(self) -> VisionSettings:
        self._require_tower()
        return VisionSettings.of_folder(self._folder)

    def load_tower(self, device: Device, threads: int | None) -> Tower:
        self._require_tower()
        assert self._folder.tower is not None
        tower = Tower(self._folder.tower, self.settings, device, threads)
        self._require_tower()
        return tower

    def given(self, kind: str, entries: Any) -> list[Visual]:
        """For the option `images` or `videos`: sources, parts of messages, or what `open` gave."""
        require_type(f"{kind}s", entries, list | tuple, "a list")
        if all(isinstance(entry, Visual) for entry in entries):
            return list(entries)
        parts = (entry if isinstance(entry, Mapping) else {kind: entry} for entry in entries)
        return self.open([media_part({**part, "type": kind}) or {} for part in parts])

    def open(self, parts: Sequence[Part], access: Access | None = None) -> list[Visual]:
        """Read the files and their headers, but decode nothing. A stranger's come with `access`."""
        if len(parts) > _MOST_VISUALS:
            raise OrtgdnError(f"a prompt may have {_MOST_VISUALS} images and videos, and no more")
        visuals, read, tokens, pixels = [], Reader(access), 0, 0
        for number, part in enumerate(parts, 1):
            settings, name = self.settings, part["type"] + f" {number}" * (len(parts) > 1)
            with _naming(name):
                visuals.append(visual := self._open(part, read, settings))
            visual.name = name
            tokens += visual.tokens * max(len(visual.times), 1)
            pixels += visual.source_pixels
            if tokens > _MOST_TOKENS or (access and pixels > _MOST_STRANGERS_PIXELS):
                raise OrtgdnError(
                    "the images and videos are too much for one prompt: send fewer, smaller or "
                    "shorter ones"
                )
        return visuals

    def expand(self, tokens: list[int], visuals: Sequence[Visual]) -> Layout:
        return self._placeholders.expand(tokens, visuals) if visuals else Layout(tokens, [])

    def pictures(self, layout: Layout, salt: bytes) -> dict[int, Picture]:
        """By their first tokens. Prompts of one `salt` share those that are equal, rows and all."""
        found: dict[int, Picture] = {}
        for visual, starts in layout.starts:
            visual.pictures = visual.pictures or self._decoded(visual, salt)
            found |= zip(starts, visual.pictures, strict=True)
        return found

    def forget(self) -> None:
        with self._lock:
            self._recent.clear()
            self._alive.clear()

    def _open(self, part: Part, read: Reader, settings: VisionSettings) -> Visual:
        # Only now, so that text does not wait for Pillow.
        from ortgdn.vision.images import Still
        from ortgdn.vision.videos import FrameList, VideoFile

        source = part[part["type"]]
        most = self._max_pixels or min(settings.max_pixels, DEFAULT_PIXEL_CAP)
        require_integer("max_pixels", own := part.get("max_pixels", most), 1)
        most = min(most, max(own, settings.min_pixels))
        if part["type"] == "image":
            return Still(source, read, settings, most)
        require_number("fps", fps := part.get("fps", settings.fps), 1e-6, 1e6)
        if isinstance(source, list | tuple) or getattr(source, "ndim", 0) == 4:
            return FrameList(source, read, settings, most, fps)
        return VideoFile(read(source), settings, most, fps)

    def _decoded(self, visual: Visual, salt: bytes) -> Sequence[Picture]:
        with self._lock:
            if visual.key and (known := self._recent.get((salt, visual.key))):
                return known
        with _naming(visual.name):
            made = [Picture(pixels, self.settings.token_side) for pixels in visual.decode()]
            if any(picture.tokens != visual.tokens for picture in made):
                raise OrtgdnError("its header gives another size than its pixels have")
        with self._lock, contextlib.suppress(ValueError):  # it may be too large to keep
            made = [self._alive.setdefault((salt, picture.digest), picture) for picture in made]
            self._recent[salt, visual.key or b"".join(each.digest for each in made)] = made
        return made

    def _require_tower(self) -> None:
        file = self._folder.tower
        if file is None or not self.row_size:
            raise OrtgdnError(
                "the model has no vision tower, and so reads no images or video: export a "
                "checkpoint that has one, without --no-vision"
            )
        if self._version is None:
            raise OrtgdnError(f"the vision tower {file.name} is missing: give a complete folder")
        if not file.exists() or version_of(file) != self._version:
            raise OrtgdnError(
                f"the vision tower {file.name} has changed since the model was loaded: "
                "load the model again"
            )


def _bytes(row_size: int, pictures: Sequence[Picture]) -> int:
    """Each has its pixels at first, and then its rows."""
    return sum(
        max(4 * row_size * picture.tokens, getattr(picture.pixels, "nbytes", 0))
        for picture in pictures
    )


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except OrtgdnError as error:
        raise OrtgdnError(f"{name}: {error}") from error
