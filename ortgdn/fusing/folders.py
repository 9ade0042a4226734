"""Finding the decoder among a folder's models."""

from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from ortgdn import modelfile
from ortgdn.atomic import mend
from ortgdn.errors import OrtgdnError
from ortgdn.folder import GENAI_CONFIG, MODEL_FILE, file_named
from ortgdn.fusions.gated_delta_mixer.region import is_depthwise_conv
from ortgdn.fusions.layer.mixer import is_mixer
from ortgdn.graph.flow import Flow, nested
from ortgdn.jsonfile import Settings
from ortgdn.modelfile.reading import locate


def find_decoder(source: Path) -> Path:
    """The model to fuse: the file `source`, or the decoder among the models in that folder."""
    if not source.is_dir():
        return locate(source)
    mend(source)
    if named := named_decoder(source):
        return locate(named)
    models = [file for file in files_of(source) if file.suffix == ".onnx"]
    if not models and any(source.glob("*.safetensors")):
        raise OrtgdnError(
            f"{source} is a checkpoint, and holds no ONNX model: "
            f"`ortgdn export {source} DIR` makes a fused one"
        )
    if len(models) > 1 and source / MODEL_FILE not in models:
        models = [file for file in models if _has_layers(modelfile.load(file))] or models
        if len(models) > 1:
            names = ", ".join(str(file.relative_to(source)) for file in models)
            raise OrtgdnError(f"{source} holds {names}: name the model file")
    return models[0] if len(models) == 1 else locate(source)


def named_decoder(folder: Path) -> Path | None:
    if not (folder / GENAI_CONFIG).is_file():
        return None
    decoder = Settings.read(folder / GENAI_CONFIG).section("model").section("decoder")
    return file_named(decoder, "filename", MODEL_FILE)


def _has_layers(model: ir.Model) -> bool:
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return any(
        is_mixer(node) or is_depthwise_conv(node, flow)
        for flow in map(Flow, graphs)
        for node in nested(flow.main)
    )


def files_of(folder: Path, skip: Path | None = None) -> Iterator[Path]:
    """Files and links at any depth, but for hidden ones and those under `skip`."""
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or (skip and entry.resolve() == skip.resolve()):
            continue
        if entry.is_symlink() or entry.is_file():
            yield entry
        elif entry.is_dir():
            yield from files_of(entry, skip)
