"""Fetching a checkpoint, an adapter or a drafter from the Hugging Face Hub."""

import contextlib
import glob
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter_config
from ortgdn.export.checkpoint.quantization import SETTINGS_FILES, read_quantization
from ortgdn.export.checkpoint.shards import (
    CONFIG_FILE,
    INDEX_FILE,
    SINGLE_FILE,
    has_weights,
    refuse_other_formats,
    shard_names,
)
from ortgdn.export.checkpoint.texts import TEXT_FILES
from ortgdn.folder import GENERATION_CONFIG
from ortgdn.vision.settings import PROCESSOR_FILES

Location = str | os.PathLike[str]


class _NoBar(tqdm):
    """The small files that come first are not worth a progress bar."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def fetch(
    source: Location,
    revision: str | None,
    cache_dir: Location | None,
    vet: Callable[[Path], object],
) -> Path:
    """The folder of the download. `vet` may refuse one by its settings."""

    def download(*names: str, **options: Any) -> Path:
        options |= {"cache_dir": cache_dir, "allow_patterns": list(map(glob.escape, names))}
        with _failing_to_fetch(source, revision):
            return Path(huggingface_hub.snapshot_download(str(source), **options))

    settings = (CONFIG_FILE, INDEX_FILE, ADAPTER_CONFIG, *SETTINGS_FILES)
    folder = download(*settings, revision=revision, tqdm_class=_NoBar)
    # What cannot be exported is refused before its weights are fetched.
    if (folder / ADAPTER_CONFIG).exists():
        read_adapter_config(folder)
    elif not (folder / CONFIG_FILE).exists():
        raise OrtgdnError(
            f"{source} has no {CONFIG_FILE}: name a repository with a safetensors checkpoint, "
            "not one of GGUF or ONNX files"
        )
    else:
        vet(folder)
        read_quantization(folder)
    # The snapshot's name is its commit, which keeps all downloads to one version.
    rest = (ADAPTER_WEIGHTS, GENERATION_CONFIG, *TEXT_FILES, *PROCESSOR_FILES)
    download(SINGLE_FILE, *rest, revision=folder.name)
    if not (has_weights(folder) or (folder / ADAPTER_WEIGHTS).exists()):
        with _failing_to_fetch(source, revision):
            names = huggingface_hub.list_repo_files(str(source), revision=folder.name)
        refuse_other_formats(source, names)
    # Only now is it known whether the index counts, since a single file goes before it.
    return download(*shard_names(folder), revision=folder.name)


@contextlib.contextmanager
def _failing_to_fetch(source: Location, revision: str | None) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each of the hub's transports raises its own
        raise OrtgdnError(_download_failure(source, revision, error)) from error


def _download_failure(source: Location, revision: str | None, error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, errors.HFValidationError):
        return f"{source} is neither a folder nor a Hugging Face model id"
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{source} is gated: ask for access at https://huggingface.co/{source}, "
            "and sign in with `hf auth login`"
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return (
            f"{source} is not a folder, and was not found on Hugging Face: check the name or, "
            "if it is private, sign in with `hf auth login`"
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{source} has no revision {revision}: check the branch, tag or commit"
    cause = (str(error).strip() or type(error).__name__).splitlines()[0]
    return (
        f"{source} is not a folder, and fetching it from Hugging Face failed ({cause}): "
        "check the connection and run this again, which keeps the files that have arrived"
    )
