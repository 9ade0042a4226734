"""Finding the folders of a checkpoint, its adapter and its drafter."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.checkpoint.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_adapter_config
from ortgdn.export.checkpoint.shards import (
    SINGLE_FILE,
    has_weights,
    refuse_other_formats,
    shard_names,
)
from ortgdn.export.drafters.dflash_config import read_settings
from ortgdn.export.families import read_family
from ortgdn.export.families.family import Family
from ortgdn.export.hub import Location, fetch
from ortgdn.untrusted import refuse_gguf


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


def _locate(
    source: Location,
    revision: str | None,
    cache_dir: Location | None,
    vet: Callable[[Path], object] = read_family,
) -> Path:
    """The folder that `source` means: itself, the one that holds it, or a download of that id."""
    path = Path(source)
    if not path.exists():
        return fetch(source, revision, cache_dir, vet)
    if revision is not None:
        raise OrtgdnError(f"{path} is on disk, so it has no revisions: drop the revision")
    return _on_disk(path)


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
