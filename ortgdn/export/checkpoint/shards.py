"""The tensors in a folder's safetensors files, and where each one lies."""

import fnmatch
import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import numpy.typing as npt
import onnx_ir as ir
import safetensors

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.export.matrix import LazyMatrix, computed
from ortgdn.jsonfile import Settings
from ortgdn.modelfile.origin import Version, require_version, version_of
from ortgdn.untrusted import IS_GGUF, belongs_to, refuse_lfs_pointer

CONFIG_FILE = "config.json"
SINGLE_FILE = "model.safetensors"
INDEX_FILE = f"{SINGLE_FILE}.index.json"
PLAIN_TYPES = ("F64", "F32", "F16", "BF16")
FP8_TYPES = ("F8_E4M3", "F8_E5M2")
ONNX_TYPES = {"F16": ir.DataType.FLOAT16, "BF16": ir.DataType.BFLOAT16, "F32": ir.DataType.FLOAT}
_TYPES: dict[str, npt.DTypeLike] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "I64": np.int64,
    "I32": np.int32,
    "I8": np.int8,
    "U8": np.uint8,
}
_WRAPPERS = re.compile(
    r"^((model|language_model|base_model|module|_orig_mod)\.)+"
    r"|(?<=\.)(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)
"""What multimodal models, adapters and training tools put around a module's own name."""
_OTHER_FILES = {
    "pytorch_model*.bin": "is a pickle, which can run code: save the checkpoint as safetensors",
    "adapter_model.bin": "is a pickle, which can run code: save the adapter as safetensors",
    "*.gguf": IS_GGUF,
    "model*-of-*.safetensors": f"is one of several shards: add their {INDEX_FILE}",
}


@dataclass(frozen=True)
class Stored:
    name: str
    """As the file spells it."""
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]
    version: Version
    """Of the file. A training run may save over it while it is exported."""

    def table(self) -> Array:
        """The tensor on disk, with its leading axes merged."""
        # A mapping for each read, because mapped pages count as this process's memory.
        shape = (math.prod(self.shape[:-1]), *(self.shape[-1:] or [1]))
        require_version(self.file, self.version)
        return np.asarray(np.memmap(self.file, _TYPES[self.dtype], "r", self.offset, shape))

    def matrix(self) -> LazyMatrix:
        columns = self.shape[-1] if self.shape else 1
        return computed(math.prod(self.shape[:-1]), columns, lambda rows: self.table()[rows])


class Tensors:
    """Stored tensors by their names without wrappers: `layers.0.mlp.up_proj.weight`."""

    def __init__(self, stored: Iterable[Stored], config_file: Path) -> None:
        self._config_file = config_file
        self._stored: dict[str, Stored] = {}
        for tensor in stored:
            first = self._stored.setdefault(_WRAPPERS.sub("", tensor.name), tensor)
            if first is not tensor:
                raise OrtgdnError(
                    f"the checkpoint holds one tensor twice, as {first.name} in {first.file.name} "
                    f"and as {tensor.name} in {tensor.file.name}: remove one"
                )
        self.unread = set(self._stored)

    def __contains__(self, name: str) -> bool:
        return name in self._stored

    def __getitem__(self, name: str) -> Stored:
        if name not in self._stored:
            raise self.mismatch(f"needs the tensor {name}, which is missing")
        return self._stored[name]

    def use(
        self, name: str, shape: tuple[int, ...] | None = None, types: Iterable[str] = PLAIN_TYPES
    ) -> Stored:
        """Check a tensor, and count it as read."""
        stored = self[name]
        if stored.dtype not in types:
            raise OrtgdnError(
                f"{stored.name} has type {stored.dtype}, which fits no format that ortgdn reads: "
                "export the unquantised checkpoint"
            )
        if shape is not None and stored.shape != shape:
            raise self.mismatch(f"makes {stored.name} {list(shape)}, not {list(stored.shape)}")
        self.unread.discard(name)
        return stored

    def drop(self, pattern: str) -> bool:
        """Count the tensors whose names start with `pattern` as read. Returns if there are any."""
        names = set(filter(re.compile(pattern).match, self.unread))
        self.unread -= names
        return bool(names)

    def mismatch(self, detail: str) -> OrtgdnError:
        return OrtgdnError(
            f"{self._config_file} disagrees with the weights: it {detail}. "
            f"Use the {self._config_file.name} that was saved with them"
        )


def has_weights(folder: Path) -> bool:
    return (folder / SINGLE_FILE).exists() or (folder / INDEX_FILE).exists()


def weight_map(folder: Path) -> dict[str, str]:
    """Each tensor's shard. As in transformers, a single file goes before an index."""
    if (folder / SINGLE_FILE).exists():
        return {}
    places = Settings.read(folder / INDEX_FILE, optional=True).section("weight_map")
    for tensor in places.values:
        name = places.text(tensor)
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise places.invalid(tensor, "the name of a .safetensors file in the folder")
    return places.values


def overshadowed_shard(folder: Path) -> Path | None:
    """One of the shards that are not read, because a single file lies beside their index."""
    if not ((folder / SINGLE_FILE).exists() and (folder / INDEX_FILE).exists()):
        return None
    others = (f for f in folder.glob("*.safetensors") if not f.name.startswith("adapter"))
    return min((file for file in others if file.name != SINGLE_FILE), default=None)


def shard_names(folder: Path) -> list[str]:
    return sorted(set(weight_map(folder).values())) or [SINGLE_FILE]


def refuse_other_formats(place: object, names: Iterable[str]) -> None:
    """`names` are the files of a folder or a repository that has no weights to read."""
    names = sorted(names)
    for pattern, problem in _OTHER_FILES.items():
        for name in fnmatch.filter(names, pattern):
            raise OrtgdnError(f"{place}/{name} {problem}")


def read_shards(folder: Path) -> Tensors:
    found = [tensor for name in shard_names(folder) for tensor in read_header(member(folder, name))]
    places = weight_map(folder)
    indexed = {t.name for t in found if places.get(t.name) == t.file.name}
    current = [t for t in found if t.name not in indexed or places[t.name] == t.file.name]
    return Tensors(current, folder / CONFIG_FILE)


def member(folder: Path, name: str) -> Path:
    """A file of the checkpoint, which may be a link only within the folder or the hub's cache."""
    file = folder / name
    if not file.is_file():
        raise OrtgdnError(f"{file} is missing: download the whole checkpoint, as safetensors")
    if not belongs_to(file, folder):
        raise OrtgdnError(f"{file} is a link that leaves its folder: put the file itself there")
    refuse_lfs_pointer(file)
    return file


def read_header(file: Path) -> Iterator[Stored]:
    """The library validates the file, but tells no offsets and reads no FP8 without torch."""
    version = version_of(file)
    try:
        with safetensors.safe_open(file, "numpy"), file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start = stream.tell()
    except safetensors.SafetensorError as error:
        raise OrtgdnError(f"{file} is truncated or damaged ({error}): download it again") from error
    metadata = header.pop("__metadata__", None) or {}
    if metadata.get("format") == "mlx" or any(map(_is_in_mlx_layout, header.items())):
        raise mlx_refusal(file)
    for name, entry in header.items():
        offset = start + entry["data_offsets"][0]
        yield Stored(name, file, offset, entry["dtype"], tuple(entry["shape"]), version)


def _is_in_mlx_layout(item: tuple[str, dict[str, list[int]]]) -> bool:
    name, shape = item[0], item[1]["shape"]
    channels_last = name.endswith("conv1d.weight") and shape[2:] == [1] and shape[1] > 1
    return channels_last or name.endswith(".biases") or ".switch_mlp." in name


def mlx_refusal(file: Path) -> OrtgdnError:
    return OrtgdnError(
        f"{file} belongs to an MLX conversion, which changes the norms and the layouts: "
        "export the checkpoint that it was converted from"
    )
