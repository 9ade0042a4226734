"""The architecture that a checkpoint's `config.json` describes."""

from dataclasses import dataclass
from pathlib import Path

from ortgdn.errors import OrtgdnError
from ortgdn.export.families import FAMILIES, Family
from ortgdn.export.rotary import Rotary, read_rotary
from ortgdn.fusions.layer import Geometry
from ortgdn.jsonfile import Settings

CONFIG_FILE = "config.json"
_LINEAR, _FULL = "linear_attention", "full_attention"
_MOST_LAYERS = 1024
_LARGEST_HEAD = 1024


@dataclass(frozen=True)
class Experts:
    count: int
    active: int
    size: int
    shared_size: int
    normalise: bool
    layers: frozenset[int]


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    model_type: str
    family: Family
    text: Settings
    """The language model's own section of the file."""
    vocab_size: int
    hidden_size: int
    layers: int
    attention_layers: tuple[int, ...]
    norm_epsilon: float
    tied: bool
    geometry: Geometry
    heads: int
    kv_heads: int
    head_size: int
    rotary: Rotary
    experts: Experts | None
    fp8_block: tuple[int, int]


def read_config(folder: Path) -> ModelConfig:
    whole = Settings.read(folder / CONFIG_FILE)
    model_type = whole.text("model_type")
    if model_type not in FAMILIES:
        raise OrtgdnError(
            f"unsupported model type {model_type!r:.60}: ortgdn exports {', '.join(FAMILIES)}"
        )
    text = whole.section("text_config") if "text_config" in whole else whole
    text.choice("hidden_act", "silu", "swish")
    text.choice("output_gate_type", "silu", "swish")
    if text.flag("attention_bias", False):
        raise text.invalid("attention_bias", "false")
    layers = text.integer("num_hidden_layers", most=_MOST_LAYERS)
    head_size = text.integer("head_dim", 256, most=_LARGEST_HEAD)
    if head_size % 16:
        raise text.invalid("head_dim", "a multiple of 16 for ONNX Runtime's attention")
    heads, kv_heads = _head_counts(text, "num_attention_heads", "num_key_value_heads")
    value_heads, key_heads = _head_counts(text, "linear_num_value_heads", "linear_num_key_heads")
    return ModelConfig(
        model_type=model_type,
        family=FAMILIES[model_type],
        text=text,
        vocab_size=text.integer("vocab_size"),
        hidden_size=text.integer("hidden_size"),
        layers=layers,
        attention_layers=_attention_layers(text, layers),
        norm_epsilon=text.number("rms_norm_eps", 1e-6),
        tied=any(part.flag("tie_word_embeddings", False) for part in (whole, text)),
        geometry=Geometry(
            key_heads,
            value_heads,
            text.integer("linear_key_head_dim", 128, most=_LARGEST_HEAD),
            text.integer("linear_value_head_dim", 128, most=_LARGEST_HEAD),
            text.integer("linear_conv_kernel_dim", 4, most=64),
        ),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        rotary=read_rotary(text, head_size),
        experts=_experts(text, layers) if FAMILIES[model_type].has_experts else None,
        fp8_block=_fp8_block(whole.section("quantization_config")),
    )


def _head_counts(text: Settings, many: str, few: str) -> tuple[int, int]:
    counts = text.integer(many, most=1024), text.integer(few, most=1024)
    if counts[0] % counts[1]:
        raise text.invalid(many, f"a multiple of {few}")
    return counts


def _attention_layers(text: Settings, layers: int) -> tuple[int, ...]:
    if "layer_types" not in text:
        interval = text.integer("full_attention_interval", 4)
        kinds = [_LINEAR if (index + 1) % interval else _FULL for index in range(layers)]
    else:
        kinds = text.values["layer_types"]
    known = isinstance(kinds, list) and all(kind in (_LINEAR, _FULL) for kind in kinds)
    if not known or len(kinds) != layers or _LINEAR not in kinds:
        raise text.invalid("layer_types", f"{layers} entries, {_LINEAR} and perhaps {_FULL}")
    return tuple(index for index, kind in enumerate(kinds) if kind == _FULL)


def _experts(text: Settings, layers: int) -> Experts | None:
    if text.values.get("num_experts") == 0:
        return None
    count = text.integer("num_experts", most=2**14)
    step = text.integer("decoder_sparse_step", 1)
    return Experts(
        count=count,
        active=text.integer("num_experts_per_tok", most=count),
        size=text.integer("moe_intermediate_size"),
        shared_size=text.integer("shared_expert_intermediate_size"),
        normalise=text.flag("norm_topk_prob", True),
        layers=frozenset(range(step - 1, layers, step)) - set(text.integers("mlp_only_layers")),
    )


def _fp8_block(quantization: Settings) -> tuple[int, int]:
    if quantization.text("quant_method", "fp8") != "fp8":
        raise quantization.invalid("quant_method", "fp8; export the unquantised checkpoint instead")
    block = quantization.integers("weight_block_size") or [128, 128]
    if len(block) != 2 or 0 in block:
        raise quantization.invalid("weight_block_size", "two positive numbers")
    return block[0], block[1]
