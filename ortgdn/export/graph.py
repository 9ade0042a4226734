"""The graph under construction: its interface, its weights and its matrix products."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.config import ModelConfig
from ortgdn.export.matrix import Array, Matrix, StreamedTensor
from ortgdn.export.options import ExportOptions
from ortgdn.export.quantize import BLOCK_SIZE, QuantisedMatrix
from ortgdn.fusions.builder import Builder, Dim, typed
from ortgdn.schemas import CONTRIB_DOMAIN

FLOAT = ir.DataType.FLOAT
BATCH: Dim = ir.SymbolicDim("batch_size")
SEQUENCE: Dim = ir.SymbolicDim("sequence_length")
TOTAL: Dim = ir.SymbolicDim("total_sequence_length")
_TYPES = {"fp32": FLOAT, "fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
_BITS = {None: None, "int4": 4, "int8": 8}
_LARGEST_FOLDED_BYTES = 2**30
"""The runtime widens a larger constant on every run, not once at load."""
_INT8_ARITHMETIC = 4


class Graph(Builder):
    def __init__(self, checkpoint: Checkpoint, config: ModelConfig, options: ExportOptions) -> None:
        super().__init__("model")
        self.checkpoint, self.config, self.options = checkpoint, config, options
        self.stored_type = _TYPES[options.dtype]
        # The CPU provider has no matrix product in half precision.
        self.dtype = self.stored_type if options.device == "cuda" else FLOAT
        self.bits = _BITS[options.quantize]
        graph = ir.Graph([], [], nodes=[], name="main", opset_imports={"": 21, CONTRIB_DOMAIN: 1})
        self.model = ir.Model(graph, ir_version=10, producer_name="ortgdn")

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
        value = typed(ir.Value(name=name, const_value=tensor), tensor.dtype, tensor.shape.numpy())
        self.model.graph.register_initializer(value)
        return value

    def small(self, name: str, array: Array, dtype: ir.DataType | None = None) -> ir.Value:
        return self.initializer(name, ir.tensor(array.astype((dtype or self.dtype).numpy())))

    def streamed(
        self, name: str, matrix: Matrix, dtype: ir.DataType, shape: Sequence[int] = ()
    ) -> ir.Value:
        shape = shape or (matrix.rows, matrix.columns)
        tensor = StreamedTensor(lambda: matrix.blocks(dtype.numpy()), dtype, shape)
        return self.initializer(name, tensor)

    def parameter(self, name: str, matrix: Matrix, shape: Sequence[int] = ()) -> ir.Value:
        """A matrix in the type of the activations, stored in the type that was asked for."""
        folds = matrix.rows * matrix.columns * self.dtype.itemsize < _LARGEST_FOLDED_BYTES
        stored = self.stored_type if folds else self.dtype
        return self.cast(self.streamed(name, matrix, stored, shape), stored, self.dtype)

    def quantised(self, name: str, matrix: Matrix, experts: int = 0) -> tuple[ir.Value, ir.Value]:
        """Codes and scales, shaped for MatMulNBits or, with `experts`, for QMoE."""
        assert self.bits is not None
        weights = QuantisedMatrix(matrix, self.bits, self.dtype)
        blocks, size = weights.blocks_per_row, weights.bytes_per_block
        rows = [experts, matrix.rows // experts] if experts else [matrix.rows]
        shape = [*rows, blocks * size] if experts else [*rows, blocks, size]
        codes = StreamedTensor(weights.codes, ir.DataType.UINT8, shape)
        scales = StreamedTensor(weights.scales, self.dtype, [*rows, blocks])
        return self.initializer(f"{name}.codes", codes), self.initializer(f"{name}.scales", scales)

    def linear(self, x: ir.Value, name: str, matrix: Matrix, *, exact: bool = False) -> ir.Value:
        """`x` times the transposed matrix, which is quantised if the model is, unless `exact`."""
        if self.bits is None or exact:
            return self.product(x, self.parameter(f"{name}.weight", matrix))
        return self.quantised_product(x, *self.quantised(name, matrix), matrix)

    def stored_linear(self, x: ir.Value, name: str, *shape: int, exact: bool = False) -> ir.Value:
        """`linear` with a matrix just as the checkpoint has it."""
        return self.linear(x, name, self.checkpoint.matrix(f"{name}.weight", *shape), exact=exact)

    def product(self, x: ir.Value, weight: ir.Value) -> ir.Value:
        return self.contrib("FusedMatMul", x, weight, transB=1)

    def quantised_product(
        self, x: ir.Value, codes: ir.Value, scales: ir.Value, matrix: Matrix
    ) -> ir.Value:
        return self.contrib(
            "MatMulNBits",
            x,
            codes,
            scales,
            K=matrix.columns,
            N=matrix.rows,
            bits=self.bits,
            block_size=BLOCK_SIZE,
            accuracy_level=self.accuracy_level,
        )

    @property
    def accuracy_level(self) -> int:
        return _INT8_ARITHMETIC if self.options.device == "cpu" else 0

    def norm_gain(self, name: str, size: int) -> Array:
        """These models store an RMS norm's gain as its distance from one."""
        return 1 + self.checkpoint.array(f"{name}.weight", size)

    def rms_norm(self, x: ir.Value, gain: ir.Value) -> ir.Value:
        epsilon = self.config.norm_epsilon
        return self.op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=epsilon)
