"""Turning a Hugging Face checkpoint into an ONNX model folder."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Unpack

from ortgdn.errors import OrtgdnError
from ortgdn.export.options import ExportChoices, ExportOptions, ExportReport
from ortgdn.library import require_runtime_for_model


def export(
    source: str | os.PathLike[str],
    out_dir: str | os.PathLike[str],
    *,
    base: str | os.PathLike[str] | None = None,
    mtp: bool = True,
    vision: bool = True,
    drafter: str | os.PathLike[str] | None = None,
    calibration: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    check: bool = True,
    progress: Callable[[int, int], None] | None = None,
    calibration_progress: Callable[[str, int, int], None] | None = None,
    **choices: Unpack[ExportChoices],
) -> ExportReport:
    """Export `source`, a folder or a Hugging Face model id, to the folder `out_dir`.

    `source` may be a LoRA adapter; `base` then stands in for the model that it names.
    `mtp` keeps the checkpoint's multi-token prediction head, and `drafter` adds a DFlash drafter
    from a folder or a model id. `vision` keeps its vision tower.
    `out_dir` changes only once everything is written and, if `check`, has passed a short run.
    `progress` is called with the bytes of weights written and their total.
    `calibration` is a text file for `recipe="calibrated"`, without which the model writes its own.
    `calibration_progress` is called with the name of a stage, its work done and its total.
    """
    # Imported here so that `import ortgdn` does not wait for onnx and huggingface_hub.
    from ortgdn.export.calibrate.calibration import Calibration
    from ortgdn.export.drafters.build import Drafters
    from ortgdn.export.pipeline import export_checkpoint
    from ortgdn.export.source import locate_drafter, locate_source

    options = ExportOptions.resolve(choices)  # refuses bad choices before anything is downloaded
    require_runtime_for_model(options.device, options.ops)
    calibrating = None
    if options.recipe == "calibrated":
        calibrating = Calibration(calibration, calibration_progress)
    elif calibration is not None:
        raise OrtgdnError("only the calibrated recipe reads a text: give --recipe calibrated too")
    drafters = Drafters(
        keep_mtp=mtp, dflash=None if drafter is None else locate_drafter(drafter, cache_dir)
    )
    found = locate_source(source, base, revision, cache_dir)
    return export_checkpoint(
        found,
        Path(out_dir),
        choices,
        drafters=drafters,
        vision=vision,
        check=check,
        progress=progress,
        calibration=calibrating,
    )
