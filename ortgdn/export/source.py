"""Finding a checkpoint on disk or fetching it from the Hugging Face Hub."""

import os
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint import SINGLE_FILE, shard_names
from ortgdn.export.config import CONFIG_FILE, read_config
from ortgdn.export.sidecars import COPIED_FILES


class _NoBar(tqdm):
    """The two small files that come first are not worth a progress bar."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def locate_checkpoint(
    source: str | os.PathLike[str], revision: str | None, cache_dir: str | os.PathLike[str] | None
) -> Path:
    """The folder that `source` means: itself, the one that holds it, or a download of that id."""
    path = Path(source)
    if path.exists():
        if revision is not None:
            raise OrtgdnError(f"{path} is on disk, so it has no revisions: drop the revision")
        return path if path.is_dir() else path.parent

    def download(*names: str, **options: Any) -> Path:
        options |= {"cache_dir": cache_dir, "allow_patterns": list(names)}
        return Path(huggingface_hub.snapshot_download(str(source), **options))

    try:
        folder = download(
            CONFIG_FILE, f"{SINGLE_FILE}.index.json", revision=revision, tqdm_class=_NoBar
        )
        read_config(folder)  # refuses another architecture before its weights are fetched
        # The snapshot's name is its commit, which keeps both downloads to one version.
        return download(*shard_names(folder), *COPIED_FILES, revision=folder.name)
    except errors.HFValidationError as error:
        raise OrtgdnError(f"{source} is neither a folder nor a Hugging Face model id") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        cause = str(error).strip().splitlines()[0]
        raise OrtgdnError(
            f"{source} is not a folder, and fetching it from Hugging Face failed ({cause}): "
            "check the name, the revision, the connection and `hf auth login`"
        ) from error
