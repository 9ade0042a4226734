"""A video as pairs of frames: from a list of images, or from a file that PyAV reads."""

import contextlib
import io
import itertools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from PIL import Image

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.vision.images import Frame, scaled
from ortgdn.vision.pictures import Visual, key_of_files
from ortgdn.vision.settings import VisionSettings
from ortgdn.vision.sizes import MOST_SOURCE_PIXELS, Size, fitted, require_decodable
from ortgdn.vision.sources import Reader

_CONTAINERS = "mov,matroska,avi,mpegts,gif"
"""Playlists and some others would have FFmpeg open the files and URLs that they name."""
_VIDEO_PIXELS_A_PIXEL = 32
"""So many of a video's count as one of an image's, since they decode far faster."""
_SECONDS_OF_SLACK = 1
_LARGEST_FRAME = {"max_pixels": str(MOST_SOURCE_PIXELS)}
_MOST_GROWTH = 16
"""A recorded call may start small."""


class _Video(Visual):
    def __init__(
        self, indices: list[int], rate: float, size: Size, settings: VisionSettings, most: int
    ) -> None:
        """`indices` are the frames to see, of a video with `rate` a second. None keeps over `most`
        pixels."""
        group = settings.temporal_patch_size
        self._indices = indices + indices[-1:] * (-len(indices) % group)
        self._settings, self._most = settings, most
        seconds = [index / rate for index in self._indices]
        self.times = [
            (a + b) / 2 for a, b in zip(seconds[::group], seconds[group - 1 :: group], strict=True)
        ]
        self.tokens = math.prod(self._fitted(size)) // settings.token_side**2

    def decode(self) -> Iterator[Array]:
        size, frames = None, list[Array]()
        for image in self._frames():
            size = size or self._fitted((image.height, image.width))
            frames.append(scaled(image, size, self._settings))
        frames += frames[-1:] * (len(self._indices) - len(frames))
        for _ in self.times:
            yield np.stack([frames.pop(0) for _ in range(self._settings.temporal_patch_size)])

    @abstractmethod
    def _frames(self) -> Iterator[Image.Image]:
        """Those to see, upright and in RGB. The last stands for any that are missing."""

    def _fitted(self, size: Size) -> Size:
        settings, count, unit = self._settings, len(self._indices), self._settings.token_side
        if min(size) < unit:
            size = int(size[0] * (unit / min(size))), int(size[1] * (unit / min(size)))
        most = min(settings.max_video_pixels, count * self._most)
        return fitted(size, unit, settings.min_video_pixels, most, count)


class FrameList(_Video):
    """Every frame is seen, at the size of the first. `fps` is their rate."""

    def __init__(
        self, sources: Sequence[Any], read: Reader, settings: VisionSettings, most: int, fps: float
    ) -> None:
        if not 1 <= len(sources) <= settings.max_frames:
            raise OrtgdnError(f"it has {len(sources)} frames: give 1 to {settings.max_frames}")
        self._list = [Frame(source, read) for source in sources]
        super().__init__([*range(len(sources))], fps, self._list[0].size, settings, most)
        self.source_pixels = sum(math.prod(frame.size) for frame in self._list)
        self.key = key_of_files([frame.data for frame in self._list], "frames", most)

    def _frames(self) -> Iterator[Image.Image]:
        for frame in self._list:
            with frame.upright() as image:
                yield image


class VideoFile(_Video):
    """`fps` evenly spaced frames a second are seen."""

    def __init__(self, data: bytes, settings: VisionSettings, most: int, fps: float) -> None:
        self._data = data
        with _opened(data) as stream:
            self._size = size = stream.height, stream.width
            require_decodable(size)
            total, rate = _count_and_rate(stream)
        count = min(max(int(total / rate * fps), settings.min_frames), settings.max_frames, total)
        indices = np.linspace(0, total - 1, count).round().astype(int).tolist()
        super().__init__(indices, rate, size, settings, most)
        self.source_pixels = total * math.prod(size) // _VIDEO_PIXELS_A_PIXEL
        self.key = key_of_files([data], "video", most, count)

    def _frames(self) -> Iterator[Image.Image]:
        wanted, frame = set(self._indices), None
        with _opened(self._data) as stream:
            stream.codec_context.options = dict(_LARGEST_FRAME)
            frames = itertools.islice(stream.container.decode(stream), max(wanted) + 1)
            for index, frame in enumerate(frames):
                if frame.height * frame.width > _MOST_GROWTH * math.prod(self._size):
                    raise OrtgdnError("its frames are far larger than its header says")
                if index in wanted:
                    yield frame.to_image().rotate(frame.rotation, expand=True)
        if frame is None:
            raise OrtgdnError("none of its frames can be decoded")


def _count_and_rate(stream: Any) -> tuple[int, float]:
    """Of its frames. A header need not have them, as a browser's recording shows, so this reads
    the packets. It decodes none."""
    container, times, end, corrupt = stream.container, [], 0.0, False
    for packet in container.demux():
        if packet.size:
            time = (packet.dts or 0) if packet.pts is None else packet.pts
            end = max(end, float((time + (packet.duration or 0)) * packet.time_base))
            corrupt = packet.is_corrupt
            if packet.stream_index == stream.index and not packet.is_discard:
                times.append(time)
    if not times or corrupt or end + _SECONDS_OF_SLACK < 0.9 * (container.duration or 0) / 1e6:
        raise OrtgdnError("it is cut off")
    stated, seconds = stream.average_rate or 0, (max(times) - min(times)) * stream.time_base
    found = (len(times) - 1) / seconds if seconds else stated or 1
    return len(times), float(stated if math.isclose(stated, found, rel_tol=0.1) else found)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Any]:
    """Gives the video's stream."""
    try:
        import av
    except ModuleNotFoundError as error:
        raise OrtgdnError(
            "a video file needs PyAV: install the extra, with `pip install '.[video]'`"
        ) from error
    options = {"format_whitelist": _CONTAINERS, **_LARGEST_FRAME}
    try:
        with av.open(io.BytesIO(data), "r", options=options, metadata_errors="ignore") as container:
            stream = container.streams.best("video")
            if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                raise OrtgdnError("it has no video stream that FFmpeg can decode")
            yield stream
    except av.FFmpegError as error:
        raise OrtgdnError(
            f"it is cut off, damaged, or not MP4, MOV, WebM, MKV, AVI, TS or GIF ({error.strerror})"
        ) from error
