"""How a model wants its pixels, as transformers', onnxruntime-genai's or our own files say."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortgdn.folder import GENAI_CONFIG, MANIFEST, TOWER_SETTINGS, ModelFolder, file_named
from ortgdn.jsonfile import Settings, is_number

IMAGE_TOKEN, VIDEO_TOKEN = "<|image_pad|>", "<|video_pad|>"
START_TOKEN, END_TOKEN = "<|vision_start|>", "<|vision_end|>"
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
"""A checkpoint's. The first may hold both others."""
DEFAULT_PIXEL_CAP = 2**21
"""2,048 tokens, which keep a 1920x1080 screen at its size."""
COLOURS = 3
_LARGEST_AREA = 2**40
_BICUBIC = 3


@dataclass(frozen=True, kw_only=True)
class VisionSettings:
    """The defaults are those of all published models."""

    patch_size: int = 16
    temporal_patch_size: int = 2
    merge_size: int = 2
    """A token stands for a square of so many patches a side."""
    image_mean: Sequence[float] = (0.5, 0.5, 0.5)
    image_std: Sequence[float] = (0.5, 0.5, 0.5)
    rescale_factor: float = 1 / 255
    resample: int = _BICUBIC
    min_pixels: int = 65536
    max_pixels: int = 16777216
    min_video_pixels: int = 4096
    max_video_pixels: int = 25165824
    """Of all its frames together."""
    fps: float = 2.0
    min_frames: int = 4
    max_frames: int = 768

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge_size

    @classmethod
    def of_folder(cls, folder: ModelFolder) -> "VisionSettings":
        manifest = Settings.read(folder.path / MANIFEST, optional=True)
        if TOWER_SETTINGS in manifest:
            return cls._read(manifest.section(TOWER_SETTINGS))
        vision = Settings.read(folder.path / GENAI_CONFIG).section("model").section("vision")
        file = Settings.read(file_named(vision, "config_filename", PROCESSOR_FILES[0]))
        steps = file.section("processor").values.get("transforms")
        if not isinstance(steps, list) or not all(isinstance(step, dict) for step in steps):
            raise file.section("processor").invalid("transforms", "a list of steps")
        values: dict[str, Any] = {}
        for step in steps:
            values |= Settings(step, file.file).section("operation").section("attrs").values
        values |= {f"image_{name}": values.get(name) for name in ("mean", "std")}
        return cls._read(Settings(values, file.file))

    @classmethod
    def of_checkpoint(cls, folders: Sequence[Path], **geometry: int) -> "VisionSettings":
        """The first of `folders` that has a file counts. `geometry` has the tower's own sizes."""

        def part(key: str, name: str) -> Settings | None:
            for folder in folders:
                if key in (both := Settings.read(folder / PROCESSOR_FILES[0], optional=True)):
                    return both.section(key)
                if (folder / name).is_file():
                    return Settings.read(folder / name)
            return None

        image = part("image_processor", PROCESSOR_FILES[1]) or Settings({}, folders[0])
        video = part("video_processor", PROCESSOR_FILES[2]) or image
        values = image.values | geometry
        values |= {key: video.values.get(key) for key in ("fps", "min_frames", "max_frames")}
        for kind, given in (("pixels", image), ("video_pixels", video)):
            for end, edge in (("min", "shortest_edge"), ("max", "longest_edge")):
                area = given.section("size").values.get(edge)  # despite its name
                values[f"{end}_{kind}"] = given.values.get(f"{end}_pixels", area)
        if not image.flag("do_rescale", True):
            values["rescale_factor"] = 1
        if not image.flag("do_normalize", True):
            values |= {"image_mean": 0, "image_std": 1}
        return cls._read(Settings(values, image.file))

    @classmethod
    def _read(cls, given: Settings) -> "VisionSettings":
        values: dict[str, Any] = {}
        for name, default in vars(cls()).items():
            if name == "resample":
                if (resample := given.values.get(name, default)) not in range(6):
                    raise given.invalid(name, "one of Pillow's filters, from 0 to 5")
                values[name] = int(resample)
            elif isinstance(default, int):
                values[name] = given.integer(name, default, most=_LARGEST_AREA)
            elif isinstance(default, float):
                values[name] = given.number(name, default)
            else:
                values[name] = _for_each_colour(given, name, default)
        if not all(values["image_std"]):
            raise given.invalid("image_std", "above 0")
        return cls(**values)


def _for_each_colour(given: Settings, name: str, default: Sequence[float]) -> tuple[float, ...]:
    value = given.values.get(name, default)
    numbers = value if isinstance(value, list | tuple) else [value] * COLOURS
    if len(numbers) != COLOURS or not all(map(is_number, numbers)):
        raise given.invalid(name, "a number for each of three colours")
    return tuple(map(float, numbers))
