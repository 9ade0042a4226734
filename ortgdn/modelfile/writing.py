"""Writing a model without risk to what is there."""

import itertools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

import onnx_ir as ir

from ortgdn.atomic import publish, restrict, staging_for, sync
from ortgdn.errors import OrtgdnError
from ortgdn.folder import MODEL_FILE
from ortgdn.modelfile.origin import ORIGIN, Origin, require_weights_as_loaded, version_of
from ortgdn.modelfile.sharing import entry, is_among, is_data_of_only
from ortgdn.modelfile.tensors import Slot, external, tensor_slots, unmap

_INLINE_MODEL_BYTES = 2**30
_INLINE_TENSOR_BYTES = 1024
_PAGE = 4096


def destination(path: str | os.PathLike[str]) -> Path:
    """The file that `save` writes for `path`: itself, or a folder's `model.onnx`.

    A new name without a file's ending, such as `fused` or `Qwen3.5-0.8B`, means a folder.
    """
    path = Path(path)
    is_file = not path.is_dir() and (path.exists() or path.suffix[1:].isalpha())
    return path if is_file else path / MODEL_FILE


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
            publish(staging, path.parent, [Path(file.name) for file in files])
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
    origin = model.meta.get(ORIGIN)
    files = [data, path] if slots else [path]
    for file in files:  # a new name must not make private weights public
        (staging / file.name).touch()
        restrict(staging / file.name, [*(origin.needs if origin else ()), path, _data_name(path)])
    offsets = []
    if slots:
        with (staging / data.name).open("wb") as stream:
            offsets = [_append(stream, tensor, progress) for tensor, _ in slots]
            sync(stream)
    with (staging / path.name).open("wb") as stream:
        stream.write(_serialize(model, slots, Path(data.name), offsets))
        sync(stream)
    if any(_is_read_late(tensor) for tensor, _ in slots):
        require_weights_as_loaded(model)
    if sys.platform == "win32":
        unmap(data)
    overwrites_weights = any(_is_stored_in(tensor, data) for tensor, _ in slots)
    overwrites_weights |= bool(slots and origin and entry(data) in origin.versions)

    def rebind() -> None:
        if overwrites_weights:
            real = data.resolve()
            for (tensor, replace), offset in zip(slots, offsets, strict=True):
                replace(external(tensor, real, offset))
            needs = frozenset({path.resolve(), real})
            model.meta[ORIGIN] = Origin(entry(path), needs, {real: version_of(real)})

    return files, rebind


def _slots_to_store(model: ir.Model) -> list[Slot]:
    slots = [slot for slot in tensor_slots(model) if slot[0].dtype != ir.DataType.STRING]
    in_memory = not any(_is_read_late(tensor) for tensor, _ in slots)
    if in_memory and sum(tensor.nbytes for tensor, _ in slots) < _INLINE_MODEL_BYTES:
        return []
    weights = {id(value.const_value) for g in model.graphs() for value in g.initializers.values()}
    return [
        (tensor, replace)
        for tensor, replace in slots
        if isinstance(tensor, ir.ExternalTensor)
        or (id(tensor) in weights and tensor.nbytes >= _INLINE_TENSOR_BYTES)
    ]


def _is_read_late(tensor: ir.TensorProtocol) -> bool:
    return isinstance(tensor, ir.ExternalTensor | ir.LazyTensor)


def _data_name(path: Path, number: int = 0) -> Path:
    return path.with_name(f"{path.name}.{number}.data" if number else f"{path.name}.data")


def _is_stored_in(tensor: ir.TensorProtocol, file: Path) -> bool:
    return isinstance(tensor, ir.ExternalTensor) and file.exists() and file.samefile(tensor.path)


def _data_path(model: ir.Model, path: Path, slots: list[Slot], staging: Path) -> Path:
    """`<path>.data`, or a numbered name if that file is not only the replaced model's."""
    origin = model.meta.get(ORIGIN)
    needed: set[Path] = set()
    if origin is None:
        needed = {Path(t.path).resolve() for t, _ in slots if isinstance(t, ir.ExternalTensor)}
    elif origin.model != entry(path):
        needed = {origin.model, *origin.needs}
    if is_among(path, needed):
        raise OrtgdnError(f"{path} is part of the model that was read: write to another name")
    names = (_data_name(path, number) for number in itertools.count())
    return next(
        name
        for name in names
        if not is_among(name, needed)
        and not os.path.lexists(staging / name.name)
        and (not os.path.lexists(name) or is_data_of_only(name, path))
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


def _serialize(model: ir.Model, slots: list[Slot], location: Path, offsets: list[int]) -> bytes:
    try:
        for (tensor, replace), offset in zip(slots, offsets, strict=True):
            replace(external(tensor, location, offset))
        return bytes(ir.serde.serialize_model(model).SerializeToString())
    finally:
        for tensor, replace in slots:
            replace(tensor)
