"""`ortgdn bench --model`."""

import re
from collections.abc import Sequence
from pathlib import Path

from ortgdn.bench.decoders import PREFILLS, Speedup, StepTime, open_decoder, speedups, time_sessions
from ortgdn.bench.genai import time_genai
from ortgdn.bench.generation import time_lanes, time_stock
from ortgdn.bench.geometries import RANDOM_MODELS
from ortgdn.bench.mixed import time_mixed_load
from ortgdn.bench.model import time_rounds, time_steps
from ortgdn.bench.random_model import export_random_model, export_tower, write_random_tower
from ortgdn.bench.tower import time_tower, tower_of
from ortgdn.cli.bench.records import print_records
from ortgdn.cli.output import err, remark
from ortgdn.errors import OrtgdnError
from ortgdn.export.options import Dtype, Quantize
from ortgdn.folder import HEAD_FILES, ModelFolder
from ortgdn.runtime import Device
from ortgdn.scratch import temporary_folder


def bench_model(
    model: str,
    device: Device,
    *,
    dtype: Dtype | None,
    quantize: Quantize | None,
    layers: int | None,
    prompts: Sequence[int],
    lanes: Sequence[int],
    mixed: Sequence[int],
    drafters: Sequence[str | None],
    draft_tokens: int | None,
    fixed_drafts: bool,
    new_tokens: int,
    stock: bool,
    against: Path | None,
    genai: bool,
    threads: int | None,
    as_json: bool,
) -> None:
    if (against or genai) and (stock or drafters or lanes):
        raise OrtgdnError("--against and --genai take no --stock, --draft or --lanes")
    if mixed and (against or genai or stock):
        raise OrtgdnError("--mixed needs the engine, so it takes no --against, --genai or --stock")
    if stock and any(drafters):
        raise OrtgdnError(
            "drafters need the engine, and so the library: --stock takes --draft none"
        )

    with temporary_folder() as scratch, err.status("timing the model"):
        folder = Path(model)
        if (geometry := model.lower()) in RANDOM_MODELS:
            folder = export_random_model(
                scratch,
                device,
                dtype,
                quantize,
                geometry=geometry,
                layers=layers,
                heads=drafters,
            )
        elif dtype or quantize or layers:
            remark("note: --dtype, --quantize and --layers do nothing to a folder")
        device, generation = ModelFolder.open(folder).provider if genai else device, []
        if against or genai:
            steps = _time_in_turns(folder, against, device, prompts, threads, genai)
        else:
            batches = lanes or (1,)
            steps = time_steps(
                folder, device, library=not stock, prompts=prompts, lanes=batches, threads=threads
            )
            for head in filter(HEAD_FILES.__contains__, drafters):
                rounds = time_rounds(
                    folder, device, head, draft_tokens, lanes=batches, threads=threads
                )
                steps = [*steps, *rounds]
        if drafters and new_tokens and stock:
            generation = [time_stock(folder, device, new_tokens=new_tokens, threads=threads)]
        elif new_tokens:
            generation = time_lanes(
                folder,
                device,
                drafters=drafters,
                lanes=lanes or (1, 2, 4, 8),
                new_tokens=new_tokens,
                draft_tokens=draft_tokens,
                fixed_drafts=fixed_drafts,
                threads=threads,
            )
        loads = [time_mixed_load(folder, device, count, threads) for count in mixed]
    print_records(device, {"steps": steps, "generation": generation, "mixed": loads}, as_json)


def _time_in_turns(
    model: Path,
    against: Path | None,
    device: Device,
    prompts: Sequence[int],
    threads: int | None,
    genai: bool,
) -> Sequence[StepTime | Speedup]:
    paths = [against, model] if against else [model]
    if genai:
        rows = time_genai(paths, prompts, threads)
    else:
        decoders = [
            open_decoder(path, device, library=library, threads=threads)
            for path, library in zip(paths, (False, True), strict=True)
        ]
        rows = time_sessions(decoders, prompts or PREFILLS[device])
    return speedups(*rows) if against else rows[0]


def bench_tower(
    model: str,
    images: Sequence[str],
    device: Device,
    dtype: Dtype | None,
    layers: int | None,
    threads: int | None,
    as_json: bool,
) -> None:
    sizes = [*map(_image_size, images)]
    with temporary_folder() as scratch, err.status("timing the tower"):
        if (geometry := model.lower()) in RANDOM_MODELS:
            checkpoint = write_random_tower(scratch / geometry, geometry, layers)
            tower = export_tower(checkpoint, device, dtype)
        else:
            tower = tower_of(Path(model))
        rows = list(time_tower(tower, device, sizes, threads))
    print_records(device, {"images": rows}, as_json)


def _image_size(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"([1-9]\d{0,3})x([1-9]\d{0,3})", text)):
        raise OrtgdnError(f"--image {text} is not a width and a height, like 1024x768")
    return int(match[2]), int(match[1])
