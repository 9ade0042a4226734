"""Rewriting a traced decoder into its step graph."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import onnx_ir as ir
from onnx_ir.passes.common import NameFixPass, RemoveUnusedNodesPass

from ortgdn import schemas
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.packing.declared_ops import Declared
from ortgdn.fusions.packing.layout import Layout
from ortgdn.fusions.packing.spec import Form, PoolSpec, StepSpec
from ortgdn.fusions.packing.trace import Trace
from ortgdn.graph.builder import Builder, dtype_of
from ortgdn.graph.dtypes import FLOAT, INT32
from ortgdn.graph.flow import Flow
from ortgdn.graph.matching import LOOKUPS, attribute_values
from ortgdn.reference.sampling import OPTIONS, SETTINGS
from ortgdn.schemas import MOST_ALTERNATIVES
from ortgdn.schemas.step import PoolKind


class StepWriter(Builder):
    def __init__(self, model: ir.Model, trace: Trace, verify_tokens: int, *, logs: bool) -> None:
        super().__init__("step")
        self._model, self._graph, self._trace = model, model.graph, trace
        self._layouts, self._verify_tokens = dict(trace.layouts), verify_tokens
        self._logs = logs or verify_tokens > 0
        self._inputs: dict[str, ir.Value] = {}
        self._outputs: list[ir.Value] = []
        self._pools: list[PoolSpec] = []
        self._forms: dict[str, Form] = {}
        self._gathered: set[ir.Value] = set()
        """Values of which only the tokens that need logits are read."""
        self._uncommitted: dict[tuple[Any, ...], list[tuple[list[ir.Value], list[ir.Value]]]]
        self._uncommitted = defaultdict(list)

    def write(
        self, ids: ir.Value, logits: ir.Value, taps: Sequence[str], block_size: int
    ) -> StepSpec:
        trace, vocab_size = self._trace, self._layouts[logits].size(-1)
        embedding = trace.embedding(ids)
        width = self._layouts[embedding].size(-1) if embedding else None
        self._forms = _forms(vocab_size, width or 1)
        for value in (*self._graph.inputs, *self._graph.outputs):
            value.name = f"{value.name}/padded"

        # Each rewrite redirects all readers of a value, those that earlier ones made among them.
        for value, source in trace.views.items():
            self._make_view(value, source)
        tapped = {name: self._tap(name) for name in taps}
        needed = [*self._outputs, *filter(None, [embedding])]
        needed += (value for declared in trace.stateful for value in declared.node.outputs)
        self._keep_rows(self._sample(logits), needed)
        for declared in trace.stateful:
            self._pack(declared.op, declared.logged if self._logs and declared.logged else declared)
        self._commit()
        if embedding:
            self._replace_embeddings(embedding)
        self._read_ids(ids)
        self._finish()
        limits = (declared.positions for declared in trace.stateful)
        return StepSpec(
            pools=tuple(self._pools),
            words=self._forms,
            taps=tapped,
            vocab_size=vocab_size,
            embedding_size=width,
            positions=min(filter(None, limits), default=None),
            block_size=block_size,
            verifies=self._verify_tokens > 0,
            host_weights=_host_weights(self._graph),
        )

    def _make_view(self, value: ir.Value, source: ir.Value) -> None:
        """Turn the node that gives `value` into a reshape that suits any number of tokens."""
        node = value.producer()
        assert node is not None
        node.op_type = "Reshape"
        node.attributes.clear()
        node.resize_inputs(2)
        node.replace_input_with(0, source)
        node.replace_input_with(1, self.constant(self._layouts[value].pattern))

    def _sample(self, logits: ir.Value) -> ir.Node:
        op = schemas.ops()["Sample"]
        given = {"logits": logits, "latest": self._words_at("latest")}
        absent = () if self._verify_tokens else ("drafts", "first_rows")
        inputs = {
            port.name: given.get(port.name) or self._input(port.name)
            for port in op.inputs
            if port.name not in absent
        }
        node = self.library_node(op.name, inputs, len(op.outputs))
        for port, value in zip(op.outputs, node.outputs, strict=True):
            self._output(value, port.name, self._forms.get(port.name, Form()).dtype)
        return node

    def _tap(self, name: str) -> Form:
        value = next((value for value in self._layouts if value.name == name), None)
        if value is None:
            raise DeclinedError(f"it has lost the value {name}, which its drafter reads")
        layout = self._layouts[value]
        self._output(value, name, layout.dtype)
        return Form(layout.dtype, layout.pattern)

    def _pack(self, source: schemas.Op, declared: Declared) -> None:
        """Give a node with states the requests' bounds, and pools in the place of its states.
        `source` is the op that it has run so far."""
        op, step, old = declared.op, declared.step, declared.node
        given = zip((port.name for port in source.inputs), old.inputs, strict=False)
        inputs = {name: x for name, x in given if x and name not in step.drops}
        dropped = {a.name for a in source.attributes} - {a.name for a in op.attributes}
        attributes = {name: x for name, x in attribute_values(old).items() if name not in dropped}
        attributes |= step.attributes
        for name in inputs.keys() & step.tokens:
            x = inputs[name]
            inputs[name] = self.reshape(x, [-1]) if name in step.ids else self._as_tokens(x)
        inputs |= {name: self._input(name) for name in step.takes}
        if step.wanted and self._gathered.issuperset(self._layouts.keys() & old.outputs):
            inputs[step.wanted] = self._input("rows")
        for name, state in step.states.items():
            inputs[name] = self._pool(state.kept_by, declared.rows[name])
        updates = [state.update for state in step.states.values() if state.update]
        if undo := step.undo:
            attributes[undo.capacity] = self._verify_tokens
            inputs = {name: x for name, x in inputs.items() if name not in undo.takes}
            inputs |= {name: self._input(name) for name in undo.takes if self._verify_tokens}
        elif self._verify_tokens > step.rewinds and any(
            state.kept_by == "slots" for state in step.states.values()
        ):
            raise DeclinedError(f"{op.name} cannot undo rejected drafts: use no drafter")

        names = [p.name for p in op.outputs if self._verify_tokens or p.name not in updates]
        node = self.library_node(op.name, inputs, len(names), **attributes)
        outputs = dict(zip(names, node.outputs, strict=True))
        for port in op.outputs:
            if port.name in outputs and port.type in declared.types:
                outputs[port.name].dtype = declared.types[port.type]
        for name, state in step.states.items():
            self._succeed(inputs[name], outputs[state.output])
        for port, value in zip(source.outputs, old.outputs, strict=False):
            if layout := self._layouts.get(value):
                self._redirect(
                    value.uses(), self.reshape(outputs[port.name], layout.pattern), layout
                )
        if undo and self._verify_tokens:
            states = [outputs[state.output] for state in step.states.values() if state.update]
            alike = (undo.op, *declared.rows.values())
            self._uncommitted[alike].append((states, [outputs[name] for name in updates]))

    def _commit(self) -> None:
        for (name, *_), layers in self._uncommitted.items():
            accepted = next(value for value in self._outputs if value.name == "accepted")
            states = [state for own, _ in layers for state in own]
            operands = (value for own, updates in layers for value in (*own, *updates))
            domain, slots = schemas.ops()[name].domain, self._input("state_slots")
            node = self.node(name, accepted, slots, *operands, outputs=len(states), domain=domain)
            for state, committed in zip(states, node.outputs, strict=True):
                self._succeed(state, committed)

    def _replace_embeddings(self, embedding: ir.Value) -> None:
        layout, readers = self._layouts[embedding], list(embedding.uses())
        tokens = self.unsqueeze(self._input("embedding_rows"), 1)
        places = self.op("Expand", tokens, self.constant([1, layout.size(-1)]))
        rows = self.cast(self._input("embeddings"), FLOAT, layout.dtype)
        # CUDA's ScatterND would print a warning whenever a model is loaded.
        mixed = self.op("ScatterElements", self._as_tokens(embedding), places, rows, axis=0)
        self._redirect(readers, self.reshape(mixed, layout.pattern), layout)

    def _read_ids(self, ids: ir.Value) -> None:
        """Only a lookup takes them as int32, which spares it a cast."""
        layout = self._layouts[ids]
        narrow = self.reshape(self._words_at("places"), layout.pattern)
        wide = self.cast(narrow, INT32, layout.dtype)
        for node, index in list(ids.uses()):
            looks_up = index == 1 and node.op_type in LOOKUPS
            node.replace_input_with(index, narrow if looks_up else wide)

    def _finish(self) -> None:
        """Put the new nodes in, and take out all that they leave unused."""
        graph, model, padded = self._graph, self._model, list(self._graph.inputs)
        graph.inputs.extend(self._inputs.values())
        graph.outputs[:] = self._outputs
        graph.extend(self.nodes)
        graph.sort()
        RemoveUnusedNodesPass()(model)
        for value in padded:
            assert not value.uses(), f"the trace let {value.name} pass"
            graph.inputs.remove(value)
        for node in graph:
            node.overload = ""
            for value in node.outputs:
                value.shape = None
        for identifier in [key for key in model.functions if key[0] == schemas.DOMAIN]:
            del model.functions[identifier]
        model.opset_imports.setdefault(schemas.DOMAIN, 1)
        NameFixPass()(model)

    def _keep_rows(self, sampler: ir.Node, needed: Sequence[ir.Value]) -> None:
        """After the last node that is `needed` for every token, those without logits can go."""
        flow, logits = Flow(self._graph), sampler.inputs[0]
        assert logits is not None
        head = set(flow.ancestry(needed)[0])
        tail, entries = flow.ancestry([logits], lambda value: value.producer() in head)
        later = {*tail, sampler}
        for entry in entries:
            if (layout := self._layouts.get(entry)) and layout.tokens:
                readers = [use for use in entry.uses() if use.node in later]
                if head.isdisjoint(entry.consumers()) and entry not in self._outputs:
                    self._gathered.add(entry)
                self._redirect(readers, self._rows_of(entry, layout), layout)

    def _rows_of(self, value: ir.Value, layout: Layout) -> ir.Value:
        sizes, axis = layout.shape(1), layout.axis or 0
        flat = self.reshape(value, [math.prod(sizes[:axis]), -1, math.prod(sizes[axis:])])
        return self.reshape(self.op("Gather", flat, self._input("rows"), axis=1), layout.pattern)

    def _words_at(self, places: str) -> ir.Value:
        return self.op("Gather", self._input("words"), self._input(places))

    def _as_tokens(self, value: ir.Value) -> ir.Value:
        return self.reshape(value, [-1, self._layouts[value].size(-1)])

    def _redirect(
        self, readers: Iterable[tuple[ir.Node, int]], new: ir.Value, layout: Layout
    ) -> None:
        self._layouts[new] = layout
        for node, index in list(readers):
            node.replace_input_with(index, new)

    def _input(self, name: str, dtype: ir.DataType | None = None) -> ir.Value:
        kind = ir.TensorType(dtype or self._forms.get(name, Form()).dtype)
        return self._inputs.setdefault(name, ir.Value(name=name, type=kind))

    def _output(self, value: ir.Value, name: str, dtype: ir.DataType) -> None:
        value.name, value.dtype = name, dtype
        self._outputs.append(value)

    def _pool(self, kind: PoolKind, row: Layout) -> ir.Value:
        name = f"{kind}.{len(self._pools)}"
        self._pools.append(PoolSpec(kind, [name], row.dtype, row.pattern))
        return self._input(name, row.dtype)

    def _succeed(self, state: ir.Value, successor: ir.Value) -> None:
        """Make `successor` an output that shares the buffer of `state`."""
        self._output(successor, name := f"{state.name}'", dtype_of(state))
        next(pool for pool in self._pools if state.name in pool.names).names.append(name)


def _host_weights(graph: ir.Graph) -> tuple[str, ...]:
    def is_on_host(node: ir.Node, index: int) -> bool:
        op = schemas.op_of(node.domain, node.op_type)
        return op is not None and index < len(op.inputs) and op.inputs[index].on_host

    weights = graph.initializers.items()
    return tuple(name for name, value in weights if any(is_on_host(*use) for use in value.uses()))


def _forms(vocab_size: int, width: int) -> dict[str, Form]:
    return {
        "position_ids": Form(INT32, (3, -1)),
        "embeddings": Form(FLOAT, (-1, width)),
        "settings": Form(FLOAT, (-1, SETTINGS)),
        "options": Form(INT32, (-1, OPTIONS)),
        "adjustments": Form(INT32, (-1, 2)),
        "biases": Form(FLOAT),
        "masks": Form(INT32, (-1, -(-vocab_size // 32))),
        "proposals": Form(FLOAT, (-1, vocab_size)),
        "logprobs": Form(FLOAT, (-1, 1 + MOST_ALTERNATIVES)),
        "alternatives": Form(INT32, (-1, MOST_ALTERNATIVES)),
    }
