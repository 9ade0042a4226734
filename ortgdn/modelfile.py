"""Reading ONNX files that nobody vouches for, and writing them without risk to what is there."""

import functools
import itertools
import mmap
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx.external_data_helper import uses_external_data

from ortgdn.atomic import publish, staging_for
from ortgdn.errors import OrtgdnError
from ortgdn.graph.limits import check_limits
from ortgdn.untrusted import belongs_to, refuse_lfs_pointer

_PROTOBUF_LIMIT = 2**31
_INLINE_MODEL_BYTES = 2**30
_INLINE_TENSOR_BYTES = 1024
_FIRST_BYTE = b"\x08"
"""Of every ONNX file: the tag of `ir_version`."""
_PAGE = 4096
_SOURCE = "ortgdn.source"

_Slot = tuple[ir.TensorProtocol, Callable[[ir.TensorProtocol], None]]


@dataclass(frozen=True)
class _Source:
    """Where a model was read from."""

    model: Path
    needs: frozenset[Path]
    """The files and links without which `model` would not load."""


def _entry(path: Path) -> Path:
    """What replacing `path` would replace: a link there is not followed."""
    return path.parent.resolve() / path.name


def locate(path: str | os.PathLike[str]) -> Path:
    """The model file that `path` means: itself, or a folder's `model.onnx` or only model."""
    path = Path(path)
    if not path.is_dir():
        if not path.is_file():
            raise OrtgdnError(f"{path} is not a file: give an .onnx file or its folder")
        return path
    found = sorted(file for file in path.glob("*.onnx") if file.is_file())
    if path / "model.onnx" in found:
        return path / "model.onnx"
    if len(found) != 1:
        names = ", ".join(file.name for file in found) or "no .onnx file"
        raise OrtgdnError(f"{path} holds {names}: name the model file")
    return found[0]


def load(path: str | os.PathLike[str]) -> ir.Model:
    """Read a model from a file or its folder. External weights are checked and stay on disk."""
    file = locate(path)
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
    for tensor, replace in _tensor_slots(model):
        if tensor.dtype == ir.DataType.UNDEFINED:
            raise OrtgdnError(f"{file} gives {tensor.name} no type: export the model again")
        if isinstance(tensor, ir.ExternalTensor):
            data, offset = data_file(str(tensor.location)), tensor.offset or 0
            if offset < 0 or tensor.length not in (None, tensor.nbytes):
                raise OrtgdnError(
                    f"{file} gives {tensor.name} a place in {data.name} that does not fit its "
                    "shape: export the model again"
                )
            if offset + tensor.nbytes > data.stat().st_size:
                raise OrtgdnError(f"{data} ends before tensor {tensor.name}: download it again")
            replace(_external(tensor, data, offset))
            needs |= {data, _entry(file.parent / tensor.location)}
    model.meta[_SOURCE] = _Source(_entry(file), frozenset({file.resolve(), *needs}))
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
    if size >= _PROTOBUF_LIMIT:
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
    if "\0" in location or Path(location).is_absolute() or ".." in Path(location).parts:
        raise outside
    data = Path(os.path.realpath(model_file.parent / location))
    if not belongs_to(data, model_file.parent):
        raise outside
    if not data.is_file():
        raise OrtgdnError(f"{model_file} needs its data file {location!r}: put it beside the model")
    refuse_lfs_pointer(data)
    return data


def _external(tensor: ir.TensorProtocol, location: Path, offset: int) -> ir.ExternalTensor:
    shape = ir.Shape(tensor.shape.numpy())
    return ir.ExternalTensor(
        location, offset, tensor.nbytes, tensor.dtype, shape=shape, name=tensor.name or ""
    )


def _tensor_slots(model: ir.Model) -> Iterator[_Slot]:
    """Each initializer and tensor attribute, with a function that puts another in its place."""

    def set_attribute(node: ir.Node, name: str, tensor: ir.TensorProtocol) -> None:
        node.attributes[name] = ir.AttrTensor(name, tensor)

    for root in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (root, *root.subgraphs()):
            for value in graph.initializers.values():
                if value.const_value is not None:
                    yield value.const_value, functools.partial(setattr, value, "const_value")
            for node in graph:
                for name, attribute in list(node.attributes.items()):
                    if attribute.type == ir.AttributeType.TENSOR and not attribute.is_ref():
                        yield attribute.as_tensor(), functools.partial(set_attribute, node, name)


def destination(path: str | os.PathLike[str]) -> Path:
    """The file that `save` writes for `path`: itself, or a folder's `model.onnx`.

    A new name without a file's ending, such as `fused` or `Qwen3.5-0.8B`, means a folder.
    """
    path = Path(path)
    is_file = not path.is_dir() and (path.exists() or path.suffix[1:].isalpha())
    return path if is_file else path / "model.onnx"


def save(
    model: ir.Model, path: str | os.PathLike[str], *, progress: Callable[[int], None] | None = None
) -> None:
    """Write a model, one tensor at a time, and replace what is at `path` only when all is written.

    Weights go to `<path>.data` unless they are small and all in memory. `progress` is called with
    the size of each tensor written there.
    """
    path = destination(path)
    try:
        with staging_for(path.parent) as staging:
            files, rebind = stage(model, path, staging, progress)
            publish(staging, files)
    except OSError as error:
        raise OrtgdnError(f"cannot write {path} ({error}); nothing was changed") from error
    rebind()


def stage(
    model: ir.Model, path: Path, staging: Path, progress: Callable[[int], None] | None = None
) -> tuple[list[Path], Callable[[], None]]:
    """Write into `staging` the files that are to become `path` and its data.

    Returns their final paths, and a function to call once they are there if `model` is used again:
    it must not go on reading at the old offsets of a data file that was replaced.
    """
    slots = _slots_to_store(model)
    data = _data_path(model, path, slots, staging)
    offsets = []
    if slots:
        with (staging / data.name).open("wb") as stream:
            offsets = [_append(stream, tensor, progress) for tensor, _ in slots]
            _sync(stream)
    with (staging / path.name).open("wb") as stream:
        stream.write(_serialize(model, slots, Path(data.name), offsets))
        _sync(stream)
    overwrites_weights = any(_is_stored_in(tensor, data) for tensor, _ in slots)

    def rebind() -> None:
        for (tensor, replace), offset in zip(slots, offsets, strict=True):
            if overwrites_weights:
                replace(_external(tensor, data.resolve(), offset))

    return [data, path] if slots else [path], rebind


def data_files(model: ir.Model) -> frozenset[Path]:
    """The files and links that a model from `load` was read from."""
    source: _Source = model.meta[_SOURCE]
    return source.needs


def is_read_by_another(data: Path, model_file: Path) -> bool:
    """Whether a model other than `model_file` names `data`, or a link to it from its own folder.

    Such a model lies beside `data` under any name, or in a folder above as an `.onnx` file.
    """
    data = _entry(data)
    beside = [file for file in data.parent.iterdir() if file.is_file()]
    links = [file for file in beside if file.is_symlink() and file.resolve() == data.resolve()]
    above = [file for folder in data.parent.parents for file in folder.glob("*.onnx")]
    for file in {*beside, *above} - {data, *links, _entry(model_file)}:
        is_alias = file.is_symlink() and _entry(file.parent / file.readlink()) == _entry(model_file)
        locations = [os.path.relpath(each, file.parent) for each in (data, *links)]
        if not is_alias and _is_model_that_names(file, locations):
            return True
    return False


def _is_model_that_names(file: Path, locations: list[str]) -> bool:
    if not (file.is_file() and os.access(file, os.R_OK)):
        return False
    if not 0 < file.stat().st_size < _PROTOBUF_LIMIT:
        return False
    with file.open("rb") as stream, mmap.mmap(stream.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content[:1] == _FIRST_BYTE and any(
            content.find(os.fsencode(location)) >= 0 for location in locations
        )


def _slots_to_store(model: ir.Model) -> list[_Slot]:
    slots = [slot for slot in _tensor_slots(model) if slot[0].dtype != ir.DataType.STRING]
    in_memory = not any(isinstance(t, ir.ExternalTensor | ir.LazyTensor) for t, _ in slots)
    if in_memory and sum(tensor.nbytes for tensor, _ in slots) < _INLINE_MODEL_BYTES:
        return []
    weights = {id(value.const_value) for g in model.graphs() for value in g.initializers.values()}
    return [
        (tensor, replace)
        for tensor, replace in slots
        if isinstance(tensor, ir.ExternalTensor)
        or (id(tensor) in weights and tensor.nbytes >= _INLINE_TENSOR_BYTES)
    ]


def _is_stored_in(tensor: ir.TensorProtocol, file: Path) -> bool:
    return isinstance(tensor, ir.ExternalTensor) and file.exists() and file.samefile(tensor.path)


def _data_path(model: ir.Model, path: Path, slots: list[_Slot], staging: Path) -> Path:
    """`<path>.data`, or a numbered name if another model needs that file."""
    source = model.meta.get(_SOURCE)
    needed: set[Path] = set()
    if source is None:
        needed = {Path(t.path).resolve() for t, _ in slots if isinstance(t, ir.ExternalTensor)}
    elif source.model != _entry(path):
        needed = {source.model, *source.needs}
    if _entry(path) in needed:
        raise OrtgdnError(f"{path} is part of the model that was read: write to another name")
    numbers = itertools.chain([""], (f".{number}" for number in itertools.count(1)))
    names = (path.with_name(f"{path.name}{number}.data") for number in numbers)
    return next(
        name
        for name in names
        if _entry(name) not in needed
        and not os.path.lexists(staging / name.name)
        and not (name.exists() and is_read_by_another(name, path))
    )


def _append(
    stream: BinaryIO, tensor: ir.TensorProtocol, progress: Callable[[int], None] | None
) -> int:
    alignment = _PAGE if tensor.nbytes >= 16 * _PAGE else 64  # the runtime maps weights from disk
    stream.write(bytes(-stream.tell() % alignment))
    offset = stream.tell()
    if isinstance(tensor, ir.ExternalTensor | ir.LazyTensor | ir.Tensor):
        tensor.tofile(stream)
    else:
        stream.write(tensor.tobytes())
    if stream.tell() - offset != tensor.nbytes:
        raise OrtgdnError(f"the data of tensor {tensor.name} does not fit its shape")
    if progress:
        progress(tensor.nbytes)
    return offset


def _sync(stream: BinaryIO) -> None:
    stream.flush()
    os.fsync(stream.fileno())


def _serialize(model: ir.Model, slots: list[_Slot], location: Path, offsets: list[int]) -> bytes:
    try:
        for (tensor, replace), offset in zip(slots, offsets, strict=True):
            replace(_external(tensor, location, offset))
        return bytes(ir.serde.serialize_model(model).SerializeToString())
    finally:
        for tensor, replace in slots:
            replace(tensor)
