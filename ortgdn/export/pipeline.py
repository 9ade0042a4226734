"""One export from start to end."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from ortgdn.export.calibrate.calibration import Calibration
from ortgdn.export.check import CheckSkipped, check_tower, self_check
from ortgdn.export.decoder import build_decoder, count_operations, weight_bytes
from ortgdn.export.destination import staged
from ortgdn.export.drafters.build import Drafters
from ortgdn.export.finishing import finish
from ortgdn.export.genai_images import vision_models
from ortgdn.export.options import ExportChoices, ExportOptions, ExportReport
from ortgdn.export.quantize.recipe import Calibrated
from ortgdn.export.sidecars import write_sidecars
from ortgdn.export.source import CheckpointFolders
from ortgdn.export.tower import build_tower
from ortgdn.folder import MODEL_FILE
from ortgdn.modelfile.writing import stage


def export_checkpoint(
    source: CheckpointFolders,
    out_dir: Path,
    choices: ExportChoices,
    *,
    drafters: Drafters,
    vision: bool = True,
    check: bool,
    progress: Callable[[int, int], None] | None,
    calibration: Calibration | None = None,
) -> ExportReport:
    start = time.perf_counter()
    family, checkpoint = source.open()
    options = ExportOptions.resolve(choices, "fp16" if checkpoint.has_fp16_scales else "bf16")
    tower = build_tower(source, family, checkpoint, options) if vision else None

    def build(calibrated: Calibrated | None = None) -> tuple[dict[str, ir.Model], int, float]:
        model, bits = build_decoder(
            family, checkpoint, options, drafters=drafters, calibrated=calibrated
        )
        seeing = vision_models(model, tower, family, options)
        family.notes += finish(model, options, checkpoint.rounds_activations)
        models = {MODEL_FILE: model, **drafters.models, **seeing}
        return models, sum(map(weight_bytes, models.values())), bits

    # What cannot be exported is refused before any calibration, which never makes it larger.
    models, total, bits_per_weight = build()
    written, check_error, notes = 0, None, family.notes

    def advance(size: int) -> None:
        nonlocal written
        written += size
        if progress:
            progress(written, total)

    room = total * (calibration.ROOM if calibration else 1)
    with staged(out_dir, source, models, room, notes) as staging, contextlib.ExitStack() as stack:
        settings = tower.settings if tower else None
        tokenizer = write_sidecars(source, staging, family, options, settings)
        if calibration:
            running = calibration.run(family, checkpoint, options, tokenizer, staging)
            models, total, bits_per_weight = build(stack.enter_context(running))
        for name, each in models.items():
            (*data, _), _ = stage(each, out_dir / name, staging, advance)
            if data and data[0].name != (usual := f"{name}.data") and (out_dir / usual).exists():
                notes.append(f"wrote {data[0].name}, since another model may need {usual}")
        advance(total - written)  # the tensors inside the model file
        if options.device == "cpu" and options.dtype != "fp32":
            notes.append(f"weights are stored as {options.dtype}; the CPU computes in fp32")
        if options.device == "cuda" and options.dtype == "fp32":
            notes.append("softmax attention runs in fp16: the CUDA provider has no fp32 kernel")
        try:
            quantised = bool(options.quantize or checkpoint.integer_count)
            check_error = self_check(staging, options, total, quantised) if check else None
            notes += check_tower(staging, options.device) if check else []
        except CheckSkipped as reason:
            notes.append(f"skipped the self-check: {reason}")
    return ExportReport(
        folder=out_dir,
        model_type=family.model_type,
        options=options,
        nodes=count_operations(models[MODEL_FILE]),
        weight_bytes=total,
        seconds=time.perf_counter() - start,
        check_error=check_error,
        notes=list(dict.fromkeys(notes)),
        bits_per_weight=bits_per_weight,
    )
