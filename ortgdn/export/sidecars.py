"""The files beside the model: tokenizer, chat template, configuration and library."""

import dataclasses
import shutil
from pathlib import Path
from typing import Any

from ortgdn import generation_settings
from ortgdn.export import genai_config
from ortgdn.export.checkpoint.shards import member
from ortgdn.export.checkpoint.texts import COMPAT_FOLDER, TEMPLATE_FILES, TOKENIZER_FILES
from ortgdn.export.families.family import Family
from ortgdn.export.options import ExportOptions
from ortgdn.export.source import CheckpointFolders
from ortgdn.export.stopping import pad_token, stop_tokens
from ortgdn.folder import (
    FORMAT,
    GENAI_CONFIG,
    GENAI_PROCESSOR,
    GENERATION_CONFIG,
    MANIFEST,
    TOWER_SETTINGS,
)
from ortgdn.jsonfile import Settings, read_text, write_json
from ortgdn.library import library_path
from ortgdn.tokenizer import Tokenizer
from ortgdn.tokenizer.files import TOKENIZER_CONFIG, TOKENIZER_FILE, has_tokenizer
from ortgdn.tokenizer.template import read_templates
from ortgdn.version import __version__
from ortgdn.vision.settings import VisionSettings

COPIED_FILES = (*TOKENIZER_FILES, *TEMPLATE_FILES, GENERATION_CONFIG)
_CLASS_OF_THE_FILE = "PreTrainedTokenizerFast"
"""With it, every reader takes `tokenizer.json` as it is. onnxruntime-genai refuses Qwen3.5's."""


def write_sidecars(
    source: CheckpointFolders,
    folder: Path,
    family: Family,
    options: ExportOptions,
    vision: VisionSettings | None = None,
) -> Tokenizer | None:
    tokenizer = _write_tokenizer(source, folder, family)
    homes = [home for home in source.folders if (home / GENERATION_CONFIG).exists()]
    generations = [Settings.read(member(home, GENERATION_CONFIG)) for home in homes]
    if homes:
        _copy(homes[0], GENERATION_CONFIG, folder)
    # onnxruntime-genai loads no library from outside the model's folder.
    library = Path(library_path())
    shutil.copyfile(library, folder / library.name)

    configs, vocab_size = [*generations, family.text, family.whole], family.config.vocab_size
    stops = stop_tokens(configs, tokenizer, vocab_size, family.notes)
    tokens: dict[str, Any] = {"pad_token_id": pad_token(configs, tokenizer, vocab_size, stops)}
    if stops:
        tokens["eos_token_id"] = stops
    genai = genai_config.for_text(family.config, options, tokens, library.name)
    # Without a file for them, transformers takes these settings from the model's.
    generation = next(iter(generations), family.whole.with_defaults(family.text.values))
    genai["search"] |= generation_settings.for_genai(generation)
    family.notes += generation_settings.notes_on(generation)
    if vision and options.genai_images:
        genai_config.add_images(genai, family, vision)
        write_json(folder / GENAI_PROCESSOR, genai_config.processor(vision))
    write_json(folder / GENAI_CONFIG, genai)
    manifest = {"format": FORMAT, "release": __version__, **dataclasses.asdict(options)}
    if vision:
        manifest[TOWER_SETTINGS] = dataclasses.asdict(vision)
    write_json(folder / MANIFEST, manifest)
    return tokenizer


def _write_tokenizer(source: CheckpointFolders, folder: Path, family: Family) -> Tokenizer | None:
    """As transformers would use it, so that readers of `tokenizer.json` alone get its tokens."""
    places = ((root, inside) for root in source.folders for inside in ("", COMPAT_FOLDER))
    root, inside = next((p for p in places if has_tokenizer(Path(*p))), (source.base, ""))
    home = root / inside
    for name in TOKENIZER_FILES:
        _copy(root, name, folder, inside)
    for name in TEMPLATE_FILES:  # each over the one before
        if inside or not read_templates(
            root, Settings.read(root / TOKENIZER_CONFIG, optional=True)
        ):
            _copy(root, name, folder, COMPAT_FOLDER)
        _copy(root, name, folder)
        if source.adapter and source.adapter != root:
            _copy(source.adapter, name, folder)
    if not has_tokenizer(home):
        family.notes.append(f"the checkpoint has no {TOKENIZER_FILE}, which generating text needs")
        return None
    if inside:
        family.notes.append(f"took the tokenizer from {inside}/, and ran none of the model's code")
    # Errors name the user's own files. No class overrules one that was converted to stand alone.
    definition = Tokenizer(home, None if inside else family.model_type).definition
    family.notes += definition.notes
    if (
        last := max(definition.backend.get_vocab().values(), default=0)
    ) >= family.config.vocab_size:
        family.notes.append(
            f"the tokenizer has ids up to {last}, but the model only {family.config.vocab_size} "
            "tokens: a prompt with a later one is refused"
        )
    if not definition.as_saved:
        definition.backend.save(str(folder / TOKENIZER_FILE), pretty=False)
    values = definition.settings.whole() | definition.named_tokens
    write_json(folder / TOKENIZER_CONFIG, values | {"tokenizer_class": _CLASS_OF_THE_FILE})
    return Tokenizer(folder)


def _copy(home: Path, name: str, folder: Path, inside: str = "") -> None:
    if (home / inside / name).exists():
        (folder / name).parent.mkdir(exist_ok=True)
        # Other readers take only plain UTF-8.
        (folder / name).write_bytes(read_text(member(home, str(Path(inside, name)))).encode())
