"""Seeded edits of a decoder's graph, of the kinds that users make and that tools leave."""

import onnx_ir as ir

from ortgdn.graph.builder import END, Builder
from ortgdn.graph.flow import Flow, Kind

FLOAT, INT64 = ir.DataType.FLOAT, ir.DataType.INT64


class Editor(Builder):
    """Each method changes a value `x`, and may well make a graph that cannot run."""

    def __init__(self, random):
        super().__init__("edit")
        self.random = random

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def axis(self):
        return self.pick(0, 1, 2, -1, -2)

    def scale(self, x):
        return self.op("Mul", x, self.constant(self.pick(0.5, -1, 1, 3), FLOAT))

    def vector(self, x):
        shape = self.pick([64], [1, 64], [128], [1, 1, 1], [12, 1], [1, 1, 1, 1], [64, 1])
        return self.op(
            self.pick("Add", "Mul"), x, self.constant(self.random.normal(size=shape), FLOAT)
        )

    def function(self, x):
        return self.op(self.pick("Tanh", "Relu", "Identity", "Neg", "Sigmoid", "Round"), x)

    def rounding(self, x):
        narrow = self.pick(ir.DataType.INT32, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)
        return self.op("Cast", self.op("Cast", x, to=int(narrow)), to=int(FLOAT))

    def along(self, x):
        kind, axis = self.pick("Softmax", "LpNormalization", "CumSum", "ReduceMean"), self.axis()
        if kind == "CumSum":
            return self.op(kind, x, self.constant(axis))
        if kind == "ReduceMean":
            return self.op("Sub", x, self.op(kind, x, self.constant([axis])))
        return self.op(kind, x, axis=axis)

    def regroup(self, x):
        """A norm or a softmax in another shape, which may put several tokens in a row."""
        shape = self.pick([-1, 64], [-1, 16], [1, -1], [0, -1, 8], [2, -1], [-1, 128], [0, 0, -1])
        y = self.reshape(x, shape)
        y = self.op("Mul", y, self.op("Softmax", y, axis=self.pick(-1, -1, 0, 1)))
        return self.op("Reshape", y, self.op("Shape", x))

    def scramble(self, x):
        turned = self.op("Transpose", x, perm=self.pick([0, 2, 1], [1, 0, 2], [0, 1, 3, 2]))
        return self.op("Reshape", turned, self.op("Shape", x))

    def reverse(self, x):
        bounds = (self.constant([i]) for i in (-1, -END, self.axis(), -1))
        return self.op("Slice", x, *bounds)

    def window(self, x):
        start, stop = self.pick((-4, END), (-1, END), (0, 20), (1, END), (0, END), (-20, END))
        return self.slice(x, start, stop, self.axis())

    def roll(self, x):
        axis = self.axis()
        return self.op("Concat", self.slice(x, 1, END, axis), self.slice(x, 0, 1, axis), axis=axis)

    def one_token(self, x):
        return self.op("Add", x, self.op("Gather", x, self.constant([self.pick(0, -1)]), axis=1))

    def by_length(self, x):
        return self.op("Mul", x, self.op("Cast", self.dim(x, self.pick(0, 1, 2)), to=int(FLOAT)))

    def count(self, x):
        kind, number = self.pick(
            ("Add", 1), ("Add", 0), ("Min", 14), ("Mul", 2), ("Mod", 16), ("Max", 3)
        )
        return self.op(kind, x, self.constant(number, self.pick(INT64, ir.DataType.INT32)))


_CHANGES = """scale vector function rounding along regroup scramble reverse window roll one_token
    by_length count count""".split()  # noqa: SIM905
_ATTRIBUTES = {
    "GroupQueryAttention": {
        "local_window_size": [5, -1],
        "softcap": [0.5, 0.0],
        "scale": [0.9],
        "rotary_interleaved": [1],
        "smooth_softmax": [1],
        "do_rotary": [0],
    },
    "GatedAttention": {"scale": [0.9], "epsilon": [0.5], "mrope_height": [1]},
    "RotaryEmbedding": {"interleaved": [1], "scale": [2.0]},
    "MRotaryEmbedding": {"interleaved": [1], "mrope_layout": [0]},
    "SimplifiedLayerNormalization": {"axis": [1, 2], "epsilon": [0.5]},
    "Split": {"axis": [2]},
}


def edit(graph, random):
    """Make one change, and describe it."""
    editor, flow = Editor(random), Flow(graph)
    values = [*graph.inputs, *(x for node in graph for x in node.outputs)]
    values = [
        x for x in values if flow.kind(x) != Kind.CONSTANT and (x.uses() or x.is_graph_output())
    ]
    ends = [x for x in values if x.is_graph_input() or x.is_graph_output()]
    value = editor.pick(*(ends if random.random() < 0.2 else values))
    kind = editor.pick(*_CHANGES, "attribute", "rewire", "rewire")
    if kind == "attribute":
        node = editor.pick(*(node for node in graph if node.op_type in _ATTRIBUTES))
        name, choices = editor.pick(*_ATTRIBUTES[node.op_type].items())
        node.attributes.add(ir.convenience.convert_attribute(name, editor.pick(*choices)))
        return f"{name} of {node.name}"
    readers = list(value.uses())
    if random.random() < 0.3 and readers:
        readers = [editor.pick(*readers)]
    if kind == "rewire":
        earlier = [x for x in values[: values.index(value)] if x.producer() is not value.producer()]
        new = editor.op("Identity", editor.pick(*earlier[-8:] or graph.inputs))
    else:
        new = getattr(editor, kind)(value)
    for node, index in readers:
        node.replace_input_with(index, new)
    if value.is_graph_output():
        name, value.name = value.name, f"{value.name}/before"
        new.name, new.type, new.shape = name, value.type, value.shape
        graph.outputs[graph.outputs.index(value)] = new
    graph.extend(editor.nodes)
    graph.sort()
    return f"{kind} of {value.name}"
