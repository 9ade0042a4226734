"""Finding a checkpoint and its adapter on disk, or fetching them from the Hugging Face Hub."""

import contextlib
import glob
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils.tqdm import tqdm

from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint import Checkpoint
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
from ortgdn.export.drafters.dflash_config import read_settings
from ortgdn.export.families import read_family
from ortgdn.export.families.family import Family
from ortgdn.folder import GENERATION_CONFIG
from ortgdn.tokenizer import files, template
from ortgdn.untrusted import refuse_gguf
from ortgdn.vision.settings import PROCESSOR_FILES

Location = str | os.PathLike[str]

TOKENIZER_FILES = (
    files.TOKENIZER_FILE,
    files.TOKENIZER_CONFIG,
    files.SPECIAL_TOKENS,
    files.ADDED_TOKENS,
    files.VOCABULARY,
    files.MERGES,
)
TEMPLATE_FILES = (template.TEMPLATE_FILE, template.OLD_TEMPLATE_FILE, template.TOOL_TEMPLATE_FILE)
COMPAT_FOLDER = "tokenizer-compat"
"""Where a checkpoint whose own tokenizer is code keeps those files."""


@dataclass(frozen=True)
class CheckpointFolders:
    """Where a checkpoint lies on disk, and its adapter if it has one."""

    base: Path
    adapter: Path | None = None

    @property
    def folders(self) -> list[Path]:
        """Where to look for a file: what an adapter brings goes before its base's."""
        return [self.adapter, self.base] if self.adapter else [self.base]

    def open(self) -> tuple[Family, Checkpoint]:
        return read_family(self.base), Checkpoint(self.base, self.adapter)


def locate_source(
    source: Location, base: Location | None, revision: str | None, cache_dir: Location | None
) -> CheckpointFolders:
    """`base` stands in for the model that an adapter names."""
    folder = _locate(source, revision, cache_dir)
    if not (folder / ADAPTER_CONFIG).exists():
        if base is not None:
            raise OrtgdnError(f"{source} holds no adapter ({ADAPTER_CONFIG}): drop the base")
        return CheckpointFolders(folder)
    config = read_adapter_config(folder)

    def on(home: Path) -> CheckpointFolders:
        if (home / ADAPTER_CONFIG).exists() and not home.samefile(folder):
            raise OrtgdnError(f"{home} holds an adapter of its own: merge that one with PEFT first")
        return CheckpointFolders(home, folder)

    if base is not None:
        return on(_locate(base, None, cache_dir))
    if has_weights(folder):
        return CheckpointFolders(folder, folder)
    try:
        named = config.text("base_model_name_or_path")
        on_disk = next((place for place in (Path(named), folder / named) if place.is_dir()), None)
        pinned = None if on_disk else config.text("revision", "") or None
        return on(_locate(on_disk or named, pinned, cache_dir))
    except OrtgdnError as error:
        raise OrtgdnError(
            f"{source} is a LoRA adapter, whose base model --base can give: {error}"
        ) from error


def locate_drafter(source: Location, cache_dir: Location | None) -> Path:
    return _locate(source, None, cache_dir, read_settings)


class _NoBar(tqdm):
    """The small files that come first are not worth a progress bar."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]


def _locate(
    source: Location,
    revision: str | None,
    cache_dir: Location | None,
    vet: Callable[[Path], object] = read_family,
) -> Path:
    """The folder that `source` means: itself, the one that holds it, or a download of that id."""
    path = Path(source)
    if path.exists():
        if revision is not None:
            raise OrtgdnError(f"{path} is on disk, so it has no revisions: drop the revision")
        return _on_disk(path)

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
    texts = (*TOKENIZER_FILES, *TEMPLATE_FILES)
    rest = (ADAPTER_WEIGHTS, GENERATION_CONFIG, *texts, *(f"{COMPAT_FOLDER}/{n}" for n in texts))
    download(SINGLE_FILE, *rest, *PROCESSOR_FILES, revision=folder.name)
    if not (has_weights(folder) or (folder / ADAPTER_WEIGHTS).exists()):
        with _failing_to_fetch(source, revision):
            names = huggingface_hub.list_repo_files(str(source), revision=folder.name)
        refuse_other_formats(source, names)
    # Only now is it known whether the index counts, since a single file goes before it.
    return download(*shard_names(folder), revision=folder.name)


def _on_disk(path: Path) -> Path:
    """A file stands for its folder, unless it holds other weights than the folder's."""
    folder = path if path.is_dir() else path.parent
    if not path.is_dir():
        refuse_gguf(path)
        is_weights = path.suffix in (".safetensors", ".bin") and has_weights(folder)
        if is_weights and path.name not in (ADAPTER_WEIGHTS, *shard_names(folder)):
            raise OrtgdnError(
                f"{path} is not among the weights that its folder stands for: give the folder, or "
                f"save these weights as {SINGLE_FILE} in another"
            )
    if not (has_weights(folder) or (folder / ADAPTER_WEIGHTS).exists()):
        refuse_other_formats(folder, (file.name for file in folder.iterdir()))
    return folder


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
