"""The int4 and int8 weights of GPTQ, AWQ and compressed-tensors, with their own codes."""

import dataclasses
import functools
import math
from typing import NamedTuple

import numpy as np

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint.shards import ONNX_TYPES, Stored, Tensors
from ortgdn.export.matrix import Integers, LazyMatrix, columns_of, computed, filled
from ortgdn.export.quantize.packing import one_a_byte

_SCALE_TYPES = tuple(ONNX_TYPES)
_AWQ_PLACES = np.array([0, 4, 1, 5, 2, 6, 3, 7])
"""Which nibble of a word holds each of its eight output channels."""
_SMALLEST_BLOCK, _LARGEST_BLOCK = 16, 128


def read_gptq(tensors: Tensors, module: str, rows: int, columns: int, packing: str) -> LazyMatrix:
    """`qweight` packs the inputs of one output channel into each word."""
    weight = tensors.use(f"{module}.qweight", types=["I32"])
    bits = _bits(weight, weight.shape[0] if weight.shape[1:] == (rows,) else 0, columns)
    scales = tensors.use(f"{module}.scales", types=_SCALE_TYPES)
    shape = (*scales.shape[:1], math.ceil(rows * bits / 32))
    zeros = tensors.use(f"{module}.qzeros", shape, ["I32"])
    # The first format stores one less than each zero point, and borrows across the word.
    ones = 0 if packing == "gptq_v2" else (2**32 - 1) // (2**bits - 1)

    def zero_points(indices: Array) -> Array:
        words = zeros.table()[:, indices * bits // 32].view(np.uint32) + np.uint32(ones)
        return _fields(words, indices % (32 // bits), bits).T

    return _weights(
        bits,
        computed(rows, columns, lambda indices: _unpacked(weight.table()[:, indices].T, bits)),
        scales,
        _transposed(tensors.use(f"{module}.scales", (shape[0], rows), _SCALE_TYPES)),
        computed(rows, shape[0], zero_points),
        _groups(tensors, f"{module}.g_idx", columns),
    )


def read_awq(tensors: Tensors, module: str, rows: int, columns: int) -> LazyMatrix:
    """`qweight` and `qzeros` pack eight output channels into each word."""

    def nibbles(name: str, count: int) -> LazyMatrix:
        stored = tensors.use(name, (count, rows // 8), ["I32"])
        return computed(
            rows, count, lambda i: _fields(stored.table()[:, i // 8], _AWQ_PLACES[i % 8], 4).T
        )

    groups = math.prod(tensors[f"{module}.scales"].shape[:1])
    scales = tensors.use(f"{module}.scales", (groups, rows), _SCALE_TYPES)
    codes, zeros = nibbles(f"{module}.qweight", columns), nibbles(f"{module}.qzeros", groups)
    return _weights(4, codes, scales, _transposed(scales), zeros, None)


def read_compressed(tensors: Tensors, name: str, rows: int, columns: int) -> LazyMatrix:
    """Signed codes, one to a byte in `weight` or offset and packed in `weight_packed`."""
    if name in tensors:
        bits, weight = 8, tensors.use(name, (rows, columns), ["I8"])
        codes = computed(rows, columns, lambda i: weight.table()[i].view(np.uint8) ^ 128)
    else:
        weight = tensors.use(f"{name}_packed", types=["I32"])
        bits = _bits(weight, weight.shape[-1] if weight.shape[:-1] == (rows,) else 0, columns)
        codes = computed(rows, columns, lambda i: _unpacked(weight.table()[i], bits))
    stored = tensors.use(f"{name}_scale", types=_SCALE_TYPES)
    one_for_all = math.prod(stored.shape) == 1
    groups = 1 if one_for_all else stored.shape[-1]
    tensors.use(f"{name}_scale", stored.shape if one_for_all else (rows, groups), _SCALE_TYPES)
    owners = np.zeros(rows, int) if one_for_all else np.arange(rows)
    zero_points = filled(rows, groups, 2 ** (bits - 1))
    if (zero_name := f"{name}_zero_point") in tensors and tensors[zero_name].dtype == "I32":
        zeros = tensors.use(zero_name, (math.ceil(rows * bits / 32), groups), ["I32"])
        zero_points = computed(
            rows,
            groups,
            lambda i: _fields(zeros.table()[i * bits // 32].T, i % (32 // bits), bits).T,
        )
    elif zero_name in tensors:
        signed = tensors.use(zero_name, stored.shape, ["I8"]).matrix().take(owners)
        zero_points = computed(rows, groups, lambda i: signed.read(i, np.int16) + 2 ** (bits - 1))
    order = _groups(tensors, f"{name}_g_idx", columns)
    return _weights(bits, codes, stored, stored.matrix().take(owners), zero_points, order)


def _bits(weight: Stored, words: int, columns: int) -> int:
    bits = words * 32 / columns
    if bits not in (4, 8):
        held = f"holds {bits:g}-bit codes" if bits in range(1, 9) else f"is {list(weight.shape)}"
        raise OrtgdnError(
            f"{weight.name} {held}, but ortgdn reads int4 and int8 for its {columns} inputs: "
            "export another release of the model"
        )
    return int(bits)


def _unpacked(words: Array, bits: int) -> Array:
    """The fields of each row's little-endian words."""
    data = np.ascontiguousarray(words).view(np.uint8)
    return data if bits == 8 else one_a_byte(data)


def _fields(words: Array, places: Array, bits: int) -> Array:
    """One field from each word; `places` has one entry for each column."""
    fields: Array = (words >> (places * bits).astype(words.dtype)).astype(np.uint8)
    return fields & np.uint8(2**bits - 1)


def _transposed(stored: Stored) -> LazyMatrix:
    return computed(stored.shape[1], stored.shape[0], lambda rows: stored.table()[:, rows].T)


def _groups(tensors: Tensors, name: str, columns: int) -> Array | None:
    """Each input channel's group, if the release says."""
    return tensors.use(name, (columns,), ["I32"]).table()[0] if name in tensors else None


class _Grouping(NamedTuple):
    owners: Array
    """Each input channel's group."""
    order: Array | None
    """The input channels by group, unless they are so already."""
    blocks: Array | None
    """The group of each block of those, if the groups divide into blocks."""


@functools.lru_cache(maxsize=16)
def _grouping(groups: bytes) -> _Grouping:
    """Cached, because a model's thousands of experts share a few."""
    owners = np.frombuffer(groups, np.int32)
    order = np.argsort(owners, kind="stable")
    block = math.gcd(_LARGEST_BLOCK, *np.bincount(owners).tolist())
    blocks = owners[order[::block]] if block >= _SMALLEST_BLOCK else None
    return _Grouping(owners, order if (np.diff(owners) < 0).any() else None, blocks)


def _weights(
    bits: int,
    codes: LazyMatrix,
    stored_scales: Stored,
    scales: LazyMatrix,
    zero_points: LazyMatrix,
    groups: Array | None,
) -> LazyMatrix:
    """The dequantised matrix, which carries the integers if its groups divide into blocks."""
    columns, count = codes.columns, scales.columns
    if groups is None and count and columns % count == 0:
        groups = np.arange(columns, dtype=np.int32) // (columns // count)
    if groups is None or groups.min() < 0 or groups.max() >= count:
        raise OrtgdnError(
            f"the {count} groups of {stored_scales.name} do not cover its {columns} inputs: "
            "export another release of the model"
        )
    owners, order, blocks = _grouping(groups.tobytes())

    def dequantised(rows: Array) -> Array:
        steps = codes.read(rows, np.float32) - zero_points.read(rows, np.float32).take(owners, 1)
        weights: Array = steps * scales.read(rows, np.float32).take(owners, 1)
        return weights

    matrix = computed(codes.rows, columns, dequantised)
    if blocks is None:
        return matrix
    integers = Integers(
        bits,
        codes if order is None else columns_of(codes, order),
        columns_of(scales, blocks),
        columns_of(zero_points, blocks),
        ONNX_TYPES[stored_scales.dtype],
        symmetric=bool((zero_points.whole() == 2 ** (bits - 1)).all()),
        order=order,
    )
    return dataclasses.replace(matrix, integers=integers)
