"""Images and videos to show a model."""

import base64
import io

import numpy as np
import pytest
from PIL import Image


def noise(seed, width=96, height=64):
    pixels = np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


VIDEO = {"type": "video", "video": [noise(seed, 64, 64) for seed in range(3)]}


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    data = encoded(data) if isinstance(data, Image.Image) else data
    return "data:image/png;base64," + base64.b64encode(data).decode()


def video_file(frames, rate=4, kind="matroska", codec="ffv1", pixels="bgr0", turn=0, every=1):
    """By default it keeps every pixel. It has a frame for `every` one that its rate says."""
    av = pytest.importorskip("av")
    with av.open(file := io.BytesIO(), "w", kind) as container:
        stream = container.add_stream(codec, rate)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, pixels
        for index, frame in enumerate(map(av.VideoFrame.from_image, frames)):
            frame.pts = index * every
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    data = file.getvalue()
    if turn:  # the matrix of an MP4's track, as a phone that is held upright writes it
        at = data.index(b"tkhd") + 44
        matrix = np.array([0, 1, 0, -1, 0, 0, 0, 0, 2**14]) * 2**16
        data = data[:at] + matrix.astype(">i4").tobytes() + data[at + 36 :]
    return data
