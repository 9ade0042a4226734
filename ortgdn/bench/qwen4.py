"""Random models in Qwen4's geometries. Their checkpoints would fit no disk, so none is written."""

import json
import math
import zlib
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import safetensors.numpy
from numpy.lib.stride_tricks import sliding_window_view

from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.checkpoint.shards import CONFIG_FILE, SINGLE_FILE
from ortgdn.export.checkpoint.tables import Table
from ortgdn.export.families import read_family
from ortgdn.export.families.family import Family
from ortgdn.export.matrix import Array, Integers, LazyMatrix, computed, filled
from ortgdn.export.source import CheckpointFolders
from ortgdn.export.synthetic import POOL_SIZE, SPREAD, draw_special, write_byte_tokenizer

_COMMON = {
    "eos_token_id": 256,
    "max_position_embeddings": 262144,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 128,
    "indexer_kv_heads": 1,
    "indexer_n_heads": 4,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [2],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
    "partial_rotary_factor": 0.25,
    # 16 heads with so many rows of 160 take 8 GB in bf16. The published model has 20,000,000.
    "ngram_vocab_size_base": 1_562_491,
}
GEOMETRIES: dict[str, dict[str, Any]] = {
    "flash-next": _COMMON
    | {
        "model_type": "qwen4_exp_text",
        "hidden_size": 2560,
        "num_hidden_layers": 48,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
    },
    "qwen4-35b-a3b": _COMMON
    | {
        "model_type": "qwen4_moe_text",
        "hc_lowrank": 256,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
}
"""What differs from transformers' defaults."""
_BLOCK = 32
_ROW_STEP = 7919
_MULTIPLIERS = (23703573157769, 20109073645365, 8052911324071)


def write_config(folder: Path, geometry: str, layers: int | None = None) -> Path:
    """A checkpoint without tensors."""
    changes = {"num_hidden_layers": layers} if layers else {}
    if layers == 1:
        changes["ple_layer_ids"] = 1
    folder.mkdir(parents=True, exist_ok=True)
    (folder / CONFIG_FILE).write_text(json.dumps(GEOMETRIES[geometry] | changes, indent=2))
    safetensors.numpy.save_file({}, folder / SINGLE_FILE)
    write_byte_tokenizer(folder)
    return folder


@dataclass(frozen=True)
class RandomSource(CheckpointFolders):
    """Its `base` is from `write_config`."""

    bits: int | None = None
    """With these, the experts and the table come as codes, and need no rounding."""

    def open(self) -> tuple[Family, Checkpoint]:
        family = read_family(self.base)
        head_rows = family.text.integer("ngram_vocab_size_base", most=2**31)
        return family, _RandomCheckpoint(self.base, self.bits, head_rows)


class _RandomCheckpoint(Checkpoint):
    """Has any tensor in any shape. Rows are overlapping runs of a pool of random numbers."""

    _HEADS = 16

    def __init__(self, folder: Path, bits: int | None, head_rows: int) -> None:
        super().__init__(folder)
        self._bits, self._head_rows = bits, head_rows
        self._generator = np.random.default_rng(0)
        self._floats = self._generator.normal(0, SPREAD, 2 * POOL_SIZE).astype(np.float32)
        self._codes = self._generator.integers(1, 2 ** (bits or 8), 2 * POOL_SIZE, np.uint8)

    def __contains__(self, name: str) -> bool:
        return True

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
