"""The graph under construction: its interface, its weights and its matrix products."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.export.config import ModelConfig
from ortgdn.export.matrix import Integers, LazyMatrix, TransposedTensor, stack
from ortgdn.export.options import ExportOptions
from ortgdn.export.quantize.fp8 import Fp8Matrix
from ortgdn.export.quantize.packing import QuantisedMatrix
from ortgdn.export.quantize.recipe import Recipe, Role
from ortgdn.export.quantize.rounding import Scheme
from ortgdn.export.rotary import Rotary
from ortgdn.folder import ROTARY_TABLES
from ortgdn.graph import fp8
from ortgdn.graph.builder import Builder, Dim, typed, weight_named
from ortgdn.graph.dtypes import FLOAT
from ortgdn.schemas import CONTRIB_DOMAIN

PRODUCER = "ortgdn"
BATCH: Dim = ir.SymbolicDim("batch_size")
SEQUENCE: Dim = ir.SymbolicDim("sequence_length")
PAST: Dim = ir.SymbolicDim("past_sequence_length")
TOTAL: Dim = ir.SymbolicDim("total_sequence_length")
_LARGEST_FOLDED_BYTES = 2**30
"""The runtime widens a larger constant on every run, not once at load."""
_INT8_ARITHMETIC = 4


@dataclass(frozen=True)
class Quantised:
    """The inputs that hold a quantised matrix."""

    scheme: Scheme
    codes: ir.Value
    scales: ir.Value
    zero_points: ir.Value | None = None


class Graph(Builder):
    def __init__(self, config: ModelConfig, options: ExportOptions, recipe: Recipe) -> None:
        super().__init__("model")
        self.config, self.options, self.recipe = config, options, recipe
        self.stored_type = options.element_type
        # The CPU provider has no matrix product in half precision.
        self.dtype = self.stored_type if options.device == "cuda" else FLOAT
        if recipe.searches and options.device == "cpu" and self.stored_type == FLOAT:
            self.stored_type = ir.DataType.FLOAT16  # float scales would take the bits to spare
        self.cache_type = (
            ir.DataType.FLOAT16 if options.device == "cuda" and self.dtype == FLOAT else self.dtype
        )
        """The CUDA provider has no float32 GroupQueryAttention."""
        self.transposes = options.ops == "contrib"
        """Whether dense matrices are stored for `MatMul`, which other tools know."""
        self.keeps_fp8 = options.quantize == "fp8" or (
            options.ops == "mixer" and not options.quantize
        )
        """Whether a release's FP8 weights stay so. Stock ops must widen them in every step."""
        self.weight_count = self.kept_integers = self.kept_fp8 = 0
        self.uncounted = set(ROTARY_TABLES)
        """The initializers that have no part in the model's bits a weight."""
        self.notes: set[str] = set()
        self.originals: dict[str, LazyMatrix] = {}
        """The matrices that were rounded, by name."""
        self.head_input: ir.Value | None = None
        graph = ir.Graph([], [], nodes=[], name="main", opset_imports={"": 21, CONTRIB_DOMAIN: 1})
        self.model = ir.Model(graph, ir_version=10, producer_name=PRODUCER)

    def node(self, op_type: str, *inputs: ir.Value | None, **options: Any) -> ir.Node:
        node = super().node(op_type, *inputs, **options)
        self.model.graph.append(node)
        return node

    def contrib(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.op(op_type, *inputs, domain=CONTRIB_DOMAIN, **attributes)

    def input(self, name: str, dtype: ir.DataType, dims: Sequence[Dim]) -> ir.Value:
        value = typed(ir.Value(name=name), dtype, dims)
        self.model.graph.inputs.append(value)
        return value

    def output(self, name: str, value: ir.Value) -> None:
        value.name = name
        self.model.graph.outputs.append(value)

    def initializer(self, name: str, tensor: ir.TensorProtocol) -> ir.Value:
        tensor.name = name
        value = weight_named(name, tensor)
        self.model.graph.register_initializer(value)
        return value

    def small(self, name: str, array: Array, dtype: ir.DataType | None = None) -> ir.Value:
        self.weight_count += array.size
        return self.initializer(name, ir.tensor(array.astype((dtype or self.dtype).numpy())))

    def streamed(
        self, name: str, matrix: LazyMatrix, dtype: ir.DataType, shape: Sequence[int] = ()
    ) -> ir.Value:
        return self.initializer(name, matrix.tensor(dtype, shape))

    def tables(self, names: Sequence[str], rotary: Rotary) -> list[ir.Value]:
        """The cosines and the sines."""
        return [
            self.streamed(name, rotary.table(function), self.cache_type)
            for name, function in zip(names, (np.cos, np.sin), strict=True)
        ]

    def dense(self, name: str, matrix: LazyMatrix, shape: Sequence[int] = ()) -> ir.Value:
        """A matrix in the type that was asked for: in `shape`, or else as `product` takes it."""
        size = matrix.rows * matrix.columns
        self.weight_count += size
        # The library's ops read half precision in place.
        folds = self.options.ops == "mixer" or size * self.dtype.itemsize < _LARGEST_FOLDED_BYTES
        dtype = self.stored_type if folds else self.dtype
        if self.transposes and not shape:
            return self.initializer(name, TransposedTensor(matrix, dtype))
        return self.streamed(name, matrix, dtype, shape)

    def widened(self, x: ir.Value, like: ir.Value | None = None) -> ir.Value:
        """A weight, or what was gathered from the weight `like`, in the activations' type."""
        source = (like or x).dtype
        assert source is not None
        return self.cast(x, source, self.dtype)

    def rounded(self, name: str, matrix: LazyMatrix, scheme: Scheme, experts: int = 0) -> Quantised:
        self.originals[name] = matrix
        if parts := self.recipe.parts.get(name):
            weights = QuantisedMatrix(matrix, scheme, self.stored_type, parts)
        else:
            weights = QuantisedMatrix.rounded(matrix, scheme, self.stored_type)
        return self._stored(name, weights, experts)

    def released(self, name: str, integers: Integers, experts: int = 0) -> Quantised:
        """A release's own codes. On CUDA the scales must have the activations' type."""
        scale_type = integers.scale_type if self.options.device == "cpu" else self.dtype
        self.notes.add(f"kept the release's int{integers.bits} weights as they are")
        self.kept_integers += integers.codes.rows * integers.codes.columns
        if scale_type not in (integers.scale_type, FLOAT):
            self.notes.add(f"rounded the release's scales to {self.options.dtype}, the --dtype")
        return self._stored(name, QuantisedMatrix.released(integers, scale_type), experts)

    def _stored(self, name: str, weights: QuantisedMatrix, experts: int) -> Quantised:
        self.weight_count += weights.matrix.rows * weights.matrix.columns
        tensors = weights.tensors(experts)
        values = {part: self.initializer(f"{name}.{part}", tensors[part]) for part in tensors}
        return Quantised(weights.scheme, **values | {"scales": self.widened(values["scales"])})

    def in_fp8(
        self, role: Role, matrices: dict[str, LazyMatrix], experts: int = 0
    ) -> list[ir.Value]:
        """The named matrices, stored in FP8 and widened, or none if they are not to be FP8.

        With `experts`, the first has alternating rows of gates and ups.
        """
        each = list(matrices.values())
        tilings = [
            fp8.Tiling("tile", (experts, m.rows // experts, m.columns), 1 if i else 2)
            if experts
            else fp8.Tiling("tile", (m.rows, m.columns))
            for i, m in enumerate(each)
        ]
        count = sum(matrix.rows * matrix.columns for matrix in each)
        name = next(iter(matrices))
        if self._keeps_fp8(role) and (stored := Fp8Matrix.released(name, each, tilings)):
            self.notes.add("kept the release's FP8 weights as they are")
            self.kept_fp8 += count
        elif self.recipe.rounds_to_fp8(role):
            stored = Fp8Matrix.rounded(each, tilings)
        else:
            return []
        self.weight_count += count
        widened = []
        for name, weights in zip(matrices, stored, strict=True):
            codes, scales = (
                self.initializer(f"{name}.{n}", t) for n, t in weights.tensors().items()
            )
            widened.append(fp8.widen(self, codes, scales, weights.tiling, self.dtype))
        return widened

    def _keeps_fp8(self, role: Role) -> bool:
        return self.keeps_fp8 and role not in ("exact", "gate")

    def matrix(self, name: str, matrix: LazyMatrix, role: Role) -> ir.Value | Quantised:
        """Store a matrix as the recipe has it for this role."""
        if scheme := self.recipe.scheme(name, role, (matrix.rows, matrix.columns)):
            return self.rounded(name, matrix, scheme)
        shape = (matrix.rows, matrix.columns) if role == "embedding" else ()
        return self.dense(f"{name}.weight", matrix, shape)

    def linear(self, x: ir.Value, name: str, role: Role, *parts: LazyMatrix) -> ir.Value:
        """`x` times the transpose of the stacked `parts`."""
        matrix = stack(parts)
        if integers := matrix.integers:
            if integers.order is not None:
                order = self.initializer(f"{name}.order", ir.tensor(integers.order))
                x = self.op("Gather", x, order, axis=-1)
            return self.product(x, self.released(name, integers))
        coded = any(part.integers or (part.fp8 and self._keeps_fp8(role)) for part in parts)
        if coded and not matrix.fp8 and len(parts) > 1:  # of several layouts
            products = [self.linear(x, f"{name}.{i}", role, part) for i, part in enumerate(parts)]
            return self.op("Concat", *products, axis=-1)
        if weights := self.in_fp8(role, {name: matrix}):
            return self.contrib("FusedMatMul", x, *weights, transB=1)
        return self.product(x, self.matrix(name, matrix, role))

    def product(self, x: ir.Value, weight: ir.Value | Quantised) -> ir.Value:
        if isinstance(weight, ir.Value):
            if self.transposes:
                return self.op("MatMul", x, self.widened(weight))
            return self.contrib("FusedMatMul", x, self.widened(weight), transB=1)
        assert weight.codes.shape is not None
        rows, blocks, _ = weight.codes.shape.numpy()
        return self.contrib(
            "MatMulNBits",
            x,
            weight.codes,
            weight.scales,
            weight.zero_points,
            K=blocks * weight.scheme.block,
            N=rows,
            bits=weight.scheme.bits,
            block_size=weight.scheme.block,
            accuracy_level=self.accuracy_level,
        )

    @property
    def accuracy_level(self) -> int:
        return _INT8_ARITHMETIC if self.options.device == "cpu" else 0
