"""Models with random weights in the published geometries."""

import json
from collections.abc import Collection
from pathlib import Path

from ortgdn import modelfile
from ortgdn.bench.geometries import config_of
from ortgdn.bench.random_drafter import write_random_dflash
from ortgdn.bench.random_source import RandomSource, write_config
from ortgdn.bench.random_tower import tower_config, tower_shapes
from ortgdn.bench.tower import TowerFile
from ortgdn.export.checkpoint.shards import CONFIG_FILE
from ortgdn.export.drafters.build import Drafters
from ortgdn.export.options import Dtype, ExportChoices, ExportOptions, Quantize
from ortgdn.export.pipeline import export_checkpoint
from ortgdn.export.source import CheckpointFolders
from ortgdn.export.synthetic import write_random_tensors
from ortgdn.export.tower import build_tower
from ortgdn.folder import MOST_DRAFT_TOKENS, TOWER_FILE
from ortgdn.library import require_runtime_for_model
from ortgdn.runtime import Device


def export_random_model(
    folder: Path,
    device: Device,
    dtype: Dtype | None = None,
    quantize: Quantize | None = None,
    *,
    geometry: str = "0.8b",
    layers: int | None = None,
    heads: Collection[str | None] = (),
) -> Path:
    """Export random weights of a published geometry, able to verify 8 tokens, under `folder`.

    Quantised weights are symmetric blocks of 32, which have the bytes of llama.cpp's Q4_0 and Q8_0.
    FP8 is as Qwen publishes it: in tiles, and with activations that may be rounded.
    `heads` may name mtp and dflash.
    """
    name = geometry + (f"-{layers}-layers" if layers else "")
    checkpoint = write_config(folder / f"checkpoint-{name}", geometry, layers)
    source = RandomSource(checkpoint, bits={"int4": 4, "int8": 8}.get(quantize or ""))
    dflash = write_random_dflash(folder / "dflash", checkpoint) if "dflash" in heads else None
    require_runtime_for_model(device, "mixer")
    return export_checkpoint(
        source,
        folder / "-".join(filter(None, (name, device, dtype, quantize))),
        ExportChoices(
            device=device,
            dtype=dtype,
            quantize=quantize,
            recipe="plain" if quantize else None,
            fp8_activations=quantize == "fp8",
            draft_tokens=MOST_DRAFT_TOKENS,
        ),
        drafters=Drafters(keep_mtp="mtp" in heads, dflash=dflash),
        check=False,
        progress=None,
    ).folder


def write_random_tower(folder: Path, geometry: str, layers: int | None = None) -> Path:
    """A checkpoint of a published geometry that has only its tower's weights."""
    text = config_of(geometry)
    vision = tower_config(geometry, text["hidden_size"]) | ({"depth": layers} if layers else {})
    kind = text["model_type"].removesuffix("_text")
    config = {"model_type": kind, "text_config": text, "vision_config": vision}
    folder.mkdir(parents=True)
    (folder / CONFIG_FILE).write_text(json.dumps(config))
    write_random_tensors(folder, tower_shapes(vision), seed=0)
    return folder


def export_tower(checkpoint: Path, device: Device, dtype: Dtype | None = None) -> TowerFile:
    """Of a checkpoint from `write_random_tower`, and into its folder."""
    source = CheckpointFolders(checkpoint)
    options = ExportOptions.resolve({"device": device, "dtype": dtype})
    tower = build_tower(source, *source.open(), options)
    assert tower is not None
    modelfile.save(tower.model, checkpoint / TOWER_FILE)
    return checkpoint / TOWER_FILE, tower.settings
