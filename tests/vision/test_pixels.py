"""Images and videos as users save them give transformers' pixels."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import ortgdn
from ortgdn.jsonfile import write_json
from ortgdn.vision.images import Still
from ortgdn.vision.settings import VisionSettings
from ortgdn.vision.sizes import fitted
from ortgdn.vision.sources import Reader
from ortgdn.vision.videos import FrameList, VideoFile
from support.media import data_url, encoded, noise, video_file
from support.vision import tower_inputs

SMALL = VisionSettings(min_pixels=4096, max_pixels=24576)


def pixels_of(source):
    still = Still(source, Reader(), SMALL, SMALL.max_pixels)
    [pixels] = still.decode()
    assert pixels.size == still.tokens * 32 * 32 * 3
    return pixels


def translucent(mode):
    image = noise(0).convert(mode)
    image.putalpha(noise(1).convert("L"))
    return image


@pytest.mark.parametrize(
    "data",
    [
        *(encoded(noise(0, *size)) for size in ((80, 144), (75, 130), (300, 220), (5, 3))),
        encoded(noise(0, 1000, 5)),
        *(encoded(noise(0).convert(mode)) for mode in ("1", "L", "P")),
        encoded(noise(0).convert("P"), transparency=40),
        encoded(noise(0).convert("P"), "GIF", transparency=40),
        encoded(translucent("RGB")),
        encoded(translucent("L")),
        encoded(translucent("RGB"), "WEBP"),
        encoded(noise(0).convert("CMYK"), "JPEG"),
        encoded(noise(0), "JPEG", progressive=True),
    ],
    ids=lambda data: "{0.format} {0.mode} {0.size}".format(Image.open(io.BytesIO(data))),
)
def test_an_image_has_transformers_pixels(data):
    module = pytest.importorskip("transformers.models.qwen2_vl.image_processing_pil_qwen2_vl")
    size = {"shortest_edge": SMALL.min_pixels, "longest_edge": SMALL.max_pixels}
    processor = module.Qwen2VLImageProcessorPil(
        size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    expected = processor(Image.open(io.BytesIO(data)), return_tensors="np")
    values, grid = tower_inputs(pixels_of(data), SMALL)
    np.testing.assert_array_equal(grid, expected["image_grid_thw"])
    np.testing.assert_allclose(values, expected["pixel_values"], atol=1e-6)


@settings(derandomize=True, deadline=None, max_examples=300)
@given(st.integers(30, 6000), st.integers(30, 6000), st.sampled_from([2**16, 2**21, 2**24]))
def test_sizes_are_transformers(height, width, most):
    module = pytest.importorskip("transformers.models.qwen2_vl.image_processing_pil_qwen2_vl")
    assert fitted((height, width), 32, 2**16, most) == module.smart_resize(
        height, width, 32, 2**16, most
    )


def test_halves_go_to_even():
    assert fitted((720, 1296), 32, 2**16, 2**24) == (704, 1280)
    assert fitted((752, 1328), 32, 2**16, 2**24) == (768, 1344)


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize(
    ("orientation", "stored"),
    [(2, "FLIP_LEFT_RIGHT"), (3, "ROTATE_180"), (6, "ROTATE_90"), (8, "ROTATE_270")],
)
def test_a_turned_photo_is_seen_upright(kind, orientation, stored):
    image, exif = noise(0, 130, 75), Image.Exif()
    exif[0x0112] = orientation
    data = encoded(image.transpose(Image.Transpose[stored]), kind, exif=exif, lossless=True)
    for source in (data, Image.open(io.BytesIO(data))):
        np.testing.assert_array_equal(pixels_of(source), pixels_of(image))


def test_sixteen_bits_give_what_eight_do():
    grey = noise(0).convert("L")
    deep = Image.fromarray(np.array(grey).astype(np.uint16) * 257)
    np.testing.assert_array_equal(pixels_of(encoded(deep)), pixels_of(grey))
    with pytest.raises(ortgdn.OrtgdnError, match="no set range"):
        pixels_of(encoded(grey.convert("F"), "TIFF"))


def test_every_spelling_of_a_source_reads_the_same(tmp_path):
    data = bytes(range(256)) * 2 + b"ab"
    (file := tmp_path / "a é%20.png").write_bytes(data)
    header, letters = data_url(data).split(",")
    others = letters.rstrip("="), letters.replace("+", "-").replace("/", "_")
    urls = (f"{header},{each}" for each in (*others, f"{letters[:76]}\r\n{letters[76:]}\n"))
    for source in (data, file, str(file), file.as_uri(), data_url(data), *urls):
        assert Reader()(source) == data


def test_settings_come_from_whichever_file_transformers_wrote(tmp_path):
    def read():
        found = VisionSettings.of_checkpoint([tmp_path])
        return found.min_pixels, found.max_pixels, found.max_video_pixels, found.image_std[2]

    assert read() == (65536, 16777216, 25165824, 0.5)
    size = {"shortest_edge": 1024, "longest_edge": 9999}
    write_json(tmp_path / "preprocessor_config.json", {"size": size, "max_pixels": 8888})
    write_json(tmp_path / "video_preprocessor_config.json", {"size": size})
    assert read() == (1024, 8888, 9999, 0.5)
    nested = {"image_processor": {"size": size, "image_std": [1, 2, 3]}, "video_processor": {}}
    write_json(tmp_path / "processor_config.json", nested)
    assert read() == (1024, 9999, 25165824, 3)


def test_a_filter_may_be_written_as_a_float(tmp_path):
    write_json(tmp_path / "preprocessor_config.json", {"resample": 3.0})
    [pixels] = Still(noise(0), Reader(), VisionSettings.of_checkpoint([tmp_path]), 2**21).decode()
    assert pixels.shape == (1, 224, 320, 3)


def test_the_published_settings_are_the_defaults(test_data):
    for folder in filter(
        lambda f: "0.8B" not in f.name, (test_data / "vision/published").glob("*/")
    ):
        assert VisionSettings.of_checkpoint([folder]) == VisionSettings()


@pytest.mark.parametrize("timing", [{"rate": 4}, {"rate": 1000, "every": 250}], ids=str)
def test_a_video_file_is_sampled_twice_a_second(timing):
    frames = [noise(seed) for seed in range(15)]
    video = VideoFile(video_file(frames, **timing), SMALL, 2**21, SMALL.fps)
    seen = [0, 2, 5, 7, 9, 12, 14, 14]  # the odd one fills its pair
    assert [f"{time:.1f}" for time in video.times] == ["0.2", "1.5", "2.6", "3.5"]
    np.testing.assert_array_equal(np.concatenate([*video.decode()]), np.array(frames)[seen])


@pytest.mark.parametrize(
    ("count", "size", "total", "most", "expected"),
    [
        (1, (96, 64), 2**25, 2**21, (1, 2, 64, 96, 3)),
        (5, (320, 160), 65536, 2**21, (3, 2, 64, 128, 3)),
        (2, (320, 160), 2**25, 8192, (1, 2, 64, 128, 3)),
        (2, (40, 10), 2**25, 2**21, (1, 2, 32, 128, 3)),
    ],
)
def test_frames_share_one_limit(count, size, total, most, expected):
    frames = [noise(0, *size), *[noise(1, 50, 50)] * (count - 1)]
    video = FrameList(frames, Reader(), VisionSettings(max_video_pixels=total), most, 2)
    assert np.shape([*video.decode()]) == expected
    assert video.tokens == expected[2] * expected[3] // 1024


def test_a_phones_upright_video_is_seen_upright():
    upright = Image.new("RGB", (64, 96))
    upright.paste("white", (0, 0, 32, 32))
    frames = [upright.transpose(Image.Transpose.ROTATE_90)] * 4
    data = video_file(frames, kind="mp4", codec="mpeg4", pixels="yuv420p", turn=90)
    for pixels in VideoFile(data, SMALL, 2**21, 2).decode():
        np.testing.assert_array_equal(pixels > 128, np.array([upright] * 2) > 128)


def test_a_video_that_is_cut_off_or_names_other_files_is_refused(tmp_path, monkeypatch):
    data = video_file([noise(seed) for seed in range(20)])
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mkv").write_bytes(data)
    for bad in (data[: len(data) // 2], b"ffconcat version 1.0\nfile other.mkv\n", b""):
        with pytest.raises(ortgdn.OrtgdnError, match="cut off"):
            VideoFile(bad, SMALL, 2**21, 2)
