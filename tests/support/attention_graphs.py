"""One attention layer in stock ops, in the forms of onnxruntime-genai's builder and near them."""

import numpy as np
import onnx_ir as ir

from ortgdn.graph.builder import Builder, typed
from ortgdn.reference.rotary import mrope_axes
from ortgdn.schemas import CONTRIB_DOMAIN

FLOAT, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
HIDDEN, HEADS, KV_HEADS, PAIRS, POSITIONS = 24, 4, 2, 8, 40
CONTRIB = {"domain": CONTRIB_DOMAIN}


class Layer(Builder):
    """`rotary` is `mrope`, `plain`, `lookup`, `inside` or None.

    `edits` maps a place to a function of this builder and the value there. `attention` and `turn`
    are further attributes of those two nodes.
    """

    def __init__(
        self, rotary="mrope", *, dtype=FLOAT, size=32, layout=1, edits=(), attention=(), turn=()
    ):
        super().__init__("layer")
        self.rotary, self.dtype, self.size, self.layout = rotary, dtype, size, layout
        self.edits, self.turn, self.random = dict(edits), dict(turn), np.random.default_rng(0)
        cache = ["B", KV_HEADS, "past", "head_size"]
        self.inputs = {
            name: typed(ir.Value(name=name), kind, dims)
            for name, kind, dims in [
                ("x", dtype, ["B", "S", HIDDEN]),
                ("position_ids", INT64, ["B", "S"] if rotary == "plain" else [3, "B", "S"]),
                ("past_key", dtype, cache),
                ("past_value", dtype, cache),
                ("last", INT32, ["B"]),
                ("total", INT32, []),
            ]
        }
        angles = self.random.uniform(0, 7, (POSITIONS, PAIRS))
        kind = dtype if rotary == "inside" else FLOAT
        self.tables = [self.stored(function(angles), kind) for function in (np.cos, np.sin)]
        self.outputs = self.attend(dict(attention))

    def stored(self, array, dtype=None):
        return self.weight(ir.tensor(array.astype((dtype or self.dtype).numpy())))

    def at(self, place, value):
        return self.edits[place](self, value) if place in self.edits else value

    def attend(self, attributes):
        size, widths = self.size, [2 * HEADS * self.size, *[KV_HEADS * self.size] * 2]
        matrix = self.stored(self.random.normal(0, 0.3, (HIDDEN, sum(widths))))
        both, key, value = self.split(self.op("MatMul", self.inputs["x"], matrix), widths)
        query, gate = self.split(self.reshape(both, [0, 0, HEADS, 2 * size]), [size, size])
        query, gate = (self.reshape(x, [0, 0, HEADS * size]) for x in (query, gate))
        inside = self.rotary == "inside"
        output, *presents = self.node(
            "GroupQueryAttention",
            self.prepared("query", query, HEADS),
            self.prepared("key", key, KV_HEADS),
            self.at("value", value),
            *(self.at(x, self.inputs[x]) for x in ("past_key", "past_value", "last", "total")),
            *(self.tables if inside else [None, None]),
            *self.at("more inputs", []),
            outputs=3,
            **CONTRIB,
            **{"num_heads": HEADS, "kv_num_heads": KV_HEADS, "do_rotary": int(inside)} | attributes,
        ).outputs
        factor = self.at("factor", self.op("Sigmoid", self.at("gate", gate)))
        gated = self.op("Mul", self.at("output", output), factor)
        return [gated, *(self.at("present", x) for x in presents)]

    def prepared(self, name, x, heads):
        gain = self.stored(self.random.uniform(0.5, 2, self.size))
        x = self.at(f"{name} heads", self.reshape(self.at(name, x), [0, -1, self.size]))
        x = self.op("SimplifiedLayerNormalization", x, gain, epsilon=self.at(f"{name} eps", 1e-2))
        x = self.at(f"normalised {name}", self.reshape(x, [0, -1, heads * self.size]))
        if self.rotary in ("inside", None):
            return x
        x, ids = (
            self.cast(x, self.dtype, FLOAT),
            self.at(f"{name} ids", self.inputs["position_ids"]),
        )
        options = {"num_heads": heads, "rotary_embedding_dim": 2 * PAIRS, **CONTRIB, **self.turn}
        if self.rotary == "mrope":
            options |= {"mrope_section": [3, 3, 2], "mrope_layout": self.layout}
            x = self.op("MRotaryEmbedding", x, ids, *self.tables, **options)
        elif self.rotary == "plain":
            x = self.op("RotaryEmbedding", x, ids, *self.tables, **options)
        else:
            x = self.looked_up(x, ids, heads, options)
        return self.at(f"rotated {name}", self.cast(x, FLOAT, self.dtype))

    def looked_up(self, x, ids, heads, options):
        axes = self.at("axes", mrope_axes(PAIRS, ["sectioned", "interleaved"][self.layout], 3, 2))

        def rows(table):
            def along(axis):
                picked = self.op("Gather", ids, self.constant([axis]))
                return self.op("Gather", table, self.op("Squeeze", picked, self.constant([0])))

            chosen = along(0)
            for axis in (1, 2):
                mask = self.constant(axes == axis, ir.DataType.BOOL)
                chosen = self.op("Where", mask, along(axis), chosen)
            return self.reshape(self.at("angles", chosen), [-1, PAIRS])

        tokens = self.dim(x, 0), self.dim(x, 1)
        count = self.op("Range", self.constant([0]), self.op("Mul", *tokens), self.constant([1]))
        order = self.op("Reshape", self.at("count", count), self.op("Concat", *tokens, axis=0))
        x = self.op("Transpose", self.reshape(x, [0, 0, heads, self.size]), perm=[0, 2, 1, 3])
        x = self.op("RotaryEmbedding", x, order, *map(rows, self.tables), **options)
        return self.reshape(self.op("Transpose", x, perm=[0, 2, 1, 3]), [0, 0, -1])

    def model(self):
        for name, value in zip(("y", "present_key", "present_value"), self.outputs, strict=True):
            value.name, value.dtype = name, self.dtype
        graph = ir.Graph(
            list(self.inputs.values()),
            self.outputs,
            nodes=self.nodes,
            initializers=self.weights,
            opset_imports={"": 21, CONTRIB_DOMAIN: 1},
            name="layer",
        )
        return ir.Model(graph, ir_version=10)

    def steps(self, session):
        """The outputs of a right-padded prompt and of two decode steps, at random positions."""
        random, dtype, results = np.random.default_rng(1), self.dtype.numpy(), []
        caches = [np.zeros((2, KV_HEADS, 0, self.size), dtype)] * 2
        for tokens, last in [(6, [5, 2]), (1, [6, 3]), (1, [7, 4])]:
            axes = () if self.rotary == "plain" else (3,)
            feed = {
                "x": random.standard_normal((2, tokens, HIDDEN)).astype(dtype),
                "position_ids": random.integers(POSITIONS, size=(*axes, 2, tokens)),
                "past_key": caches[0],
                "past_value": caches[1],
                "last": np.array(last, np.int32),
                "total": np.array(last[0] + 1, np.int32),
            }
            output, *caches = session.run(None, feed)
            results += [output, *caches]
        return results
