"""Random weights that go straight into an export, with no checkpoint on the disk."""

import json
import math
import zlib
from collections.abc import Container
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx_ir as ir
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view

from ortgdn.arrays import Array
from ortgdn.bench.geometries import config_of
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.checkpoint.shards import CONFIG_FILE, SINGLE_FILE
from ortgdn.export.checkpoint.tables import Table
from ortgdn.export.families import read_family
from ortgdn.export.families.family import Family
from ortgdn.export.matrix import Integers, LazyMatrix, computed, filled
from ortgdn.export.source import CheckpointFolders
from ortgdn.export.synthetic import (
    POOL_SIZE,
    SPREAD,
    draw_special,
    tensor_shapes,
    write_byte_tokenizer,
)

_BLOCK = 32
_ROW_STEP = 7919
_MULTIPLIERS = (23703573157769, 20109073645365, 8052911324071)


def write_config(folder: Path, geometry: str, layers: int | None = None) -> Path:
    """A checkpoint without tensors."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG_FILE).write_text(json.dumps(config_of(geometry, layers), indent=2))
    safetensors.numpy.save_file({}, folder / SINGLE_FILE)
    write_byte_tokenizer(folder)
    return folder


@dataclass(frozen=True)
class RandomSource(CheckpointFolders):
    """Its `base` is from `write_config`."""

    bits: int | None = None
    """With these, Qwen4's experts and table come as codes, and need no rounding."""

    def open(self) -> tuple[Family, Checkpoint]:
        family = read_family(self.base)
        if not family.model_type.startswith("qwen4"):
            return family, _RandomCheckpoint(self.base, names=tensor_shapes(family, mtp=True))
        head_rows = family.text.integer("ngram_vocab_size_base", most=2**31)
        return family, _RandomCheckpoint(self.base, self.bits, head_rows)


class _RandomCheckpoint(Checkpoint):
    """Has its `names`, or else any tensor, in any shape. Rows are overlapping runs of a pool of
    random numbers."""

    _HEADS = 16

    def __init__(
        self,
        folder: Path,
        bits: int | None = None,
        head_rows: int = 0,
        names: Container[str] | None = None,
    ) -> None:
        super().__init__(folder)
        self._bits, self._head_rows, self._names = bits, head_rows, names
        self._generator = np.random.default_rng(0)
        self._floats = self._generator.normal(0, SPREAD, 2 * POOL_SIZE).astype(np.float32)
        self._codes = self._generator.integers(1, 2 ** (bits or 8), 2 * POOL_SIZE, np.uint8)

    def __contains__(self, name: str) -> bool:
        return self._names is None or name in self._names

    def integers(self, name: str, count: int) -> Array:
        if name.endswith("multipliers"):
            return np.array(_MULTIPLIERS)
        return self._head_rows * (np.arange(count) if "offsets" in name else np.ones(count, int))

    def table(self, name: str, columns: int) -> Table:
        rows = self._HEADS * self._head_rows
        if not self._bits:
            return Table(_runs(self._floats, name, rows, columns), ir.DataType.BFLOAT16)
        codebook = (np.arange(256) - 2 ** (self._bits - 1)) * _scale(self._bits)
        return Table(_runs(self._codes, name, rows, columns), codebook=codebook)

    def _read(self, name: str, shape: tuple[int, ...]) -> LazyMatrix:
        rows, columns = math.prod(shape[:-1]), shape[-1]
        if (special := draw_special(name, shape, self._generator)) is not None:
            return computed(rows, columns, special.reshape(rows, columns).__getitem__)
        if not (self._bits and ".experts." in name):
            return _runs(self._floats, name, rows, columns)
        codes, blocks = _runs(self._codes, name, rows, columns), columns // _BLOCK
        zero, scale = 2 ** (self._bits - 1), _scale(self._bits)
        scales = computed(rows, blocks, lambda some: np.full((len(some), blocks), scale))
        parts = codes, scales, filled(rows, blocks, zero)
        values = computed(rows, columns, lambda some: (codes.read(some, np.float32) - zero) * scale)
        integers = Integers(self._bits, *parts, ir.DataType.FLOAT16, symmetric=True)
        return replace(values, integers=integers)


def _scale(bits: int) -> float:
    """Gives evenly spread codes the floats' spread."""
    return float(SPREAD * math.sqrt(12) / 2**bits)


def _runs(pool: Array, name: str, rows: int, columns: int) -> LazyMatrix:
    runs, start = sliding_window_view(pool, columns), zlib.crc32(name.encode())
    return computed(
        rows, columns, lambda some: runs[(start + _ROW_STEP * some.astype(np.int64)) % POOL_SIZE]
    )
