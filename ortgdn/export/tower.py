"""The vision tower, as a graph that sees one image or video a run."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.families.family import Family
from ortgdn.export.graph import Graph
from ortgdn.export.matrix import LazyMatrix, computed
from ortgdn.export.options import ExportOptions
from ortgdn.export.quantize.recipe import Recipe
from ortgdn.export.rotary import read_frequencies
from ortgdn.export.source import CheckpointFolders
from ortgdn.folder import TOWER_INPUTS, TOWER_OUTPUT
from ortgdn.fusions.projection import ProjectionPass
from ortgdn.graph.builder import typed
from ortgdn.graph.dtypes import FLOAT
from ortgdn.jsonfile import Settings
from ortgdn.schemas import CONTRIB_DOMAIN
from ortgdn.vision.settings import COLOURS, VisionSettings

_PATCHES = "visual.patch_embed.proj"
_EPSILON = 1e-6
_DEFAULTS = {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "num_position_embeddings": 2304,
    "out_hidden_size": 3584,
    "patch_size": 16,
    "spatial_merge_size": 2,
    "temporal_patch_size": 2,
}


@dataclass(frozen=True)
class ExportedTower:
    model: ir.Model
    settings: VisionSettings


def build_tower(
    source: CheckpointFolders, family: Family, checkpoint: Checkpoint, options: ExportOptions
) -> ExportedTower | None:
    """None if the checkpoint has no tower, or one that its language model cannot use."""
    if "vision_config" not in family.whole or f"{_PATCHES}.weight" not in checkpoint:
        return None
    try:
        config = family.whole.section("vision_config").with_defaults(_DEFAULTS)
        settings = VisionSettings.of_checkpoint(
            source.folders,
            patch_size=config.integer("patch_size", most=256),
            temporal_patch_size=config.integer("temporal_patch_size", most=64),
            merge_size=config.integer("spatial_merge_size", most=64),
        )
        graph = TowerGraph(family, options, checkpoint, config, settings)
        with checkpoint.uncounted():
            graph.build()
    except OrtgdnError as error:  # the language model is no worse for it
        family.notes.append(f"the vision tower does not fit: {error}")
        return None
    if options.device == "cpu" and options.ops == "mixer":  # CUDA would run cuBLAS either way
        ProjectionPass()(graph.model)
    family.notes += ["kept the vision tower, for images and video", *graph.notes]
    return ExportedTower(graph.model, settings)


class TowerGraph(Graph):
    """Activations are `[patches, width]`. `MultiHeadAttention` without a mask works in tiles on
    both providers, so memory is linear in the patches."""

    def __init__(
        self,
        family: Family,
        options: ExportOptions,
        checkpoint: Checkpoint,
        config: Settings,
        settings: VisionSettings,
    ) -> None:
        super().__init__(family.config, options, Recipe(options))
        self.stored_type = options.element_type
        if options.quantize and options.device == "cpu" and options.dtype == "fp32":
            self.stored_type = ir.DataType.BFLOAT16  # as published, and half the file
        if self.dtype == ir.DataType.FLOAT16:
            self.dtype = self.stored_type = ir.DataType.BFLOAT16
            self.notes.add("the vision tower runs in bf16, since its activations can overflow fp16")
        self._checkpoint, self._given, self._settings = checkpoint, config, settings
        self._width = config.integer("hidden_size")
        self._heads = config.integer("num_heads", most=1024)
        config.choice("hidden_act", "gelu_pytorch_tanh")
        if self._width % (4 * self._heads):
            raise config.invalid("hidden_size", "a multiple of 4 times num_heads")
        if config.integer("out_hidden_size") != self.config.hidden_size:
            raise config.invalid("out_hidden_size", f"the text's {self.config.hidden_size}")

    def build(self) -> None:
        settings, width = self._settings, self._width
        patch = COLOURS, settings.temporal_patch_size, settings.patch_size, settings.patch_size
        patches, tokens = ir.SymbolicDim("patches"), ir.SymbolicDim("image_tokens")
        pixels = self.input(TOWER_INPUTS[0], FLOAT, [patches, math.prod(patch)])
        grid = self.input(TOWER_INPUTS[1], ir.DataType.INT64, [1, 3])
        pictures, *sides = self.split(self.reshape(grid, [3]), [1, 1, 1])
        self._by_picture = self.op("Concat", pictures, self.constant([-1, width]), axis=0)
        self._rotation = self._angles(sides)

        weight = _flattened(self._checkpoint.matrix(f"{_PATCHES}.weight", width, *patch), width)
        x = self._product(self.cast(pixels, FLOAT, self.dtype), _PATCHES, weight)
        bias = self._vector(f"{_PATCHES}.bias", width)
        repeats = self.op("Concat", pictures, self.constant([1]), axis=0)
        residual = self.cast(self.op("Tile", self._places(sides), repeats), FLOAT, self.dtype)
        for index in range(self._given.integer("depth", most=1024)):
            name = f"visual.blocks.{index}"
            x, residual = self._add_and_norm(f"{name}.norm1", x, bias, residual)
            x, bias = self._attention(f"{name}.attn", x)
            x, residual = self._add_and_norm(f"{name}.norm2", x, bias, residual)
            inner = self._given.integer("intermediate_size")
            x = self.contrib("FastGelu", *self._linear(f"{name}.mlp.linear_fc1", x, inner, width))
            x, bias = self._linear(f"{name}.mlp.linear_fc2", x, width, inner)
        x, _ = self._add_and_norm("visual.merger.norm", x, bias, residual)

        joined, size = settings.merge_size**2 * width, self.config.hidden_size
        x = self.reshape(x, [-1, joined])
        x = self.op("Add", *self._linear("visual.merger.linear_fc1", x, joined, joined))
        x = self.op("Gelu", x)  # the exact one, unlike the blocks'
        x = self.op("Add", *self._linear("visual.merger.linear_fc2", x, size, joined))
        self.output(TOWER_OUTPUT, typed(self.cast(x, self.dtype, FLOAT), FLOAT, [tokens, size]))

    def _attention(self, name: str, x: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Its output and that's bias. It stays within each picture."""
        width, parts = self._width, []
        weight = self._checkpoint.matrix(f"{name}.qkv.weight", 3 * width, width)
        biases = self._checkpoint.array(f"{name}.qkv.bias", 3 * width)
        for part, rows in zip("qkv", np.arange(3 * width).reshape(3, -1), strict=True):
            bias = self.small(f"{name}.{part}.bias", biases[rows])
            heads = self.op("Add", self._product(x, f"{name}.{part}", weight.take(rows)), bias)
            heads = self.op("Reshape", heads, self._by_picture)
            if part != "v":
                heads = self.contrib("RotaryEmbedding", heads, *self._rotation)
            parts.append(heads)
        attended = self.contrib("MultiHeadAttention", *parts, num_heads=self._heads)
        return self._linear(f"{name}.proj", self.reshape(attended, [-1, width]), width, width)

    def _angles(self, sides: Sequence[ir.Value]) -> list[ir.Value]:
        """`RotaryEmbedding`'s first position, and its tables with a row for each patch. Half of a
        head's angles follow the patch's row, and half its column."""
        count = self._width // self._heads // 4
        _, frequencies = read_frequencies(self._given.section("rope_parameters"), count)
        halves = np.kron(np.eye(2), frequencies)
        down, across = (
            self.op("Mul", self._counting(side), self.constant(half, FLOAT))
            for side, half in zip(sides, halves, strict=True)
        )
        grid = self.op("Add", self.unsqueeze(down, 1), across)
        angles = self._by_token(grid, sides[1], 2 * count)
        tables = (self.cast(self.op(name, angles), FLOAT, self.dtype) for name in ("Cos", "Sin"))
        return [self.constant([0]), *tables]

    def _places(self, sides: Sequence[ir.Value]) -> ir.Value:
        """Float `[patches, width]`: the learned square of positions, stretched over the picture."""
        count, width = self._given.integer("num_position_embeddings"), self._width
        if (size := math.isqrt(count)) ** 2 != count:
            raise self._given.invalid("num_position_embeddings", "a square")
        table = self._checkpoint.array("visual.pos_embed.weight", count, width)
        square = self.small("visual.pos_embed.weight", table.reshape(size, -1), self.stored_type)
        down, across = (self._bilinear(side, size) for side in sides)
        rows = self.op("MatMul", down, self.cast(square, self.stored_type, FLOAT))
        grid = self.op("MatMul", across, self.reshape(rows, [-1, size, width]))
        return self._by_token(grid, sides[1], width)

    def _bilinear(self, side: ir.Value, size: int) -> ir.Value:
        """`[side, size]`: the share of each of `size` points in each of `side`, ends aligned."""
        one = self.constant(1, FLOAT)
        steps = self.op("Max", self.op("Sub", self.op("Cast", side, to=int(FLOAT)), one), one)
        scaled = self.op("Mul", self._counting(side), self.constant(size - 1, FLOAT))
        apart = self.op("Sub", self.op("Div", scaled, steps), self.constant(range(size), FLOAT))
        return self.op("Relu", self.op("Sub", one, self.op("Abs", apart)))

    def _counting(self, side: ir.Value) -> ir.Value:
        """Float `[side, 1]`."""
        count = self.op("Range", self.constant(0), self.op("Squeeze", side), self.constant(1))
        return self.unsqueeze(self.op("Cast", count, to=int(FLOAT)), 1)

    def _by_token(self, grid: ir.Value, columns: ir.Value, width: int) -> ir.Value:
        """From `[rows, columns, width]` to the patches' order, in which a token's are together."""
        merge = self._settings.merge_size
        across = self.op("Div", columns, self.constant([merge]))
        shape = self.constant([-1, merge]), across, self.constant([merge * width])
        cut = self.op("Reshape", grid, self.op("Concat", *shape, axis=0))
        return self.reshape(self.op("Transpose", cut, perm=[0, 2, 1, 3]), [-1, width])

    def _add_and_norm(
        self, name: str, x: ir.Value, bias: ir.Value, residual: ir.Value
    ) -> tuple[ir.Value, ir.Value]:
        """The normalised sum of the three, and that sum."""
        gain, shift = (self._vector(f"{name}.{part}", self._width) for part in ("weight", "bias"))
        normalised, *statistics, total = self.node(
            "SkipLayerNormalization",
            *(x, residual, gain, shift, bias),
            outputs=4,
            domain=CONTRIB_DOMAIN,
            epsilon=_EPSILON,
        ).outputs
        for unused in statistics:
            unused.name = ""
        return normalised, total

    def _linear(self, name: str, x: ir.Value, rows: int, columns: int) -> tuple[ir.Value, ir.Value]:
        """The product, and the bias that the next op is to add."""
        weight = self._checkpoint.matrix(f"{name}.weight", rows, columns)
        return self._product(x, name, weight), self._vector(f"{name}.bias", rows)

    def _product(self, x: ir.Value, name: str, weight: LazyMatrix) -> ir.Value:
        stored = self.streamed(f"{name}.weight", weight, self.stored_type)
        return self.op("Gemm", x, self.widened(stored), transB=1)

    def _vector(self, name: str, size: int) -> ir.Value:
        return self.small(name, self._checkpoint.array(name, size))


def _flattened(kernel: LazyMatrix, rows: int) -> LazyMatrix:
    """A convolution whose stride is its size is one product."""
    each = kernel.rows // rows

    def read(indices: Array) -> Array:
        pieces = kernel.read((indices[:, None] * each + np.arange(each)).ravel(), np.float32)
        return pieces.reshape(len(indices), -1)

    return computed(rows, each * kernel.columns, read)
