"""Reading a product of activations and a constant matrix, without reading the matrix."""

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.products.prepacked import raw_shape
from ortgdn.graph import fp8, products
from ortgdn.graph.dtypes import FLOAT, FLOAT_TYPES
from ortgdn.graph.matching import input_at, is_op, operand
from ortgdn.graph.products import StoredWeight

_BLOCK_SIZES = (32, 64, 128)
_ROUGHEST = schemas.ops()["Projection"].most("accuracy_level")
_UNSUPPORTED_FLAGS = ("transA", "transBatchA", "transBatchB", "weight_prepacked")


class Layout(enum.Enum):
    """How the source orders a matrix's elements."""

    ROWS = enum.auto()
    """A row for each output, as the kernels read it."""
    COLUMNS = enum.auto()
    PREPACKED = enum.auto()
    """See `prepacked`."""


@dataclass(frozen=True)
class Form:
    """A matrix's size, and how it is stored."""

    rows: int
    columns: int
    stored: ir.DataType
    """Of the weights, or of the scales."""
    bits: int = 0
    block_size: int = 0
    has_zero_points: bool = False
    tiling: fp8.Tiling | None = None
    """An FP8 matrix has this, and no `bits`."""


@dataclass(frozen=True)
class KernelMatrix:
    form: Form
    dtype: ir.DataType
    """Of the activations."""
    weight: ir.Value
    scales: ir.Value | None = None
    zero_points: ir.Value | None = None
    accuracy_level: int = 0
    layout: Layout = Layout.ROWS


@dataclass(frozen=True)
class Product:
    input: ir.Value
    matrix: KernelMatrix
    output: ir.Value


def is_product(node: ir.Node) -> bool:
    """Whether `node` multiplies by a constant matrix, be it one that the kernels take or not."""
    if is_op(node, "MatMul", "FusedMatMul", "Gemm"):
        return products.matrix(input_at(node, 1)) is not None
    return is_op(node, "MatMulNBits")


def read_product(node: ir.Node) -> Product:
    """Raises `DeclinedError` unless `node` is a plain product that the kernels take."""
    for flag in _UNSUPPORTED_FLAGS:
        if node.attributes.get_int(flag, 0):
            raise DeclinedError(f"it has {flag} set")
    if node.attributes.get_float("alpha", 1.0) != 1:
        raise DeclinedError("it scales the product")
    quantised = node.op_type == "MatMulNBits"
    if input_at(node, 5 if quantised else 2):
        raise DeclinedError("it adds a bias")
    if not quantised:
        by_rows = bool(node.attributes.get_int("transB", 0))
        weight = operand(node, 1)
        matrix = fp8_matrix(weight, by_rows) or dense_matrix(weight, by_rows)
        return Product(operand(node), matrix, node.outputs[0])
    if input_at(node, 4):
        raise DeclinedError("its columns are grouped by g_idx")
    rows, columns, block_size = (node.attributes.get_int(n, 0) for n in ("N", "K", "block_size"))
    matrix = quantised_matrix(
        operand(node, 1),
        operand(node, 2),
        input_at(node, 3),
        rows=(rows,),
        columns=columns,
        bits=node.attributes.get_int("bits", 4),
        block_size=block_size,
        accuracy_level=node.attributes.get_int("accuracy_level", 0),
    )
    return Product(operand(node), matrix, node.outputs[0])


def constant(value: ir.Value) -> StoredWeight:
    """Sees through transposes of a matrix, and casts that lose nothing."""
    if (weight := products.stored_weight(value)) is None or weight.dequantized:
        raise DeclinedError("its weights are computed, or can be overridden")
    for source, target in itertools.pairwise(weight.types):
        if target != source and (target != FLOAT or source not in FLOAT_TYPES):
            raise DeclinedError(f"its weights are cast from {source.name} to {target.name}")
    return weight


def fp8_matrix(value: ir.Value, by_rows: bool, interleaved: int = 1) -> KernelMatrix | None:
    """As `dense_matrix`, if `value` is widened from FP8."""
    if (wide := fp8.widened(value, interleaved)) is None:
        return None
    if not by_rows or wide.dtype not in FLOAT_TYPES:
        raise DeclinedError("its FP8 weights are not rows of floats, one for each output")
    *rows, columns = wide.tiling.shape
    form = Form(math.prod(rows), columns, FLOAT, tiling=wide.tiling)
    return KernelMatrix(form, wide.dtype, wide.codes, wide.scales)


def can_share_a_node(matrices: Iterable[KernelMatrix]) -> bool:
    """A node with FP8 matrices has one kind of scales, and no integers."""
    forms = [matrix.form for matrix in matrices]
    kinds = {form.tiling.sharing for form in forms if form.tiling}
    return not kinds or (len(kinds) == 1 and not any(form.bits for form in forms))


def dense_matrix(value: ir.Value, by_rows: bool) -> KernelMatrix:
    """`by_rows` says that `value` has a row for each output. Leading axes count as rows."""
    weight = constant(value)
    if weight.dtype not in FLOAT_TYPES or not weight.tensor.size:
        raise DeclinedError(f"its weights are {weight.dtype.name} {weight.tensor.shape}")
    needs_transpose = by_rows == weight.transposed
    columns = weight.tensor.shape.numpy()[0 if needs_transpose else -1]
    form = Form(weight.tensor.size // columns, columns, weight.tensor.dtype)
    layout = Layout.COLUMNS if needs_transpose else Layout.ROWS
    return KernelMatrix(form, weight.dtype, weight.value, layout=layout)


def quantised_matrix(
    weight: ir.Value,
    scale: ir.Value,
    zero_point: ir.Value | None,
    *,
    rows: tuple[int, ...],
    columns: int,
    bits: int,
    block_size: int,
    accuracy_level: int,
    layout: Layout = Layout.ROWS,
) -> KernelMatrix:
    """`rows` has the leading axes of `weight`."""
    if bits not in (4, 8):
        raise DeclinedError(f"its weights have {bits} bits, not 4 or 8")
    if block_size not in _BLOCK_SIZES or columns % block_size:
        raise DeclinedError(
            f"its rows of {columns} have blocks of {block_size or columns}, not whole ones of "
            "32, 64 or 128"
        )
    codes, scales = constant(weight), constant(scale)
    zeros = constant(zero_point) if zero_point else None
    if zeros and zeros.tensor.dtype != ir.DataType.UINT8:
        raise DeclinedError("its zero points are not packed integers")
    count, blocks = math.prod(rows), columns // block_size
    sizes = [(codes, columns * bits // 8), (scales, blocks), (zeros, -(-blocks * bits // 8))]
    if (
        any(part.transposed or part.tensor.size != count * size for part, size in sizes if part)
        or rows_shape(codes, bits, layout)[:-1][: len(rows)] != rows
        or codes.tensor.dtype != ir.DataType.UINT8
        or scales.dtype not in FLOAT_TYPES
        or not codes.tensor.size
    ):
        raise DeclinedError("its tensors do not have the sizes and types that its attributes say")
    form = Form(count, columns, scales.tensor.dtype, bits, block_size, zeros is not None)
    zero_points = zeros.value if zeros else None
    level = accuracy_level if 0 <= accuracy_level <= _ROUGHEST else 0  # stock kernels take any
    return KernelMatrix(form, scales.dtype, codes.value, scales.value, zero_points, level, layout)


def rows_shape(weight: StoredWeight, bits: int, layout: Layout) -> tuple[int, ...]:
    """The shape of the weights, or if they are prepacked that of their raw form."""
    shape = tuple(weight.tensor.shape.numpy())
    return raw_shape(shape, bits) if layout is Layout.PREPACKED else shape


def accuracy_of(matrices: Sequence[KernelMatrix]) -> dict[str, int]:
    """The attribute, if any. No matrix may be computed more roughly than its source allows."""
    levels = {matrix.accuracy_level for matrix in matrices if matrix.form.bits}
    return {"accuracy_level": levels.pop()} if len(levels) == 1 and levels != {0} else {}
