"""The sampling settings that a model's makers recommend."""

from pathlib import Path
from typing import Any

from ortgdn.errors import OrtgdnError
from ortgdn.folder import GENAI_CONFIG, GENERATION_CONFIG
from ortgdn.generate.sampling import Sampling
from ortgdn.jsonfile import Settings

_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_PENALTIES = ("presence_penalty", "frequency_penalty", "repetition_penalty")


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """Options for `Engine.add`. A folder that recommends nothing samples at temperature 1."""
    if (folder / GENERATION_CONFIG).exists():
        settings = Settings.read(folder / GENERATION_CONFIG)
        samples = settings.flag("do_sample", any(name in settings for name in _FILTERS))
    else:
        settings = Settings.read(folder / GENAI_CONFIG).section("search")
        samples = settings.flag("do_sample", True)
    names = _FILTERS + _PENALTIES if samples else _PENALTIES
    defaults: dict[str, Any] = {"temperature": float(samples)}
    defaults |= {name: settings.values[name] for name in names if name in settings}
    if isinstance(top_k := defaults.get("top_k"), int | float) and top_k % 1 == 0:
        defaults["top_k"] = max(int(top_k), 0)  # -1 also means all
    try:
        Sampling(**defaults)
    except OrtgdnError as error:
        raise OrtgdnError(f"{settings.file}: {error}") from error
    return defaults
