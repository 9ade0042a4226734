"""Writing a fused model together with the rest of its folder."""

import filecmp
import os
import shutil
from pathlib import Path

import onnx_ir as ir

from ortgdn.atomic import mend, publish, restrict, staging_for
from ortgdn.errors import OrtgdnError
from ortgdn.folder import GENAI_CONFIG, MANIFEST
from ortgdn.fusing import sidecars
from ortgdn.fusing.folders import files_of, named_decoder
from ortgdn.fusing.trial import require_no_worse
from ortgdn.modelfile.origin import data_files
from ortgdn.modelfile.sharing import is_read_by_another
from ortgdn.modelfile.writing import destination, stage
from ortgdn.runtime import Device
from ortgdn.untrusted import belongs_to

_OF_A_MODEL = ("*.safetensors", "*config.json", "tokenizer*", "chat_template*", MANIFEST)


def _model_files(folder: Path) -> set[Path]:
    """The files that tell which model a folder holds."""
    files = (file for pattern in _OF_A_MODEL for file in folder.glob(pattern))
    return {file for file in files if file.suffix != ".bak"}


class Destination:
    """Where the fused `decoder` of `source` goes, and which other files go with it.

    Making one refuses a `target` that cannot take them.
    """

    def __init__(self, source: Path, decoder: Path, model: ir.Model, target: Path) -> None:
        self._source = source
        self._copies: list[Path] = []
        in_place = target.exists() and target.samefile(source)
        self.model_file = decoder if in_place else destination(target)
        self._folder = source if in_place and source.is_dir() else self.model_file.parent
        mend(self._folder)
        self._home: Path | None = None
        """The folder whose `genai_config.json` and `ortgdn.json` describe the model."""
        if source.is_dir() and self.model_file != target and not in_place:
            self._home = source
            self._copies = self._other_files(decoder, model)
            if named_decoder(source) or any(file.suffix == ".onnx" for file in self._copies):
                self.model_file = target / decoder.relative_to(source)
            self._refuse_another_model()
        elif named_decoder(self._folder) == self.model_file:
            self._home = self._folder
            self._refuse_another_decoder(decoder.parent)

    def _other_files(self, decoder: Path, model: ir.Model) -> list[Path]:
        """All but the decoder, and but those of its data files that no other model reads."""
        own = data_files(model)
        return [
            file.relative_to(self._source)
            for file in files_of(self._source, skip=self._folder)
            if file != decoder and (file.resolve() not in own or is_read_by_another(file, decoder))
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

    def write(self, model: ir.Model, device: Device) -> list[str]:
        """Replace all the files or none. Returns notes for the user."""
        folder, place = self._folder, self.model_file.parent.relative_to(self._folder)
        try:
            with staging_for(folder) as staging:
                (staging / place).mkdir(parents=True, exist_ok=True)
                for name in self._copies:
                    self._copy(name, staging)
                notes = sidecars.update(self._home, model, staging) if self._home else []
                names = [file.relative_to(staging) for file in files_of(staging)]
                files, _ = stage(model, self.model_file, staging / place)
                names += [place / file.name for file in files]
                if self.model_file.is_file():
                    require_no_worse(staging / names[-1], self.model_file, device)
                notes += publish(staging, folder, names, back_up=self._edited(staging))
        except OSError as error:
            problem = f"cannot write {self.model_file} ({error}); nothing was changed"
            raise OrtgdnError(problem) from error
        return notes

    def _edited(self, staging: Path) -> list[Path]:
        """The target's own configuration, if another is about to replace it."""
        old, new = self._folder / GENAI_CONFIG, staging / GENAI_CONFIG
        replaced = self._home != self._folder and old.is_file() and new.is_file()
        return [Path(GENAI_CONFIG)] if replaced and old.read_bytes() != new.read_bytes() else []

    def _copy(self, name: Path, staging: Path) -> None:
        file = self._source / name
        (staging / name).parent.mkdir(parents=True, exist_ok=True)
        if file.is_file() and belongs_to(file, self._source):
            shutil.copyfile(file, staging / name)
            restrict(staging / name, [file])
        else:  # what a link leads to outside the folder is not the model's to give away
            (staging / name).symlink_to(os.path.realpath(file))
