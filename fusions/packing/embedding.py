"""Joining a decoder that takes `inputs_embeds` to the model that makes them.

That model looks the tokens up, and then puts images' rows in. A step does the latter itself, so
only the lookup is taken.
"""

import dataclasses

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass

from ortgdn.errors import OrtgdnError
from ortgdn.folder import EMBEDS_NAME
from ortgdn.graph.builder import dims_of, dtype_of, typed
from ortgdn.graph.editing import add_weight
from ortgdn.graph.flow import Flow, subgraphs
from ortgdn.modelfile.origin import ORIGIN

_IDS = "input_ids"
_RESHAPES = ("Reshape", "Flatten")
_KEEPING_THEIR_FIRST = ("ScatterND", "ScatterElements", "Identity", "Cast", *_RESHAPES)
"""Where there are no images."""


def join_embedding(decoder: ir.Model, embedding: ir.Model) -> None:
    """Make `decoder` take `input_ids`. Its weights and the table stay in their files."""
    graph = decoder.graph
    inputs = {value.name: value for value in graph.inputs}
    if not (embeds := inputs.get(EMBEDS_NAME)):
        return
    if embedding.functions:
        InlinePass()(embedding)
    flow = Flow(embedding.graph)
    rows = _lookup(flow, embedding.graph.outputs[0])
    if not (ids := inputs.get(_IDS)):
        ids = typed(ir.Value(name=_IDS), ir.DataType.INT64, dims_of(embeds)[:-1])
        graph.inputs.append(ids)
    nodes, leaves = flow.ancestry([rows])
    copies: dict[ir.Value | None, ir.Value | None] = {None: None}
    for leaf in leaves:
        copies[leaf] = ids if leaf.name == _IDS else _copy(leaf)
        if leaf.name != _IDS and (weight := copies[leaf]):
            add_weight(graph, weight)
    joined = []
    for node in nodes:
        copies |= zip(node.outputs, outputs := [*map(_copy, node.outputs)], strict=True)
        operands, name = [copies[x] for x in node.inputs], f"embedding/{node.name}"
        attributes = node.attributes.values()
        joined.append(
            ir.Node(node.domain, node.op_type, operands, attributes, outputs=outputs, name=name)
        )
        decoder.opset_imports.setdefault(node.domain, embedding.opset_imports.get(node.domain, 1))
    if rows.dtype != embeds.dtype:
        joined.append(ir.node("Cast", [copies[rows]], {"to": int(dtype_of(embeds))}))
    graph.insert_before(graph[0], joined)
    embeds.replace_all_uses_with(typed(joined[-1].outputs[0], dtype_of(embeds), dims_of(embeds)))
    graph.inputs.remove(embeds)
    versions = decoder.meta[ORIGIN].versions | embedding.meta[ORIGIN].versions
    decoder.meta[ORIGIN] = dataclasses.replace(decoder.meta[ORIGIN], versions=versions)


def _lookup(flow: Flow, value: ir.Value) -> ir.Value:
    """What `value` is for text. It follows from the token ids alone."""

    def inputs_of(x: ir.Value) -> set[str | None]:
        leaves = flow.ancestry([x])[1]
        return {leaf.name for leaf in leaves if not leaf.is_initializer()}

    flattened = False
    while node := value.producer():
        branches = any(map(subgraphs, flow.ancestry([value])[0]))
        plain = inputs_of(value) == {_IDS} and not branches
        if plain and not (flattened and node.op_type in (*_RESHAPES, "Identity")):
            return value
        flattened |= node.op_type in _RESHAPES
        if node.op_type == "Where":
            kept = [x for x in node.inputs[1:] if x and inputs_of(x) == {_IDS}]
        else:
            kept = [x for x in node.inputs[:1] if x and node.op_type in _KEEPING_THEIR_FIRST]
        if len(kept) != 1:
            break
        [value] = kept
    where = f"at its {node.op_type} node {node.name}" if node else f"in {value.name}"
    raise OrtgdnError(f"the lookup of {_IDS} cannot be told from the images' rows, {where}")


def _copy(value: ir.Value) -> ir.Value:
    """A weight keeps its name, by which a drafting head finds it. Other shapes have symbols."""
    known = value.shape if value.const_value else None
    name = value.name if value.const_value else f"embedding/{value.name}"
    return ir.Value(name=name, type=value.type, shape=known, const_value=value.const_value)
