"""Writing a fused model together with the rest of its folder."""

import filecmp
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import onnx_ir as ir

from ortgdn import modelfile
from ortgdn.atomic import publish, staging_for
from ortgdn.errors import OrtgdnError
from ortgdn.folder import GENAI_CONFIG, MANIFEST, MODEL_FILE
from ortgdn.fusions import sidecars
from ortgdn.fusions.gated_delta_mixer.region import is_depthwise_conv
from ortgdn.fusions.layer.mixer import is_mixer
from ortgdn.graph.flow import Flow, nested
from ortgdn.jsonfile import Settings
from ortgdn.untrusted import belongs_to

_OF_A_MODEL = ("*.safetensors", "*config.json", "tokenizer*", "chat_template*", MANIFEST)


def find_decoder(source: Path) -> Path:
    """The model to fuse: the file `source`, or the decoder among the models in that folder."""
    if not source.is_dir():
        return modelfile.locate(source)
    if named := _named_decoder(source):
        return modelfile.locate(named)
    models = [file for file in _files(source) if file.suffix == ".onnx"]
    if len(models) > 1 and source / MODEL_FILE not in models:
        models = [file for file in models if _has_layers(modelfile.load(file))] or models
        if len(models) > 1:
            names = ", ".join(str(file.relative_to(source)) for file in models)
            raise OrtgdnError(f"{source} holds {names}: name the model file")
    return models[0] if len(models) == 1 else modelfile.locate(source)


def _named_decoder(folder: Path) -> Path | None:
    if not (folder / GENAI_CONFIG).is_file():
        return None
    decoder = Settings.read(folder / GENAI_CONFIG).section("model").section("decoder")
    name = Path(decoder.text("filename", MODEL_FILE))
    if name.is_absolute() or ".." in name.parts:
        raise decoder.invalid("filename", "the name of a file in the folder")
    return folder / name


def _has_layers(model: ir.Model) -> bool:
    graphs = [model.graph, *(function.graph for function in model.functions.values())]
    return any(
        is_mixer(node) or is_depthwise_conv(node, flow)
        for flow in map(Flow, graphs)
        for node in nested(flow.main)
    )


def _files(folder: Path, skip: Path | None = None) -> Iterator[Path]:
    """Files and links at any depth, but for hidden ones and those under `skip`."""
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or (skip and entry.resolve() == skip.resolve()):
            continue
        if entry.is_symlink() or entry.is_file():
            yield entry
        elif entry.is_dir():
            yield from _files(entry, skip)


def _model_files(folder: Path) -> set[Path]:
    """The files that tell which model a folder holds."""
    return {file for pattern in _OF_A_MODEL for file in folder.glob(pattern)}


class Destination:
    """Where the fused `decoder` of `source` goes, and which other files go with it.

    Making one refuses a `target` that cannot take them.
    """

    def __init__(self, source: Path, decoder: Path, model: ir.Model, target: Path) -> None:
        self._source = source
        self._copies: list[Path] = []
        in_place = target.exists() and target.samefile(source)
        self.model_file = decoder if in_place else modelfile.destination(target)
        self._folder = source if in_place and source.is_dir() else self.model_file.parent
        self._home: Path | None = None
        """The folder whose `genai_config.json` and `ortgdn.json` describe the model."""
        if source.is_dir() and self.model_file != target and not in_place:
            self._home = source
            self._copies = self._other_files(decoder, model)
            if _named_decoder(source) or any(file.suffix == ".onnx" for file in self._copies):
                self.model_file = target / decoder.relative_to(source)
            self._refuse_another_model()
        elif _named_decoder(self._folder) == self.model_file:
            self._home = self._folder
            self._refuse_another_decoder(decoder.parent)

    def _other_files(self, decoder: Path, model: ir.Model) -> list[Path]:
        """All but the decoder, and but those of its data files that no other model reads."""
        own = modelfile.data_files(model)
        return [
            file.relative_to(self._source)
            for file in _files(self._source, skip=self._folder)
            if file != decoder
            and (file.resolve() not in own or modelfile.is_read_by_another(file, decoder))
        ]

    def _refuse_another_model(self) -> None:
        """Files may be there from an earlier run, but not differ from the source's."""
        there = _model_files(self._folder)
        there |= {self._folder / name for name in self._copies if (self._folder / name).is_file()}
        for file in sorted(there):
            self._require_same(file, self._source / file.relative_to(self._folder))

    def _refuse_another_decoder(self, origin: Path) -> None:
        """A lone file may replace a folder's decoder, unless the files around the two differ."""
        for file in sorted(_model_files(self._folder)):
            if (origin / file.name).is_file():
                self._require_same(file, origin / file.name)

    def _require_same(self, file: Path, ours: Path) -> None:
        if not ours.is_file() or not (
            ours.samefile(file)
            or sidecars.is_written_by_us(file)
            or filecmp.cmp(ours, file, shallow=False)
        ):
            raise OrtgdnError(
                f"{self._folder} holds another model's {file.name}: write to a new folder"
            )

    def write(self, model: ir.Model) -> list[str]:
        """Replace all the files or none. Returns notes for the user."""
        folder, place = self._folder, self.model_file.parent.relative_to(self._folder)
        try:
            with staging_for(folder) as staging:
                (staging / place).mkdir(parents=True, exist_ok=True)
                for name in self._copies:
                    self._copy(name, staging)
                notes = sidecars.update(self._home, model, staging) if self._home else []
                others = [folder / file.relative_to(staging) for file in _files(staging)]
                files, _ = modelfile.stage(model, self.model_file, staging / place)
                root = Path(os.path.commonpath([file.parent for file in (*others, *files)]))
                publish(staging / root.relative_to(folder), [*others, *files])
        except OSError as error:
            problem = f"cannot write {self.model_file} ({error}); nothing was changed"
            raise OrtgdnError(problem) from error
        return notes

    def _copy(self, name: Path, staging: Path) -> None:
        file = self._source / name
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        if file.is_file() and belongs_to(file, self._source):
            shutil.copyfile(file, staging / name)
        else:  # what a link leads to outside the folder is not the model's to give away
            (staging / name).symlink_to(os.path.realpath(file))
