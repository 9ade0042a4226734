"""The output folder, which ends up as a whole new export or as it was before."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from ortgdn.atomic import nearest_existing, publish, staging_for
from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint.shards import CONFIG_FILE
from ortgdn.export.sidecars import COPIED_FILES
from ortgdn.export.source import Source
from ortgdn.folder import GENAI_CONFIG, HEAD_FILES, MANIFEST, MODEL_FILE

_DRAFTER_FILES = [
    name + end for names in HEAD_FILES.values() for name in names for end in ("", ".data")
]


@contextlib.contextmanager
def staged(folder: Path, source: Source, size: int) -> Iterator[Path]:
    """A hidden folder to write in, whose files replace those in `folder` if the block succeeds."""
    nearest = nearest_existing(folder)
    in_place = folder.exists() and folder.samefile(source.folders[0])
    _refuse_another_model(folder, in_place)
    if (free := shutil.disk_usage(nearest).free) < size:
        raise OrtgdnError(
            f"the model needs {size / 1e9:.1f} GB, but {nearest} has {free / 1e9:.1f} GB free: "
            "make room, or quantise"
        )
    with staging_for(folder) as staging:
        yield staging
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(folder)
            return
        # A checkpoint keeps its own files. An earlier export's are not this model's.
        present = [name for name in COPIED_FILES if (folder / name).exists()]
        stale = [] if in_place else [name for name in present if not (staging / name).exists()]
        stale += [
            name
            for name in _DRAFTER_FILES
            if (folder / name).exists() and not (staging / name).exists()
        ]
        names = [file.name for file in staging.iterdir() if file.is_file()]
        names = [name for name in names if not (in_place and name in present)]
        publish(staging, [folder / name for name in sorted(names, key=MODEL_FILE.__eq__)])
        for name in stale:
            (folder / name).unlink()
        for name in COPIED_FILES:  # those in a folder of their own
            if (staging / name).exists() and not (in_place and name in present):
                (folder / name).parent.mkdir(exist_ok=True)
                (staging / name).replace(folder / name)


def _refuse_another_model(folder: Path, in_place: bool) -> None:
    """Only an earlier export may be replaced, and only the source may have one put beside it."""
    theirs = [] if (folder / MANIFEST).exists() else [MODEL_FILE, GENAI_CONFIG]
    if not in_place:
        theirs += ["*.safetensors", *([CONFIG_FILE, *COPIED_FILES] if theirs else [])]
    if file := next((file for pattern in theirs for file in folder.glob(pattern)), None):
        raise OrtgdnError(f"{folder} holds another model's {file.name}: export to a new folder")
