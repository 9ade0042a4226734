"""The output folder, which ends up as a whole new export or as it was before."""

import contextlib
import itertools
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from ortgdn.atomic import nearest_existing, publish, staging_for
from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint.shards import CONFIG_FILE
from ortgdn.export.graph import PRODUCER
from ortgdn.export.sidecars import COPIED_FILES
from ortgdn.export.source import CheckpointFolders
from ortgdn.folder import (
    DIGESTS,
    EMBEDDING_FILE,
    GENAI_CONFIG,
    GENAI_PROCESSOR,
    HEAD_FILES,
    MANIFEST,
    MODEL_FILE,
    TOWER_FILE,
    digest,
)
from ortgdn.jsonfile import Settings, write_json
from ortgdn.modelfile.sharing import is_data_of_only, is_produced_by
from ortgdn.tokenizer.files import QWEN3_5, TOKENIZER_CONFIG

_SETTINGS_FILES = (*COPIED_FILES, GENAI_CONFIG, GENAI_PROCESSOR)
"""Those that users edit or add. The manifest has the digests of the ones that an export wrote."""


@contextlib.contextmanager
def staged(
    folder: Path, source: CheckpointFolders, models: Collection[str], size: int, notes: list[str]
) -> Iterator[Path]:
    """A hidden folder to write in, whose files replace those in `folder` if the block succeeds.

    `models` are the names of the graphs to come, and `size` is the bytes of their weights.
    """
    nearest = nearest_existing(folder)
    in_place = folder.exists() and folder.samefile(source.folders[0])
    try:
        with staging_for(folder) as staging:
            _refuse_another_model(folder, models, in_place)
            if (free := shutil.disk_usage(nearest).free) < size:
                raise OrtgdnError(
                    f"the model needs {size / 1e9:.1f} GB, but {nearest} has {free / 1e9:.1f} GB "
                    "free: make room, or quantise"
                )
            yield staging
            _refuse_another_model(folder, models, in_place)  # an export can take an hour
            _replace(staging, folder, in_place, notes)
    except OSError as error:
        raise OrtgdnError(f"cannot export to {folder} ({error}); nothing was changed") from error


def _refuse_another_model(folder: Path, models: Collection[str], in_place: bool) -> None:
    """Only an earlier export may be replaced, and only the source may have one put beside it."""
    if "release" in Settings.read(folder / MANIFEST, optional=True):
        theirs = [name for name in models if name != MODEL_FILE and not _is_ours(folder / name)]
    else:
        theirs = [
            *models,
            GENAI_CONFIG,
            MANIFEST,
            *([] if in_place else (CONFIG_FILE, *COPIED_FILES)),
        ]
    theirs += [] if in_place else ["*.safetensors"]
    if file := next((file for pattern in theirs for file in folder.glob(pattern)), None):
        raise OrtgdnError(f"{folder} holds another model's {file.name}: export to a new folder")


def _replace(staging: Path, folder: Path, in_place: bool, notes: list[str]) -> None:
    """Remove what an earlier export provably wrote, and keep all else, if under another name."""
    checkpoints = [name for name in COPIED_FILES if in_place and (folder / name).exists()]
    own = Settings.read(folder / TOKENIZER_CONFIG, optional=True) if in_place else None
    if own and str(own.values.get("tokenizer_class")).startswith(QWEN3_5):
        notes.append(
            f"onnxruntime-genai refuses the checkpoint's {QWEN3_5}: export to a new folder"
        )
    for name in checkpoints:
        (staging / name).unlink(missing_ok=True)
    new = {name: digest(staging / name) for name in _SETTINGS_FILES if (staging / name).exists()}
    write_json(staging / MANIFEST, Settings.read(staging / MANIFEST).whole() | {DIGESTS: new})

    written = Settings.read(folder / MANIFEST, optional=True).section(DIGESTS).values
    remove, backups = list(_stale_models(staging, folder)), []
    for name in _SETTINGS_FILES:
        if name in checkpoints or not (folder / name).is_file():
            continue
        if digest(folder / name) in (written.get(name), new.get(name)):
            remove.append(Path(name))
        elif written and name not in written and name not in new:
            notes.append(f"kept {name}, which no export wrote: it applies to the new model too")
        else:
            backups.append(Path(name))
    names = [file.relative_to(staging) for file in sorted(staging.rglob("*")) if file.is_file()]
    names.sort(key=Path(MODEL_FILE).__eq__)
    notes += publish(staging, folder, names, remove=remove, back_up=backups)


def _stale_models(staging: Path, folder: Path) -> Iterator[Path]:
    """The files of an earlier export's drafters and tower, which do not fit the new model."""
    if not (folder / MANIFEST).exists():
        return
    for name in itertools.chain(*HEAD_FILES.values(), (TOWER_FILE, EMBEDDING_FILE)):
        if _is_ours(model := folder / name) and not (staging / name).exists():
            yield Path(name)
            data = folder.glob(f"{name}*.data")
            yield from (Path(file.name) for file in data if is_data_of_only(file, model))


def _is_ours(model: Path) -> bool:
    return is_produced_by(model, PRODUCER)
