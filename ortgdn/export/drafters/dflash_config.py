"""The `config.json` of a DFlash or DFlash2 drafter, held against its target's."""

from dataclasses import dataclass, replace
from pathlib import Path

from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint.shards import CONFIG_FILE, member
from ortgdn.export.config import ModelConfig
from ortgdn.export.rotary import Rotary, read_rotary
from ortgdn.folder import SPARE_POSITIONS
from ortgdn.jsonfile import Settings
from ortgdn.schemas import MOST_ALTERNATIVES

_FIRST, _SECOND = "DFlashDraftModel", "DFlash2DraftModel"
_SLIDING, _FULL = "sliding_attention", "full_attention"


@dataclass(frozen=True)
class Visibility:
    causal: bool
    window: int
    """0 for none."""


@dataclass(frozen=True, kw_only=True)
class DFlashConfig:
    settings: Settings
    """`dflash_config` over the top level."""
    second: bool
    """Whether it has DFlash2's convolutions and selector."""
    block: int
    mask_token: int
    taps: list[int]
    layers: list[Visibility]
    heads: int
    kv_heads: int
    head_size: int
    rotary: Rotary


def read_settings(folder: Path) -> Settings:
    """Refuses what is no DFlash drafter."""
    whole = Settings.read(member(folder, CONFIG_FILE))
    if whole.values.get("architectures") not in ([_FIRST], [_SECOND]):
        raise OrtgdnError(
            f"{folder} is no DFlash drafter: its architectures are neither {_FIRST} nor {_SECOND}. "
            "A smaller hybrid drafts from an export of its own, given to --draft"
        )
    return Settings(whole.values | whole.section("dflash_config").values, whole.file)


def read_config(folder: Path, target: ModelConfig, notes: list[str]) -> DFlashConfig:
    settings = read_settings(folder)
    for key, size in (
        ("hidden_size", target.hidden_size),
        ("vocab_size", target.vocab_size),
        ("num_target_layers", target.layers),
    ):
        if (own := settings.integer(key, size)) != size:
            raise OrtgdnError(
                f"the drafter {folder} was made for another model: its {key} is {own}, and this "
                f"model's {size}"
            )
    taps, masks = settings.integers("target_layer_ids"), settings.integers("mask_token_id")
    if not taps or max(taps) >= target.layers:
        raise settings.invalid("target_layer_ids", f"a list of layers below {target.layers}")
    if len(masks) != 1 or masks[0] >= target.vocab_size:
        raise settings.invalid("mask_token_id", f"a token below {target.vocab_size}")
    if (block := settings.integer("block_size", 16, most=SPARE_POSITIONS)) < 2:
        raise settings.invalid("block_size", "at least 2")
    settings.choice("hidden_act", "silu", "swish")
    if settings.flag("attention_bias", False):
        raise settings.invalid("attention_bias", "false")
    if second := settings.values["architectures"] == [_SECOND]:
        settings.integer("selector_top_k", most=MOST_ALTERNATIVES)
        if target.hidden_size % settings.integer("conv_group_size"):
            raise settings.invalid("conv_group_size", "a divisor of hidden_size")

    heads, head_size = (
        settings.integer("num_attention_heads"),
        settings.integer("head_dim", 128, most=256),
    )
    if heads % (kv_heads := settings.integer("num_key_value_heads", heads)):
        raise settings.invalid("num_attention_heads", "a multiple of num_key_value_heads")
    rotary = read_rotary(
        settings.with_defaults({"max_position_embeddings": 32768}), head_size, notes
    )
    if 2 * len(rotary.frequencies) != head_size or head_size % 16:
        raise settings.invalid("head_dim", "a multiple of 16 that is rotated whole")
    return DFlashConfig(
        settings=settings,
        second=second,
        block=block,
        mask_token=masks[0],
        taps=taps,
        layers=_layers(settings),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        rotary=replace(rotary, context_length=target.rotary.context_length),
    )


def _layers(settings: Settings) -> list[Visibility]:
    """Unless the config says, sliding layers are causal and full ones are not."""
    count = settings.integer("num_hidden_layers", most=64)
    kinds = settings.values.get("layer_types", [_FULL] * count)
    if (
        not isinstance(kinds, list)
        or [kind in (_SLIDING, _FULL) for kind in kinds] != [True] * count
    ):
        raise settings.invalid("layer_types", f"{count} entries, each {_SLIDING} or {_FULL}")
    return [
        Visibility(
            settings.flag("is_causal", settings.flag("causal", kind == _SLIDING)),
            settings.integer("sliding_window") if kind == _SLIDING else 0,
        )
        for kind in kinds
    ]
