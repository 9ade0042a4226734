"""The files beside the model: tokenizer, chat template, configuration and library."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import ortgdn
from ortgdn.export.checkpoint import member
from ortgdn.export.config import ModelConfig
from ortgdn.export.options import ExportOptions
from ortgdn.folder import FORMAT, GENAI_CONFIG, MANIFEST, MODEL_FILE, PAST_NAMES, PRESENT_NAMES
from ortgdn.jsonfile import Settings, read_text
from ortgdn.tokenizer import (
    OLD_TEMPLATE_FILE,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    TOKENIZER_FILE,
    Tokenizer,
)

_GENERATION_CONFIG = "generation_config.json"
COPIED_FILES = (
    TOKENIZER_FILE,
    TOKENIZER_CONFIG,
    TEMPLATE_FILE,
    OLD_TEMPLATE_FILE,
    _GENERATION_CONFIG,
    "special_tokens_map.json",
)
_DEFAULT_MAX_LENGTH = 8192
"""onnxruntime-genai allocates the KV cache for `max_length` at once."""


def write_sidecars(source: Path, folder: Path, config: ModelConfig, options: ExportOptions) -> None:
    for name in COPIED_FILES:
        if (source / name).exists():
            # Other readers take only plain UTF-8.
            (folder / name).write_bytes(read_text(member(source, name)).encode())
    # onnxruntime-genai loads no library from outside the model's folder.
    library = Path(ortgdn.library_path())
    shutil.copyfile(library, folder / library.name)
    genai = _genai_config(config, options, _stop_tokens(source, config), library.name)
    _write_json(folder / GENAI_CONFIG, genai)
    manifest = {"format": FORMAT, "release": ortgdn.__version__, **dataclasses.asdict(options)}
    _write_json(folder / MANIFEST, manifest)


def _write_json(file: Path, values: dict[str, Any]) -> None:
    file.write_text(json.dumps(values, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def _stop_tokens(folder: Path, config: ModelConfig) -> list[int]:
    """From all three places: some chat models name their end of turn only in the tokenizer's."""
    generation = Settings.read(folder / _GENERATION_CONFIG, optional=True)
    tokens = generation.integers("eos_token_id") + config.text.integers("eos_token_id")
    if (folder / TOKENIZER_FILE).exists() and (end := Tokenizer(folder).end_token) is not None:
        tokens.append(end)
    return list(dict.fromkeys(token for token in tokens if token < config.vocab_size))


def _genai_config(
    config: ModelConfig, options: ExportOptions, stop_tokens: list[int], library: str
) -> dict[str, Any]:
    session: dict[str, Any] = {"custom_ops_library": library}
    if options.device == "cuda":
        session["provider_options"] = [{"cuda": {"enable_cuda_graph": "0"}}]
    else:
        session |= {"provider_options": [], "ortgdn.cpu_only": "1"}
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
        "pad_token_id": [*config.text.integers("pad_token_id"), *stop_tokens[::-1], 0][0],
        "decoder": decoder,
    }
    if stop_tokens:
        model["eos_token_id"] = stop_tokens
    search = {
        "max_length": min(config.rotary.context_length, _DEFAULT_MAX_LENGTH),
        "past_present_share_buffer": True,
    }
    return {"model": model, "search": search}
