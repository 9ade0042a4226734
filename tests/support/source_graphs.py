"""Unfused gated delta net models, in the forms that exporters write."""

from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from ortgdn.fusions.layer import Geometry
from ortgdn.graph.builder import END, Builder
from ortgdn.schemas import CONTRIB_DOMAIN
from support.source_recurrences import RECURRENCES, subgraph

FLOAT = ir.DataType.FLOAT
HIDDEN = 32


@dataclass(frozen=True)
class Source:
    """A residual stack of layers from `inputs_embeds` to `hidden`. The fields choose the form."""

    recurrence: str = "scan"
    conv: str = "concat"  # "op", or "padded", which has no past states
    history: int = 4
    qk_norm: str = "epsilon"  # "clamp", "bare" or "lp"
    projections: str = "flat"  # "interleaved" as in Qwen3-Next
    weights: str = "plain"  # "transposed", "biased", "int4", or "int4_qkvz" with float gates
    masked: bool = False
    tiled_heads: bool = False
    conv_bias: bool = False
    gate: str = "silu"
    geometry: Geometry = field(default_factory=lambda: Geometry(2, 6, 16, 24))
    dtype: ir.DataType = FLOAT
    tokens: tuple = ("batch", "sequence")
    layers: int = 1
    in_branch: bool = False
    seed: int = 0

    def model(self):
        return _Writer(self).model()

    def proto(self):
        return ir.to_proto(self.model())

    def feed(self, batch=2, length=5, scale=1.0):
        random = np.random.default_rng(7)
        sizes = {"batch": batch, "sequence": length, "total": length + 3}
        feed = {}
        for value in self.model().graph.inputs:
            shape = [dim if isinstance(dim, int) else sizes[dim.value] for dim in value.shape]
            if value.name == "attention_mask":
                array = random.random(shape) < 0.7
            else:
                array = random.standard_normal(shape) * (1 if "recurrent" in value.name else scale)
            feed[value.name] = np.asarray(array).astype(value.dtype.numpy())
        return feed


class _Writer:
    def __init__(self, source):
        self.source, self.geometry, self.dtype = source, source.geometry, source.dtype
        self.build = Builder("source")
        self.random = np.random.default_rng(source.seed)
        self.inputs, self.presents = [], {}

    def model(self):
        source, build = self.source, self.build
        x = self.input("inputs_embeds", self.dtype, [*source.tokens, HIDDEN])
        mask = None
        if source.masked:
            whole = self.input("attention_mask", ir.DataType.INT64, [source.tokens[0], "total"])
            start = build.op("Neg", build.dim(x, 1))
            new = build.op("Slice", whole, start, build.constant([END]), build.constant([1]))
            mask = build.op("Cast", build.unsqueeze(new, -1), to=int(self.dtype))
        for index in range(source.layers):
            x = build.op("Add", x, self.layer(index, x, mask))
        outputs = {"hidden": (x, [*source.tokens, HIDDEN]), **self.presents}
        values, nodes = [value for value, _ in outputs.values()], build.nodes
        if source.in_branch:
            values, nodes = self.branch(values)
        for value, (name, (_, dims)) in zip(values, outputs.items(), strict=True):
            value.name, value.dtype, value.shape = name, self.dtype, ir.Shape(dims)
        opsets = {"": 17, CONTRIB_DOMAIN: 1}
        graph = ir.Graph(
            self.inputs, values, nodes=nodes, initializers=build.weights, opset_imports=opsets
        )
        graph.name = "source"
        return ir.Model(graph, ir_version=8)

    def branch(self, values):
        """The whole stack as one side of an `If`, as merged decoders have it."""
        outer, other = Builder("outer"), Builder("other")
        for value in values:
            value.dtype = self.dtype
        passed = [other.op("Identity", value) for value in self.inputs]
        node = outer.node(
            "If",
            outer.op("Greater", outer.dim(self.inputs[0], 1), outer.constant(0)),
            outputs=len(values),
            then_branch=subgraph([], values, self.build),
            else_branch=subgraph([], passed, other),
        )
        return list(node.outputs), outer.nodes

    def input(self, name, dtype, dims):
        self.inputs.append(ir.val(name, dtype, dims))
        return self.inputs[-1]

    def weight(self, *shape, mean=0.0, spread=1.0, dtype=None):
        array = self.random.normal(mean, spread, shape).astype((dtype or self.dtype).numpy())
        return self.build.weight(ir.tensor(array))

    def linear(self, x, depth, width, kind):
        build, spread = self.build, depth**-0.5
        if kind == "int4":
            codes = self.random.integers(256, size=(width, depth // 16, 8), dtype=np.uint8)
            zeros = self.random.integers(256, size=width * -(-depth // 32), dtype=np.uint8)
            return build.op(
                "MatMulNBits",
                x,
                build.weight(ir.tensor(codes)),
                self.weight(width, depth // 16, spread=spread / 6),
                build.weight(ir.tensor(zeros)),
                domain=CONTRIB_DOMAIN,
                K=depth,
                N=width,
                bits=4,
                block_size=16,
            )
        if kind == "transposed":
            stored = self.weight(width, depth, spread=spread)
            return build.op("MatMul", x, build.op("Transpose", stored, perm=[1, 0]))
        y = build.op("MatMul", x, self.weight(depth, width, spread=spread))
        return build.op("Add", y, self.weight(width)) if kind == "biased" else y

    def project(self, x, mask):
        build, geometry, weights = self.build, self.geometry, self.source.weights
        kinds = ("int4", "plain") if weights == "int4_qkvz" else (weights, weights)

        def linear(width, kind):
            y = self.linear(x, HIDDEN, width, kind)
            return y if mask is None else build.op("Mul", y, mask)

        channels, values, heads = (
            geometry.conv_channels,
            geometry.value_channels,
            geometry.value_heads,
        )
        if self.source.projections == "flat":
            big = [linear(width, kinds[0]) for width in (channels, values)]
            return [*big, linear(heads, kinds[1]), linear(heads, kinds[1])]

        def by_key_head(y, sizes):
            parts = build.split(build.reshape(y, [0, 0, geometry.key_heads, -1]), sizes)
            return [build.reshape(part, [0, 0, -1]) for part in parts]

        sizes = [geometry.key_size] * 2 + [values // geometry.key_heads] * 2
        q, k, v, z = by_key_head(linear(channels + values, kinds[0]), sizes)
        b, a = by_key_head(linear(2 * heads, kinds[1]), [heads // geometry.key_heads] * 2)
        return [build.op("Concat", q, k, v, axis=-1), z, b, a]

    def convolve(self, index, qkv):
        source, build, channels = self.source, self.build, self.geometry.conv_channels
        x = build.op("Transpose", qkv, perm=[0, 2, 1])
        weights = [self.weight(channels, 1, 4, spread=0.5)]
        weights.append(self.weight(channels, spread=0.2) if source.conv_bias else None)
        dims = [source.tokens[0], channels, 3 if source.conv == "op" else source.history]
        if source.conv == "padded":
            y = build.slice(build.op("Conv", x, *weights, group=channels, pads=[3, 3]), 0, -3)
        elif source.conv == "op":
            past = self.input(f"past.{index}.conv", self.dtype, dims)
            y, present = build.node(
                "CausalConvWithState", x, *weights, past, outputs=2, domain=CONTRIB_DOMAIN
            ).outputs
        else:
            joined = build.op(
                "Concat", self.input(f"past.{index}.conv", self.dtype, dims), x, axis=2
            )
            y = build.slice(build.op("Conv", joined, *weights, group=channels), dims[2] - 3, END)
            present = build.slice(joined, -dims[2], END)
        if source.conv != "padded":
            self.presents[f"present.{index}.conv"] = present, dims
        return build.op("Transpose", self.silu(y), perm=[0, 2, 1])

    def silu(self, x):
        return self.build.op("Mul", x, self.build.op("Sigmoid", x))

    def key_heads(self, x):
        """Normalised in float, and repeated to `[B, S, Hv, Dk]`."""
        build, geometry, form = self.build, self.geometry, self.source.qk_norm
        x = build.reshape(build.cast(x, self.dtype, FLOAT), [0, 0, -1, geometry.key_size])
        if form == "lp":
            x = build.op("LpNormalization", x, axis=-1, p=2)
        else:
            squares = build.op("ReduceSum", build.op("Mul", x, x), build.constant([-1]))
            if form == "epsilon":
                squares = build.op("Add", squares, build.constant(1e-6, FLOAT))
            norm = build.op("Sqrt", squares)
            if form == "clamp":
                norm = build.op("Max", norm, build.constant(1e-3, FLOAT))
            x = build.op("Div", x, norm)
        heads = np.arange(geometry.value_heads)
        ratio = geometry.value_heads // geometry.key_heads
        owners = heads % geometry.key_heads if self.source.tiled_heads else heads // ratio
        return build.op("Gather", x, build.constant(owners), axis=2)

    def layer(self, index, x, mask):
        source, build, geometry = self.source, self.build, self.geometry
        heads, by_head = geometry.value_heads, [0, 0, geometry.value_heads, geometry.value_size]
        qkv, z, b, a = self.project(x, mask)
        sizes = [geometry.key_channels] * 2 + [geometry.value_channels]
        q, k, v = build.split(self.convolve(index, qkv), sizes)
        q = build.op("Div", self.key_heads(q), build.constant(geometry.key_size**0.5, FLOAT))
        v = build.reshape(build.cast(v, self.dtype, FLOAT), by_head)
        shifted = build.op("Add", build.cast(a, self.dtype, FLOAT), self.weight(heads, dtype=FLOAT))
        rate = build.op("Neg", build.op("Exp", self.weight(heads, mean=-1, dtype=FLOAT)))
        g = build.op("Mul", rate, build.op("Softplus", shifted))
        beta = build.cast(build.op("Sigmoid", b), self.dtype, FLOAT)

        dims = [source.tokens[0], *geometry.state_shape("kv")]
        if source.conv == "padded":
            past = build.full(build.dim(x, 0), dims[1:], 0, FLOAT)
        else:
            past = self.input(f"past.{index}.recurrent", self.dtype, dims)
            past = build.cast(past, self.dtype, FLOAT)
        write = RECURRENCES[source.recurrence]
        o, present = write(build, geometry, q, self.key_heads(k), v, g, beta, past)
        self.presents[f"present.{index}.recurrent"] = build.cast(present, FLOAT, self.dtype), dims

        mean = build.op("ReduceMean", build.op("Mul", o, o), axes=[-1])
        root = build.op("Sqrt", build.op("Add", mean, build.constant(1e-6, FLOAT)))
        o = build.cast(build.op("Div", o, root), FLOAT, self.dtype)
        o = build.op("Mul", o, self.weight(geometry.value_size, mean=1, spread=0.2))
        gate = self.silu(z) if source.gate == "silu" else build.op("Sigmoid", z)
        y = build.op("Mul", build.reshape(o, [0, 0, -1]), gate)
        return self.linear(y, geometry.value_channels, HIDDEN, "plain")
