"""The layout of an exported folder, which the exporter writes and the generator reads."""

import dataclasses
import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ortgdn.atomic import hint_of_leftovers, mend
from ortgdn.errors import OrtgdnError
from ortgdn.jsonfile import Settings
from ortgdn.runtime import Device
from ortgdn.schemas import MOST_CAPTURED
from ortgdn.untrusted import refuse_gguf

MODEL_FILE = "model.onnx"
GENAI_CONFIG = "genai_config.json"
GENAI_PROCESSOR = "genai_processor.json"
GENERATION_CONFIG = "generation_config.json"
LIBRARY_OPTION = "custom_ops_library"
"""The session option with which `genai_config.json` names a library in the folder."""
MANIFEST = "ortgdn.json"
DIGESTS = "sha256"
"""The manifest's section with the `digest` of each settings file, as an export wrote it."""
FORMAT = 1
"""Rises when an older release would misread a folder. Every earlier format stays readable."""

MOST_DRAFT_TOKENS = MOST_CAPTURED - 1
"""A verify step also runs the token before the drafts."""
SPARE_POSITIONS = 16
"""Rotary positions past the context length, for the padding of a last verify step."""

PAST_NAMES = {
    "key": "past_key_values.%d.key",
    "value": "past_key_values.%d.value",
    "conv": "past.%d.conv",
    "recurrent": "past.%d.recurrent",
}
PRESENT_NAMES = {kind: f"present.%d.{kind}" for kind in PAST_NAMES}
INDEX_NAMES = ("past_key_values.%d.index_key", "present.%d.index_key")
"""An indexer's raw keys, for which onnxruntime-genai has no name."""
UPDATE_NAMES = {
    "conv": "state_update.%d.conv_value",
    "recurrent": "state_update.%d.recurrent_capsule",
}
VERIFY_LOGITS = "verify_logits"
ROTARY_TABLES = ("rotary.cos", "rotary.sin")
LAYER_OUTPUT = "layers.%d.output"
"""The residual after a layer, with its streams side by side, which drafters read."""

HEAD_FILES = {"mtp": ("mtp.onnx",), "dflash": ("dflash.context.onnx", "dflash.onnx")}
"""The graphs of the drafters that read the target's hidden states."""
CACHE_NAME = "cache.%d"
BLOCK_TOKENS = "ortgdn.block_tokens"
"""The key of a DFlash graph's block size among its metadata."""

TOWER_FILE, EMBEDDING_FILE = "vision.onnx", "embedding.onnx"
TOWER_INPUTS, TOWER_OUTPUT = ("pixel_values", "image_grid_thw"), "image_features"
EMBEDS_NAME = "inputs_embeds"
TOWER_SETTINGS = "tower"
"""The manifest's key for them, if the export has a vision tower."""


def cuda_options(ops: str) -> dict[str, str]:
    """For `genai_config.json`. Without the mixer, nodes that copy from the host mask padding."""
    return {"enable_cuda_graph": str(int(ops == "mixer"))}


def digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@dataclass(frozen=True)
class ModelFolder:
    """A decoder in onnxruntime-genai's layout, from `ortgdn export` or another builder."""

    path: Path
    model: Path
    layers: int
    head_size: int
    vocab_size: int
    context_length: int
    stop_tokens: tuple[int, ...]
    provider: Device
    """The device that its config names."""
    device: Device | None = None
    """The device that `ortgdn export` made the folder for; None if it is another builder's."""
    ops: str | None = None
    draft_tokens: int = 0
    embedding: Path | None = None
    """The model that embeds the tokens, for a decoder that takes `inputs_embeds`."""
    tower: Path | None = None

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> "ModelFolder":
        """`path` is the folder, or an ONNX file in it, which then stands in for its decoder."""
        path = Path(path)
        if path.suffix == ".onnx" and not path.is_dir():
            return cls._around(path)
        mend(path if path.is_dir() else path.parent)
        if path.is_file():
            refuse_gguf(path)
            path = path.parent
        if not (path / GENAI_CONFIG).is_file():
            refuse_gguf(path)
            raise OrtgdnError(
                f"{path} is not an exported model (it has no {GENAI_CONFIG})"
                f"{hint_of_leftovers(path)}: make one with `ortgdn export`"
            )
        model = Settings.read(path / GENAI_CONFIG).section("model")
        decoder = model.section("decoder")
        file, parts = file_named(decoder, "filename", MODEL_FILE), ("embedding", "vision")
        embedding, tower = (
            file_named(part, "filename") if "filename" in part else None
            for part in map(model.section, parts)
        )
        providers = providers_of(decoder.section("session_options"))
        folder = cls(
            path=path,
            model=file,
            layers=decoder.integer("num_hidden_layers", most=1024),
            head_size=decoder.integer("head_size"),
            vocab_size=model.integer("vocab_size"),
            context_length=model.integer("context_length"),
            stop_tokens=tuple(model.integers("eos_token_id")),
            provider="cuda" if any("cuda" in map(str.lower, each) for each in providers) else "cpu",
            embedding=embedding,
            tower=tower,
        )
        if not (path / MANIFEST).exists():
            return folder
        manifest = Settings.read(path / MANIFEST)
        if manifest.integer("format") > FORMAT:
            raise OrtgdnError(f"{path} comes from a newer release of ortgdn: upgrade to read it")
        device: Device = "cuda" if manifest.choice("device", "cpu", "cuda") == "cuda" else "cpu"
        drafts = min(max(manifest.integers("draft_tokens"), default=0), MOST_DRAFT_TOKENS)
        tower = path / TOWER_FILE if TOWER_SETTINGS in manifest else tower
        return dataclasses.replace(
            folder, device=device, ops=manifest.text("ops"), draft_tokens=drafts, tower=tower
        )

    @classmethod
    def _around(cls, file: Path) -> "ModelFolder":
        mend(file.parent)
        if not file.is_file():
            raise OrtgdnError(f"{file} is not a file")
        if not (file.parent / GENAI_CONFIG).is_file():
            raise OrtgdnError(
                f"{file} has no {GENAI_CONFIG} beside it, and text needs that and a tokenizer. "
                "If its source has them, fuse that whole folder: `ortgdn fuse IN_DIR OUT_DIR`. "
                "Otherwise name the checkpoint, or run the file in your own InferenceSession"
            )
        return dataclasses.replace(cls.open(file.parent), model=file)

    def absolute(self) -> "ModelFolder":
        """For a file that is read later, perhaps from another working directory."""
        paths: dict[str, Any] = vars(self)
        paths = {name: x.absolute() for name, x in paths.items() if isinstance(x, Path)}
        return dataclasses.replace(self, **paths)


def file_named(section: Settings, key: str, default: str | None = None) -> Path:
    """The file that a folder's config names, which may lie in a subfolder."""
    name = Path(section.text(key, default))
    if name.anchor or ".." in name.parts:
        raise section.invalid(key, "the name of a file in the folder")
    return section.file.parent / name


def providers_of(session: Settings) -> list[dict[str, Any]]:
    """The entries of a model's `session_options`, each of which names a provider."""
    providers = session.values.get("provider_options") or []
    if not isinstance(providers, list) or not all(isinstance(each, dict) for each in providers):
        raise session.invalid("provider_options", "a list of objects")
    return providers
