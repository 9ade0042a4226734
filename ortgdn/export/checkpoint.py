"""Reading tensors from a folder of safetensors files."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import numpy.typing as npt
import safetensors

from ortgdn.errors import OrtgdnError
from ortgdn.export.config import CONFIG_FILE
from ortgdn.export.matrix import Array, Matrix
from ortgdn.jsonfile import Settings
from ortgdn.untrusted import belongs_to, refuse_lfs_pointer

SINGLE_FILE = "model.safetensors"
_TYPES: dict[str, npt.DTypeLike] = {
    "F64": np.float64,
    "F32": np.float32,
    "F16": np.float16,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}
_TEXT_PREFIXES = ("model.language_model.", "language_model.model.", "language_model.", "model.")
_SKIPPED = {"visual": "the vision tower", "mtp": "the multi-token prediction head"}


def shard_names(folder: Path) -> list[str]:
    index = Settings.read(folder / f"{SINGLE_FILE}.index.json", optional=True)
    if not index.values or (folder / SINGLE_FILE).exists():
        return [SINGLE_FILE]
    weight_map = index.section("weight_map")
    for tensor in weight_map.values:
        name = weight_map.text(tensor)
        if Path(name).name != name or not name.endswith(".safetensors"):
            raise weight_map.invalid(tensor, "the name of a .safetensors file in the folder")
    return sorted(set(weight_map.values.values()))


def member(folder: Path, name: str) -> Path:
    """A file of the checkpoint, which may be a link only within the folder or the hub's cache."""
    file = folder / name
    if not file.is_file():
        raise OrtgdnError(f"{file} is missing: download the whole checkpoint, as safetensors")
    if not belongs_to(file, folder):
        raise OrtgdnError(f"{file} is a link that leaves its folder: put the file itself there")
    refuse_lfs_pointer(file)
    return file


@dataclass(frozen=True)
class _Stored:
    name: str
    file: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def rows(self, indices: Array) -> Array:
        # A mapping for each read, because mapped pages count as this process's memory.
        shape = (math.prod(self.shape[:-1]), self.shape[-1])
        return np.asarray(
            np.memmap(self.file, _TYPES[self.dtype], "r", self.offset, shape)[indices]
        )


def _index(file: Path) -> Iterator[_Stored]:
    """The library validates the file, but tells no offsets and reads no FP8 without torch."""
    try:
        with safetensors.safe_open(file, "numpy"), file.open("rb") as stream:
            header = json.loads(stream.read(int.from_bytes(stream.read(8), "little")))
            start = stream.tell()
    except safetensors.SafetensorError as error:
        raise OrtgdnError(f"{file} is truncated or damaged ({error}): download it again") from error
    header.pop("__metadata__", None)
    for name, entry in header.items():
        offset = start + entry["data_offsets"][0]
        yield _Stored(name, file, offset, entry["dtype"], tuple(entry["shape"]))


class Checkpoint:
    """The language model's tensors, named without their prefix: `layers.0.mlp.up_proj.weight`."""

    def __init__(self, folder: Path, fp8_block: tuple[int, int]) -> None:
        self.folder = folder
        self.skipped: set[str] = set()
        """The parts of the checkpoint that are not the language model."""
        self._fp8_block = fp8_block
        self._tensors: dict[str, _Stored] = {}
        for shard in shard_names(folder):
            for stored in _index(member(folder, shard)):
                prefix = next((p for p in _TEXT_PREFIXES if stored.name.startswith(p)), "")
                name = stored.name.removeprefix(prefix)
                if part := _SKIPPED.get(name.split(".")[0]):
                    self.skipped.add(part)
                else:
                    self._tensors[name] = stored
        self._unread = set(self._tensors)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def matrix(self, name: str, *shape: int) -> Matrix:
        """The tensor of that name and shape, with its leading axes merged."""
        stored = self._find(name, shape)
        rows, columns = math.prod(shape[:-1]), shape[-1]
        if stored.dtype != "F8_E4M3":
            return Matrix(rows, columns, lambda i, dtype: stored.rows(i).astype(dtype, copy=False))

        *stacked, height, _ = (1, *shape) if len(shape) == 1 else shape
        down, across = self._fp8_block
        grid = (math.ceil(height / down), math.ceil(columns / across))
        scales = self._find(f"{name}_scale_inv", (*stacked, *grid))

        def dequantised(indices: Array, dtype: npt.DTypeLike) -> Array:
            factors = scales.rows(indices // height * grid[0] + indices % height // down)
            factors = factors.astype(np.float32)[:, np.arange(columns) // across]
            values: Array = stored.rows(indices).astype(np.float32) * factors
            return values.astype(dtype, copy=False)

        return Matrix(rows, columns, dequantised)

    def array(self, name: str, *shape: int) -> Array:
        """A small tensor, whole and as float32."""
        matrix = self.matrix(name, *shape)
        return matrix.read(np.arange(matrix.rows), np.float32).reshape(shape)

    def refuse_unread(self) -> None:
        """A tensor that the graph has no use for means that the graph is not this model."""
        if self._unread:
            raise self._mismatch(f"has no place for {self._tensors[min(self._unread)].name}")

    def _find(self, name: str, shape: tuple[int, ...]) -> _Stored:
        if name not in self._tensors:
            raise self._mismatch(f"needs the tensor {name}, which is missing")
        stored = self._tensors[name]
        if stored.dtype not in _TYPES:
            raise OrtgdnError(
                f"{stored.name} has type {stored.dtype}: use an fp32, fp16, bf16 or FP8 checkpoint"
            )
        if stored.shape != shape:
            raise self._mismatch(f"makes {stored.name} {list(shape)}, not {list(stored.shape)}")
        self._unread.discard(name)
        return stored

    def _mismatch(self, detail: str) -> OrtgdnError:
        return OrtgdnError(
            f"{self.folder / CONFIG_FILE} disagrees with the weights: it {detail}. "
            "Download the checkpoint again"
        )
