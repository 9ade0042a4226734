"""Reading ONNX files that nobody vouches for."""

import functools
import os
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx.external_data_helper import uses_external_data

from ortgdn.atomic import hint_of_leftovers, mend
from ortgdn.errors import OrtgdnError
from ortgdn.folder import MODEL_FILE
from ortgdn.graph.limits import check_limits
from ortgdn.modelfile.origin import ORIGIN, Origin, Version, require_version, version_of
from ortgdn.modelfile.sharing import PROTOBUF_LIMIT, entry
from ortgdn.modelfile.tensors import external, tensor_slots
from ortgdn.untrusted import belongs_to, refuse_gguf, refuse_lfs_pointer


def locate(path: str | os.PathLike[str]) -> Path:
    """The model file that `path` means: itself, or a folder's `model.onnx` or only model."""
    path = Path(path)
    mend(path if path.is_dir() else path.parent)
    if not path.is_dir():
        if not path.is_file():
            hint = hint_of_leftovers(path.parent)
            raise OrtgdnError(f"{path} is not a file{hint}: give an .onnx file or its folder")
        refuse_gguf(path)
        return path
    found = sorted(file for file in path.glob("*.onnx") if file.is_file())
    if path / MODEL_FILE in found:
        return path / MODEL_FILE
    if not found:
        refuse_gguf(path)
    if len(found) != 1:
        names = ", ".join(file.name for file in found) or f"no .onnx file{hint_of_leftovers(path)}"
        raise OrtgdnError(f"{path} holds {names}: name the model file")
    return found[0]


def load(path: str | os.PathLike[str]) -> ir.Model:
    """Read a model from a file or its folder. External weights are checked and stay on disk."""
    file = locate(path)
    version = version_of(file)
    proto = _parse(file)
    check_limits(proto)
    try:
        model = ir.serde.deserialize_model(proto)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise OrtgdnError(f"{file} is not a valid ONNX model ({cause}): export it again") from error
    data_file = functools.cache(functools.partial(_data_file, file))
    needs = set()
    versions: dict[Path, Version] = {}
    for tensor, replace in tensor_slots(model):
        if tensor.dtype == ir.DataType.UNDEFINED:
            raise OrtgdnError(f"{file} gives {tensor.name} no type: export the model again")
        if isinstance(tensor, ir.ExternalTensor):
            data, offset = data_file(str(tensor.location)), tensor.offset or 0
            if offset < 0 or tensor.length not in (None, tensor.nbytes):
                raise OrtgdnError(
                    f"{file} gives {tensor.name} a place in {data.name} that does not fit its "
                    "shape: export the model again"
                )
            _, size, _ = versions.setdefault(data, version_of(data))
            if offset + tensor.nbytes > size:
                raise OrtgdnError(f"{data} ends before tensor {tensor.name}: download it again")
            replace(external(tensor, data, offset))
            needs |= {data, entry(file.parent / tensor.location)}
    require_version(file, version)  # a model is replaced before its data is
    model.meta[ORIGIN] = Origin(entry(file), frozenset({file.resolve(), *needs}), versions)
    return model


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """A model that a caller holds in memory, within the limits that `load` sets."""
    check_limits(proto)
    if any(map(uses_external_data, proto.graph.initializer)):
        raise OrtgdnError("the model's external data is not loaded: pass the model's path")
    return ir.serde.deserialize_model(proto)


def _parse(file: Path) -> onnx.ModelProto:
    size = file.stat().st_size
    if size == 0:
        raise OrtgdnError(f"{file} is empty: download or export it again")
    if size >= PROTOBUF_LIMIT:
        raise OrtgdnError(f"{file} is over 2 GiB, so it is no ONNX file: give the .onnx file")
    refuse_lfs_pointer(file)
    damaged = OrtgdnError(f"{file} is truncated or not an ONNX model: download or export it again")
    try:
        proto = onnx.load_model_from_string(file.read_bytes())
    except DecodeError as error:
        raise damaged from error
    if not proto.graph.output or not proto.opset_import:
        raise damaged
    return proto


def _data_file(model_file: Path, location: str) -> Path:
    """The real file behind an external-data location, which may not leave the model's folder."""
    outside = OrtgdnError(
        f"{model_file} keeps weights in {location!r}, outside its folder: "
        "use a copy whose data lies beside it"
    )
    if "\0" in location or Path(location).anchor or ".." in Path(location).parts:
        raise outside
    data = Path(os.path.realpath(model_file.parent / location))
    if not belongs_to(data, model_file.parent):
        raise outside
    if not data.is_file():
        raise OrtgdnError(f"{model_file} needs its data file {location!r}: put it beside the model")
    refuse_lfs_pointer(data)
    return data
