"""The settings with which onnxruntime-genai runs an export."""

from typing import Any

from ortgdn.export.config import ModelConfig
from ortgdn.export.families.family import Family
from ortgdn.export.options import ExportOptions
from ortgdn.folder import (
    EMBEDDING_FILE,
    EMBEDS_NAME,
    GENAI_PROCESSOR,
    LIBRARY_OPTION,
    MODEL_FILE,
    PAST_NAMES,
    PRESENT_NAMES,
    TOWER_FILE,
    TOWER_INPUTS,
    TOWER_OUTPUT,
    cuda_options,
)
from ortgdn.library import CPU_ONLY
from ortgdn.vision.settings import DEFAULT_PIXEL_CAP, VisionSettings

_DEFAULT_MAX_LENGTH = 8192
"""onnxruntime-genai allocates the KV cache for `max_length` at once."""
_TOKENS = {"image_token_id": 248056, "video_token_id": 248057, "vision_start_token_id": 248053}
"""With transformers' defaults."""


def for_text(
    config: ModelConfig, options: ExportOptions, tokens: dict[str, Any], library: str
) -> dict[str, Any]:
    session: dict[str, Any] = {LIBRARY_OPTION: library}
    if options.device == "cuda":
        session["provider_options"] = [{"cuda": cuda_options(options.ops)}]
    else:
        session |= {"provider_options": [], CPU_ONLY: "1"}
    decoder = {
        "filename": MODEL_FILE,
        "session_options": session,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "head_size": config.head_size,
        "inputs": {f"past_{kind}_names": name for kind, name in PAST_NAMES.items()},
        "outputs": {f"present_{kind}_names": name for kind, name in PRESENT_NAMES.items()},
    }
    model = {
        "type": "qwen3_5_text",  # every family has this one's interface
        "vocab_size": config.vocab_size,
        "context_length": config.rotary.context_length,
        **tokens,
        "decoder": decoder,
    }
    search = {
        "max_length": min(config.rotary.context_length, _DEFAULT_MAX_LENGTH),
        "past_present_share_buffer": True,
    }
    return {"model": model, "search": search}


def add_images(config: dict[str, Any], family: Family, vision: VisionSettings) -> None:
    """Make a config `for_text` that of the three models which take images."""
    decoder = config["model"]["decoder"]
    decoder["inputs"] |= {name: name for name in (EMBEDS_NAME, "position_ids")}
    providers = decoder["session_options"]["provider_options"]
    for provider in providers:  # moving padding aside reads shapes on the host
        provider["cuda"]["enable_cuda_graph"] = "0"

    def part(file: str, inputs: tuple[str, ...], output: str) -> dict[str, Any]:
        return {
            "filename": file,
            "session_options": {"provider_options": providers},
            "inputs": {name: name for name in inputs},
            "outputs": {output: output},
        }

    config["model"] |= picture_tokens(family) | {
        "type": "qwen3_5",
        "embedding": part(EMBEDDING_FILE, ("input_ids", TOWER_OUTPUT), EMBEDS_NAME),
        "vision": part(TOWER_FILE, TOWER_INPUTS, TOWER_OUTPUT)
        | {"config_filename": GENAI_PROCESSOR, "patch_size": vision.patch_size}
        | {"spatial_merge_size": vision.merge_size},
    }


def processor(vision: VisionSettings) -> dict[str, Any]:
    """The steps from an image's file to the tower's pixels."""
    sizes = {"patch_size": vision.patch_size, "merge_size": vision.merge_size}
    most = min(vision.max_pixels, DEFAULT_PIXEL_CAP)
    limits = {"smart_resize": 1, "min_pixels": vision.min_pixels, "max_pixels": most}
    steps = {
        "DecodeImage": {"color_space": "RGB"},
        "ConvertRGB": {},
        "Resize": {"width": 448, "height": 448} | limits | sizes,  # it needs a size, and reads none
        "Rescale": {"rescale_factor": vision.rescale_factor},
        "Normalize": {"mean": vision.image_mean, "std": vision.image_std, "qwen2_5_vl": 1},
        "PatchImage": sizes | {"temporal_patch_size": vision.temporal_patch_size},
    }
    transforms = [
        {"operation": {"name": kind, "type": kind} | ({"attrs": given} if given else {})}
        for kind, given in steps.items()
    ]
    return {"processor": {"name": "images", "transforms": transforms}}


def picture_tokens(family: Family) -> dict[str, int]:
    return {key: family.whole.integer(key, default) for key, default in _TOKENS.items()}
