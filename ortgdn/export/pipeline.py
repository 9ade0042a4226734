"""One export from start to end, leaving either a whole new folder or what was there before."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from ortgdn import modelfile
from ortgdn.atomic import nearest_existing, publish
from ortgdn.errors import OrtgdnError
from ortgdn.export.check import reason_to_skip, self_check
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.config import read_config
from ortgdn.export.decoder import build_decoder, count_operations
from ortgdn.export.options import ExportOptions, ExportReport
from ortgdn.export.sidecars import COPIED_FILES, write_sidecars
from ortgdn.folder import MANIFEST, MODEL_FILE
from ortgdn.tokenizer import TOKENIZER_FILE


def export_checkpoint(
    source: Path,
    out_dir: str | os.PathLike[str],
    options: ExportOptions,
    *,
    check: bool,
    progress: Callable[[int, int], None] | None,
) -> ExportReport:
    start = time.perf_counter()
    config = read_config(source)
    checkpoint = Checkpoint(source, config.fp8_block)
    model = build_decoder(checkpoint, config, options)
    total = sum(v.const_value.nbytes for v in model.graph.initializers.values() if v.const_value)
    notes = _notes(checkpoint, options)
    written, check_error = 0, None

    def advance(size: int) -> None:
        nonlocal written
        written += size
        if progress:
            progress(written, total)

    with _staged(Path(out_dir), total) as staging:
        write_sidecars(source, staging, config, options)
        modelfile.save(model, staging / MODEL_FILE, progress=advance)
        advance(total - written)  # the tensors inside the model file
        if check and (reason := reason_to_skip(options, total)):
            notes.append(f"skipped the self-check: {reason}")
        elif check:
            check_error = self_check(staging, options)
    return ExportReport(
        folder=Path(out_dir),
        model_type=config.model_type,
        options=options,
        nodes=count_operations(model),
        weight_bytes=total,
        seconds=time.perf_counter() - start,
        check_error=check_error,
        notes=notes,
    )


def _notes(checkpoint: Checkpoint, options: ExportOptions) -> list[str]:
    notes = [f"skipped {part}" for part in sorted(checkpoint.skipped)]
    if not (checkpoint.folder / TOKENIZER_FILE).exists():
        notes.append(f"the checkpoint has no {TOKENIZER_FILE}, which generating text needs")
    if options.device == "cpu" and options.dtype != "fp32":
        notes.append(f"weights are stored as {options.dtype}; the CPU computes in fp32")
    if options.device == "cuda" and options.dtype == "fp32":
        notes.append("softmax attention runs in fp16: the CUDA provider has no fp32 kernel for it")
    return notes


@contextlib.contextmanager
def _staged(folder: Path, size: int) -> Iterator[Path]:
    """A hidden folder to write in, whose files replace those in `folder` if the block succeeds."""
    nearest = nearest_existing(folder)
    if (free := shutil.disk_usage(nearest).free) < size:
        raise OrtgdnError(
            f"the model needs {size / 1e9:.1f} GB, but {nearest} has {free / 1e9:.1f} GB free: "
            "make room, or quantise"
        )
    with tempfile.TemporaryDirectory(prefix=".ortgdn-", dir=nearest) as hidden:
        staging = Path(hidden) / "export"
        staging.mkdir()
        yield staging
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(folder)
            return
        names = sorted((file.name for file in staging.iterdir()), key=MODEL_FILE.__eq__)
        stale = set(COPIED_FILES) - set(names) if (folder / MANIFEST).exists() else set()
        publish(staging, [folder / name for name in names])
        for name in stale:  # an earlier export's chat template, say, is not this model's
            (folder / name).unlink(missing_ok=True)
