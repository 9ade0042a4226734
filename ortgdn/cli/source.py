"""The model that `generate`, `chat` and `serve` are given."""

import contextlib
from pathlib import Path
from typing import TYPE_CHECKING

import ortgdn
from ortgdn.cli.output import remark
from ortgdn.cli.progress import weights_bar
from ortgdn.runtime import Device, default_device

if TYPE_CHECKING:
    from ortgdn.export.source import CheckpointFolders


def model_folder(source: str, device: Device | None) -> contextlib.AbstractContextManager[Path]:
    """An exported folder as it is, or else the export of a checkpoint. Load it inside the block."""
    from ortgdn.export.cache import cached_export, needs_export

    if not needs_export(source):
        return contextlib.nullcontext(Path(source))
    device = device or default_device()

    def export(found: "CheckpointFolders", folder: Path) -> None:
        remark(f"exporting {source} for {device}, once, to {folder}")
        base = found.base if found.adapter else None
        with weights_bar() as progress:
            report = ortgdn.export(
                found.folders[0], folder, base=base, device=device, progress=progress
            )
        for note in report.notes:
            remark(f"note: {note}")

    waiting = f"waiting for another process that exports or loads {source}"
    return cached_export(source, device, ortgdn.__version__, export, lambda: remark(waiting))
