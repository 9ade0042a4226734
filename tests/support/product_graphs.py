"""Small graphs of norms, products and experts, as the exporters write them."""

import numpy as np
import onnx_ir as ir

from ortgdn.graph.builder import Builder, typed
from ortgdn.schemas import CONTRIB_DOMAIN
from support.op_products import DENSE, matrix

FLOAT, FLOAT16 = ir.DataType.FLOAT, ir.DataType.FLOAT16
HIDDEN, WIDTH = 64, 128
EPSILON = 0.25


class Source(Builder):
    """A graph with the input `x`, whose inner values declare neither types nor shapes."""

    def __init__(self, dtype=FLOAT, opset=21, tokens=("B", "S")):
        super().__init__("source")
        self.dtype, self.opset, self.rng = dtype, opset, np.random.default_rng(0)
        self.x = typed(ir.Value(name="x"), dtype, [*tokens, HIDDEN])

    def model(self, *outputs):
        for output in outputs:
            typed(output, output.dtype or self.dtype, [None] * len(self.x.shape))
        graph = ir.Graph(
            [self.x],
            outputs,
            nodes=self.nodes,
            initializers=self.weights,
            opset_imports={"": self.opset, CONTRIB_DOMAIN: 1},
            name="source",
        )
        return ir.to_proto(ir.Model(graph, ir_version=10))

    def feed(self):
        shape = [2, 3, HIDDEN][-len(self.x.shape) :]
        return {"x": self.rng.standard_normal(shape).astype(self.dtype.numpy())}

    def contrib(self, op_type, *inputs, **attributes):
        return self.op(op_type, *inputs, domain=CONTRIB_DOMAIN, **attributes)

    def array(self, array):
        return self.weight(ir.tensor(np.ascontiguousarray(array)))

    def random(self, *shape, dtype=None):
        values = self.rng.standard_normal(shape) / np.sqrt(shape[0])
        return self.array(values.astype((dtype or self.dtype).numpy()))

    def gain(self, dtype=None):
        return self.array(self.rng.uniform(0.5, 1.5, HIDDEN).astype((dtype or self.dtype).numpy()))

    def stored(self, form, *shape):
        """A matrix's weights, scales and zero points, with its floats cast to the graph's type."""
        arrays = matrix(self.rng, "", form, self.dtype.numpy(), *shape)
        parts = [self.array(array) for array in arrays.values()]
        parts = [
            self.cast(part, part.dtype, self.dtype) if part.dtype.is_floating_point() else part
            for part in parts
        ]
        return [*parts, None, None][:3]

    def linear(self, x, rows, columns=HIDDEN, form=None, **attributes):
        """A `MatMul`, or for a `form` the product that our exporter writes."""
        if form is None:
            return self.op("MatMul", x, self.random(columns, rows))
        inputs = self.stored(form, rows, columns)
        if not form.bits:
            return self.contrib("FusedMatMul", x, *inputs, transB=1, **attributes)
        sizes = {"K": columns, "N": rows, "bits": form.bits, "block_size": form.block_size}
        return self.contrib("MatMulNBits", x, *inputs, **sizes, **attributes)

    def norm(self, x, style="simplified", *, axis=-1, power=2):
        if style in ("simplified", "standard"):
            op_type = "RMSNormalization" if style == "standard" else "SimplifiedLayerNormalization"
            return self.op(op_type, x, self.gain(), axis=axis, epsilon=EPSILON)
        wide = self.op("Cast", x, to=FLOAT)
        square = self.op("Pow", wide, self.constant(power, FLOAT))
        if self.opset < 18:
            mean = self.op("ReduceMean", square, axes=[axis])
        else:
            mean = self.op("ReduceMean", square, self.constant([axis]))
        root = self.op("Sqrt", self.op("Add", mean, self.constant(EPSILON, FLOAT)))
        if style == "reciprocal":  # Qwen3.5 applies its gain in float
            unit = self.op("Mul", wide, self.op("Reciprocal", root))
            return self.cast(self.op("Mul", unit, self.gain(FLOAT)), FLOAT, self.dtype)
        if style == "one_over":
            unit = self.op("Mul", wide, self.op("Div", self.constant(1, FLOAT), root))
        else:
            unit = self.op("Div", wide, root)
        return self.op("Mul", self.gain(), self.cast(unit, FLOAT, self.dtype))

    def skip_norm(self, x, skip, bias=None):
        """The norm of a sum, and the sum."""
        outputs = self.node(
            "SkipSimplifiedLayerNormalization",
            *(x, skip, self.gain(), bias),
            outputs=4,
            domain=CONTRIB_DOMAIN,
            epsilon=EPSILON,
        ).outputs
        outputs[1].name = outputs[2].name = ""
        return outputs[0], outputs[3]

    def silu(self, x):
        return self.op("Mul", x, self.op("Sigmoid", x))

    def swiglu(self, x, style="sigmoid", **linear):
        if style == "split":
            gate, up = self.split(self.linear(x, 2 * WIDTH, **linear), [WIDTH, WIDTH])
        else:
            gate, up = (self.linear(x, WIDTH, **linear) for _ in range(2))
        if style == "quick":
            return self.op("Mul", up, self.contrib("QuickGelu", gate, alpha=1.0))
        return self.op("Mul", self.silu(gate), up)

    def feed_forward(self, x, style="sigmoid", **linear):
        return self.linear(self.swiglu(x, style, **linear), HIDDEN, WIDTH, **linear)

    def routed(self, x, form=DENSE, *, bias=None, router=None, router_input=None, **attributes):
        logits = self.reshape(self.linear(router_input or x, 4, form=router), [-1, 4])
        first, second = self.stored(form, 4, 2 * WIDTH, HIDDEN), self.stored(form, 4, HIDDEN, WIDTH)
        if bias is not None:
            bias = self.array(np.full((4, 2 * WIDTH), bias, self.dtype.numpy()))
        attributes = {"k": 2, "activation_type": "swiglu", "swiglu_fusion": 1, **attributes}
        if not form.bits:
            return self.contrib("MoE", x, logits, first[0], bias, second[0], **attributes)
        inputs = [*first[:2], bias, *second[:2], *[None] * 4, first[2], second[2]]
        sizes = {"expert_weight_bits": form.bits, "block_size": form.block_size}
        return self.contrib("QMoE", x, logits, *inputs, **sizes, **attributes)

    def with_shared(self, routed, x, style="sigmoid", *, gated_add=False, **linear):
        shared, weight = (
            self.feed_forward(x, style, **linear),
            self.op("Sigmoid", self.linear(x, 1)),
        )
        if gated_add:
            return self.contrib("GatedAdd", routed, shared, weight)
        return self.op("Add", routed, self.op("Mul", shared, weight))
