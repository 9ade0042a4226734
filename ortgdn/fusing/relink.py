"""Giving a folder from another system, or from an earlier release, the installed library."""

import shutil
from pathlib import Path

from ortgdn.atomic import publish, staging_for
from ortgdn.errors import OrtgdnError
from ortgdn.folder import DIGESTS, GENAI_CONFIG, LIBRARY_OPTION, MANIFEST, digest
from ortgdn.fusing.sidecars import is_our_library
from ortgdn.jsonfile import Settings, write_json
from ortgdn.library import library_path


def relink(folder: Path) -> Path:
    """Copy the library into `folder`, and name it in `genai_config.json`. Returns the copy."""
    library = Path(library_path())
    try:
        with staging_for(folder) as staging:
            shutil.copyfile(library, staging / library.name)
            write_json(staging / GENAI_CONFIG, _config_with(library, folder).whole())
            names = [library.name, *_keep_digest(folder, staging), GENAI_CONFIG]
            publish(staging, folder, list(map(Path, names)))
    except OSError as error:
        raise OrtgdnError(f"cannot write to {folder} ({error}); nothing was changed") from error
    return folder / library.name


def _config_with(library: Path, folder: Path) -> Settings:
    config = Settings.read(folder / GENAI_CONFIG)
    parts = (part for part in config.section("model").values.values() if isinstance(part, dict))
    ours = [
        options
        for part in parts
        if isinstance(options := part.get("session_options"), dict)
        and is_our_library(str(options.get(LIBRARY_OPTION)))
    ]
    if not ours:
        raise OrtgdnError(f"{config.file} does not load ortgdn's library: run `ortgdn fuse` first")
    for options in ours:
        options[LIBRARY_OPTION] = library.name
    return config


def _keep_digest(folder: Path, staging: Path) -> list[str]:
    """Or the next export would take the new configuration for one that the user has edited."""
    manifest = Settings.read(folder / MANIFEST, optional=True)
    digests = manifest.section(DIGESTS).values
    if digests.get(GENAI_CONFIG) != digest(folder / GENAI_CONFIG):
        return []
    digests[GENAI_CONFIG] = digest(staging / GENAI_CONFIG)
    write_json(staging / MANIFEST, manifest.whole() | {DIGESTS: digests})
    return [MANIFEST]
