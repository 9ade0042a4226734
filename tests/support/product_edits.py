"""Seeded edits around a model's matrix products, such as people make to steer or adapt one."""

import numpy as np
import onnx_ir as ir

from ortgdn.fusions.products.matrices import is_product, read_product
from ortgdn.graph.builder import END, Builder

_SUMS = {"Add": 0, "SkipSimplifiedLayerNormalization": 3}


class Editor(Builder):
    """Makes one to four edits to `model`, in place. Half of the time it also forgets its shapes."""

    def __init__(self, model, seed):
        super().__init__("edit")
        self.graph, self.random = model.graph, np.random.default_rng(seed)
        self.places = {}
        """What products read and write, and the sums after them, with their widths and types."""
        for product in map(read_product, filter(is_product, self.graph)):
            form, dtype = product.matrix.form, product.matrix.dtype
            self.places[product.input] = form.columns, dtype
            self.places[product.output] = form.rows, dtype
            for node in product.output.consumers():
                for total in node.outputs[_SUMS.get(node.op_type, END) :][:1]:
                    self.places[total] = form.rows, dtype
        self.places = {v: size for v, size in self.places.items() if v.producer() and v.uses()}
        edits = [self.pick(EDITS) for _ in range(self.random.integers(1, 5))]
        for edit in edits:
            edit(self, self.pick(list(self.places)))
        self.names = [edit.__name__ for edit in edits]
        self.graph.extend(self.nodes)
        for weight in self.weights:
            self.graph.register_initializer(weight)
        self.graph.sort()
        if seed % 2:
            for value in (v for node in self.graph for v in node.outputs):
                if not value.is_graph_output():
                    value.type = value.shape = None

    def pick(self, choices):
        return choices[self.random.integers(len(choices))]

    def noise(self, like, *shape):
        values = self.random.normal(0, 0.1, (*shape, self.places[like][0]))
        return self.weight(ir.tensor(values.astype(self.places[like][1].numpy())))

    def before(self, value):
        """One of the places up to `value`."""
        order = {node: number for number, node in enumerate(self.graph)}
        earlier = [
            each for each in self.places if order[each.producer()] <= order[value.producer()]
        ]
        return self.pick(earlier[-6:])

    def add(self, value, term):
        """Give the readers of `value` its sum with `term()`."""
        uses = [use for use in value.uses() if use.node.graph is not None]
        total = self.op("Add", *[value, term()][:: self.pick([1, -1])])
        for node, index in uses:
            node.replace_input_with(index, total)

    def product(self, source, like, change=lambda x: x):
        return self.op("MatMul", change(source), self.noise(like, self.places[source][0]))


def one_vector_in_many_places(e, value):
    vector = e.noise(value, *e.pick([(), (1,), (1, 1)]))
    if e.pick([False, True]):
        vector = e.op("Tanh", vector)
    for each in [each for each in e.places if e.places[each] == e.places[value]]:
        if e.pick([False, True]):
            e.add(each, lambda: vector)


def adapter(e, value):
    e.add(value, lambda: e.product(e.before(value), value))


def adapter_of_one_token(e, value):
    e.add(value, lambda: e.product(e.before(value), value, lambda x: e.slice(x, 0, 1, axis=-2)))


def last_token_added(e, value):
    e.add(value, lambda: e.slice(value, -1, END, axis=-2))


def doubled(e, value):
    e.add(value, lambda: value)


def exposed(e, value):
    if not value.is_graph_output():
        value.dtype = e.places[value][1]
        e.graph.outputs.append(value)


def probed(e, value):
    result = e.product(value, value)
    result.dtype = e.places[value][1]
    e.graph.outputs.append(result)


def operands_swapped(e, _):
    for node in e.graph:
        if node.op_type in ("Mul", *_SUMS) and e.pick([False, True]):
            first, second = node.inputs[:2]
            node.replace_input_with(0, second)
            node.replace_input_with(1, first)


def routing_changed(e, _):
    for node in e.graph:
        if node.op_type in ("MoE", "QMoE"):
            node.attributes.add(ir.AttrInt64("normalize_routing_weights", e.pick([0, 1])))
            node.attributes.add(ir.AttrInt64("k", e.pick([1, 2, 4])))


EDITS = [
    *(one_vector_in_many_places, adapter, adapter_of_one_token, last_token_added, doubled),
    *(exposed, probed, operands_swapped, routing_changed),
]
