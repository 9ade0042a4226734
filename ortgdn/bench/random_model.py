"""Models with random weights in the published geometries."""

from collections.abc import Collection
from pathlib import Path

from ortgdn.export import export
from ortgdn.export.options import Dtype, Quantize
from ortgdn.export.synthetic import GEOMETRIES, write_random_checkpoint
from ortgdn.export.synthetic_drafters import write_random_dflash
from ortgdn.folder import MOST_DRAFT_TOKENS
from ortgdn.runtime import Device

_PUBLISHED_CONTEXT = 262144


def write_geometry(folder: Path, geometry: str, layers: int | None = None) -> Path:
    """Write a checkpoint with an MTP head. `geometry` is a key of `GEOMETRIES`."""
    changes = {"max_position_embeddings": _PUBLISHED_CONTEXT} | GEOMETRIES[geometry]
    if layers:
        changes["num_hidden_layers"] = layers
    return write_random_checkpoint(folder, mtp=True, **changes)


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
    `heads` may name mtp and dflash.
    """
    name = geometry + (f"-{layers}-layers" if layers else "")
    checkpoint = folder / f"checkpoint-{name}"
    if not checkpoint.exists():
        write_geometry(checkpoint, geometry, layers)
    return export(
        checkpoint,
        folder / "-".join(filter(None, (name, device, dtype, quantize))),
        mtp="mtp" in heads,
        drafter=write_random_dflash(folder / "dflash", checkpoint) if "dflash" in heads else None,
        device=device,
        dtype=dtype,
        quantize=quantize,
        recipe="plain" if quantize else None,
        draft_tokens=MOST_DRAFT_TOKENS,
        check=False,
    ).folder
