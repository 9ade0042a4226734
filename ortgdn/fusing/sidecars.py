"""Keeping `genai_config.json` and `ortgdn.json` true of a model that was fused."""

import shutil
from pathlib import Path

import onnx_ir as ir

from ortgdn.folder import GENAI_CONFIG, LIBRARY_OPTION, MANIFEST, cuda_options, providers_of
from ortgdn.fusions.layer.mixer import has_mixer
from ortgdn.jsonfile import Settings, write_json
from ortgdn.library import CPU_ONLY, FILE_NAME, library_path


def update(home: Path, model: ir.Model, staging: Path) -> list[str]:
    """Write to `staging` the files of `home` that must change for `model`. Returns notes."""
    ops = "mixer" if has_mixer(model) else "contrib"
    if is_ours := (home / MANIFEST).is_file():
        write_json(staging / MANIFEST, Settings.read(home / MANIFEST).whole() | {"ops": ops})
    if not (home / GENAI_CONFIG).is_file():
        return []
    config = Settings.read(home / GENAI_CONFIG)
    decoder = config.section("model").section("decoder")
    session = decoder.section("session_options")
    providers = providers_of(session)
    library = Path(library_path())
    if others := {name.lower() for entry in providers for name in entry} - {"cpu", "cuda"}:
        return [f"{GENAI_CONFIG} is as it was: the library has no kernels for {min(others)}"]
    if not is_our_library(loaded := session.text(LIBRARY_OPTION, library.name)):
        return [f"{GENAI_CONFIG} is as it was: it loads {loaded}, and has room for one library"]

    parts = config.values.get("model", {})
    for name, part in parts.items():
        # Other models would inherit the decoder's options, and may not load beside the library.
        if name != "decoder" and isinstance(part, dict) and "filename" in part:
            inherited = {
                k: v for k, v in session.values.items() if k not in (LIBRARY_OPTION, CPU_ONLY)
            }
            part.setdefault("session_options", inherited)
    cuda = [value for entry in providers for key, value in entry.items() if key.lower() == "cuda"]
    if is_ours and cuda and isinstance(cuda[0], dict):
        cuda[0] |= cuda_options(ops)
    options = session.whole() | {LIBRARY_OPTION: library.name} | ({} if cuda else {CPU_ONLY: "1"})
    parts["decoder"] = decoder.whole() | {"session_options": options}
    write_json(staging / GENAI_CONFIG, config.whole() | {"model": parts})
    # onnxruntime-genai loads no library from outside the model's folder.
    (staging / library.name).unlink(missing_ok=True)
    shutil.copyfile(library, staging / library.name)
    return []


def is_our_library(name: str) -> bool:
    """On any system."""
    return Path(name).stem in (Path(FILE_NAME).stem, Path(library_path()).stem)


def is_written_by_us(file: Path) -> bool:
    """Whether `update` or the exporter wrote the file, so that it may differ from its source."""
    if file.name == GENAI_CONFIG:
        decoder = Settings.read(file).section("model").section("decoder")
        return is_our_library(decoder.section("session_options").text(LIBRARY_OPTION, ""))
    return file.name == MANIFEST or is_our_library(file.name)
