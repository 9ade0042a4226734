"""Small seeded changes to one layer of a model: half show at once, half only rarely."""

import numpy as np
import onnx_ir as ir

from ortgdn.fusions.gated_delta_mixer.region import anchor_of, find_region, is_depthwise_conv
from ortgdn.graph.builder import END, Builder
from ortgdn.graph.flow import Flow, Kind, nested
from ortgdn.graph.matching import literal

FLOAT = ir.DataType.FLOAT
SWAPS = {
    "Mul": "Add",
    "Add": "Sub",
    "Sub": "Add",
    "Div": "Mul",
    "Exp": "Sigmoid",
    "Sigmoid": "Tanh",
    "Softplus": "Relu",
    "Sqrt": "Identity",
    "Neg": "Identity",
    "ReduceMean": "ReduceMax",
}
_LONGEST = {"unrolled steps": 1, "unrolled chunks": 64}


def insert(value, change, build=None):
    """Pass `value` through `change(build, value)`."""
    build, uses = build or Builder(f"{value.name}/inserted"), list(value.uses())
    new = change(build, value)
    value.producer().append(build.nodes)
    for node, index in uses:
        node.replace_input_with(index, new)


class Mutant:
    """Changes `model` in place."""

    def __init__(self, model, seed):
        self.model, self.random, self.build = model, np.random.default_rng(seed), Builder("mutant")
        self.flow = flow = Flow(model.graph)
        conv = self.pick([n for n in model.graph.all_nodes() if is_depthwise_conv(n, flow)])
        region = find_region(conv, anchor_of(conv, flow), flow)
        self.tokens = region.sources[0].value
        self.nodes = [*(source.value.producer() for source in region.sources)]
        self.nodes += [node for node in nested(region.nodes) if node.op_type != "Constant"]
        self.longest = _LONGEST.get(region.form, 700)
        self.sizes = [(2, min(self.longest, 9)), (1, min(self.longest, 64))]
        """Batch sizes and lengths, among them one at which the change shows."""
        self.marker = None
        """A node that must stay, as no input of the whole model is sure to reach its threshold."""
        change = self.pick(RARE if seed % 2 else COMMON)
        change(self)
        self.name = change.__name__
        model.graph.sort()

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def node(self, wanted):
        """Each kind of node is as likely as another, however often a loop was unrolled."""
        nodes = [node for node in self.nodes if wanted(node)]
        op_type = self.pick(sorted({node.op_type for node in nodes}))
        return self.pick([node for node in nodes if node.op_type == op_type])

    def activation(self):
        node = self.node(
            lambda n: (
                self.flow.kind(n.outputs[0]) == Kind.DATA
                and n.op_type != "Greater"
                and n.outputs[0].uses()
                and not n.outputs[0].is_graph_output()
            )
        )
        return node.outputs[0]

    def insert(self, change):
        """Pass an activation through `change`, in float."""

        def in_float(build, old):
            return build.op("CastLike", change(build.op("Cast", old, to=int(FLOAT))), old)

        insert(self.activation(), in_float, self.build)

    def number(self, value):
        return self.build.constant(value, FLOAT)

    def size(self, axis):
        return self.build.op(
            "Gather", self.build.op("Shape", self.tokens), self.build.constant(axis)
        )

    def spoiled(self, x):
        """Often without a constant, which would give it away."""
        build = self.build
        return self.pick(
            [
                lambda: build.op("Neg", x),
                lambda: build.op("Add", x, x),
                lambda: build.op("Mul", x, self.number(0.5)),
            ]
        )()

    def rare_size(self):
        """An axis, and a size on it that is now among `sizes`."""
        if self.longest == 1 or self.random.random() < 0.4:
            batch = self.pick([2, 3, 4, 5, 9, 17])
            self.sizes.append((batch, min(self.longest, 3)))
            return 0, batch
        length = self.pick([n for n in (3, 17, 37, 64, 100, 131, 257, 513) if n <= self.longest])
        self.sizes.append((1, length))
        return 1, length


def swap_op(m):
    node = m.node(lambda node: node.op_type in SWAPS)
    node.op_type = SWAPS[node.op_type]


def drop_node(m):
    value = m.activation()
    operand = m.pick([x for x in value.producer().inputs if m.flow.kind(x) == Kind.DATA][:1])
    value.replace_all_uses_with(operand)


def alter_constant(m):
    def small(value):
        return literal(value) is not None and 0 < literal(value).size < 5000

    node = m.node(lambda node: any(map(small, node.inputs)))
    index = m.pick([i for i, value in enumerate(node.inputs) if small(value)])
    tensor = literal(node.inputs[index])
    array = np.array(tensor.numpy())
    place = m.pick([slice(None), m.random.integers(array.size)])
    if tensor.dtype.is_floating_point():
        array.flat[place] = array.flat[place] * m.pick([-1, 0.5, 1.05, 10]) + m.pick([0, 0, 0.1])
    else:
        array.flat[place] = array.flat[place] ^ array.dtype.type(1)
    node.replace_input_with(index, m.build.constant(array, tensor.dtype))
    node.prepend(m.build.nodes)


def alter_attribute(m):
    def changeable(node):
        return sorted(node.attributes.keys() & {"epsilon", "scale", "activation", "qk_l2_norm"})

    node = m.node(changeable)
    name = m.pick(changeable(node))
    old = node.attributes[name].value
    new = {"activation": "none", "qk_l2_norm": 0}.get(name)
    new = (old or 1.0) * m.pick([0.5, 100.0]) if new is None else new
    node.attributes[name] = ir.convenience.convert_attribute(name, new)


def insert_node(m):
    op_type = m.pick(["Neg", "Relu", "Tanh", "Abs", "Identity"])
    m.insert(lambda x: m.build.op(op_type, x))


def insert_constant(m):
    op_type, number = m.pick([("Mul", 1.02), ("Mul", 1), ("Mul", 2), ("Add", 0.01), ("Add", 0)])
    m.insert(lambda x: m.build.op(op_type, x, m.number(number)))


def expose_value(m):
    value = m.activation()
    value.dtype = value.dtype or FLOAT
    if value.graph is m.model.graph:
        m.model.graph.outputs.append(value)


def branch_on_size(m):
    build, (axis, limit) = m.build, m.rare_size()

    def change(x):
        size, bound = m.size(axis), build.constant(limit)
        rare = m.pick(
            [
                lambda: build.op("GreaterOrEqual", size, bound),
                lambda: build.op("Equal", size, bound),
                lambda: build.op("Equal", build.op("Mod", size, bound), build.constant(0)),
                lambda: build.op("Equal", build.op("Min", size, bound), bound),
                lambda: build.op("Cast", build.op("Div", size, bound), to=int(ir.DataType.BOOL)),
            ]
        )()
        return build.op("Where", rare, m.spoiled(x), x)

    m.insert(change)


def count_past_size(m):
    """No comparison: a number that is 0 below a size, and 1 at it."""
    build, (axis, limit) = m.build, m.rare_size()

    def change(x):
        size, one = m.size(axis), build.constant(1)
        count = m.pick(
            [
                lambda: build.op("Div", size, build.constant(limit)),
                lambda: build.op("Size", build.op("Range", build.constant(limit - 1), size, one)),
                lambda: build.op(
                    "Size", build.slice(build.positions(m.tokens, axis), limit - 1, END)
                ),
                lambda: build.op(
                    "Floor",
                    build.op("Div", build.op("Cast", size, to=int(FLOAT)), m.number(limit)),
                ),
            ]
        )()
        return build.op("Sub", x, build.op("Mul", x, build.op("Cast", count, to=int(FLOAT))))

    m.insert(change)


def spoil_tail(m):
    """Whatever lies past a limit on the first or second axis."""
    build, (axis, limit) = m.build, m.rare_size()

    def change(x):
        head, tail = build.slice(x, 0, limit - 1, axis), build.slice(x, limit - 1, END, axis)
        return build.op("Concat", head, m.spoiled(tail), axis=axis)

    m.insert(change)


def bind_on_values(m):
    op, limit = m.build.op, m.pick([8, 50, 1e3, 6e4, 1e6, 1e9])

    def change(x):
        big, band = m.number(limit), op("Abs", op("Sub", x, m.number(0.37)))
        y = m.pick(
            [
                lambda: op("Min", x, big),
                lambda: op("Max", x, m.number(-limit)),
                lambda: op("Clip", x, m.number(-limit), big),
                lambda: op("Where", op("Greater", x, big), m.spoiled(x), x),
                lambda: op("Where", op("Less", band, m.number(1e-3 / limit)), m.spoiled(x), x),
                lambda: op("Mul", big, op("Tanh", op("Div", x, big))),
                lambda: op("Mul", x, op("Sigmoid", op("Sub", big, x))),
                lambda: op("Sub", x, op("Softplus", op("Sub", x, big))),
                lambda: op("Add", x, op("Mul", op("Mul", x, x), m.number(limit**-2))),
            ]
        )()
        m.marker = y.producer().name
        return y

    m.insert(change)


COMMON = [swap_op, drop_node, alter_constant, alter_attribute, insert_node, insert_constant]
COMMON += [expose_value]
RARE = [branch_on_size, count_past_size, spoil_tail, bind_on_values, bind_on_values]
