"""The sampling settings that a model's makers recommend."""

import warnings
from pathlib import Path
from typing import Any

from ortgdn.errors import OrtgdnError
from ortgdn.folder import GENAI_CONFIG, GENERATION_CONFIG, MANIFEST
from ortgdn.generate.sampling import Sampling
from ortgdn.generation_settings import from_genai, from_transformers, names_sampling, notes_on
from ortgdn.jsonfile import Settings


def sampling_defaults(folder: Path) -> dict[str, Any]:
    """Options for `Engine.add`. A folder that recommends nothing samples at temperature 1."""
    if (folder / GENERATION_CONFIG).exists():
        settings = Settings.read(folder / GENERATION_CONFIG)
        defaults, notes = from_transformers(settings), notes_on(settings)
    else:
        settings = Settings.read(folder / GENAI_CONFIG).section("search")
        defaults, notes = from_genai(settings), notes_on(settings, besides=("max_length",))
        if not names_sampling(settings):
            defaults["temperature"] = 1.0
    for note in () if (folder / MANIFEST).exists() else notes:  # an export has given them
        warnings.warn(note, stacklevel=2)
    try:
        Sampling(**defaults)
    except OrtgdnError as error:
        raise OrtgdnError(f"{settings.file}: {error}") from error
    return defaults
