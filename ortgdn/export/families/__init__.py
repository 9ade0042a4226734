"""The supported checkpoints. A new family is one module here and one entry below."""

from pathlib import Path

from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint.shards import CONFIG_FILE
from ortgdn.export.families import qwen3_5, qwen3_next, qwen4
from ortgdn.export.families.family import Family
from ortgdn.jsonfile import Settings

FAMILIES: dict[str, type[Family]] = {
    model_type: family
    for family in (
        qwen3_5.Dense,
        qwen3_5.Moe,
        qwen3_next.Next,
        qwen4.Dense,
        qwen4.Experimental,
        qwen4.Moe,
    )
    for model_type in family.model_types
}


def read_family(folder: Path) -> Family:
    whole = Settings.read(folder / CONFIG_FILE)
    model_type = whole.text("model_type")
    if model_type not in FAMILIES:
        raise OrtgdnError(
            f"unsupported model type {model_type!r:.60}: ortgdn exports {', '.join(FAMILIES)}"
        )
    return FAMILIES[model_type](whole)
