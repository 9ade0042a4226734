"""Holding a node of the library against what its schema declares of tokens and states."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgdn import schemas
from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.packing.layout import MIXES, Layout, Tokens
from ortgdn.fusions.packing.stock_ops import Outputs, Site
from ortgdn.graph.dims import static_dims
from ortgdn.graph.dtypes import FLOAT_TYPES
from ortgdn.graph.matching import behind, made_by, operand
from ortgdn.schemas import Op, onnx_shapes
from ortgdn.schemas.step import State, Step

_HINTS = frozenset({"capture_count", "max_length"})
"""Inputs that change neither the results nor the states."""


@dataclass(frozen=True)
class Declared:
    """A node that keeps to its declaration."""

    node: ir.Node
    op: Op
    step: Step
    types: dict[str, ir.DataType]
    """What its type variables stand for, where tokens or the schema say so."""
    positions: int | None
    rows: dict[str, Layout]
    """Of each state: one slot or block."""
    logged: "Declared | None" = None
    """The same node as the op that `Step.logged` names."""


def read(site: Site, op: Op, step: Step, block_size: int) -> tuple[Declared, Outputs]:
    node = site.node
    inputs = {port.name: x for port, x in zip(op.inputs, node.inputs, strict=False) if x}
    outputs = {port.name: x for port, x in zip(op.outputs, node.outputs, strict=False)}
    attributes = {each.name: site.attribute(each.name, each.default) for each in op.attributes}
    attributes |= step.attributes
    for name, required in step.requires.items():
        if attributes[name] != required:
            raise DeclinedError(f"has {name}={attributes[name]}")

    layouts: dict[str, Layout] = {}
    counted = {*step.takes, *step.drops, *(step.undo.takes if step.undo else ())}
    for name, value in inputs.items():
        if name in counted:
            _require_plain(site, name, value)
        elif name not in step.states:
            layouts[name] = site.layout_of(value)
    site.weights(layout for name, layout in layouts.items() if name not in step.tokens)
    tokens = {name: layouts[name] for name in step.tokens if name in layouts}
    for name in tokens.keys() & step.ids:
        tokens[name] = tokens[name]._replace(dims=(*tokens[name].dims, 1))
    first = next(iter(tokens.values()))
    if not first.tokens or len({layout.resized(-1).dims for layout in tokens.values()}) > 1:
        raise DeclinedError(MIXES)
    if step.states and not (first.is_row and first.tokens == Tokens()):
        raise DeclinedError("does not get all tokens, a row each")

    shapes: dict[str, Any] = {name: [*layout.pattern] for name, layout in layouts.items()}
    dtypes = {"float": ir.DataType.FLOAT} | {name: x.dtype for name, x in layouts.items()}
    for name, state in step.states.items():
        _require_carried(name, inputs.get(name), outputs.get(state.output))
        shapes[name] = static_dims(inputs[name])
        dtypes[name] = inputs[name].dtype or ir.DataType.UNDEFINED
    names = {**attributes, **shapes, "block_size": block_size}
    rows = {name: _row(name, state, names, dtypes) for name, state in step.states.items()}

    shapes |= {name: [None, *row.dims] for name, row in rows.items()}
    shapes |= {name: [None] for name in step.takes}
    found = onnx_shapes.RULES[op.name](shapes, attributes)
    of_states = {name for each in step.states.values() for name in (each.output, each.update)}
    widths = [None if name in of_states else found[name][-1] for name in outputs]
    types = {
        name: ir.DataType[kinds[0].upper()]
        for name, kinds in op.types.items()
        if kinds in (["float"], ["int32"])
    }
    types |= {port.type: dtypes[port.name] for port in op.inputs if port.name in tokens}
    results = [
        Layout(types.get(port.type, first.dtype), first.resized(-1, width).dims)
        if isinstance(width, int)
        else None
        for port, width in zip(op.outputs, widths, strict=False)
    ]
    positions = layouts[step.positions].size(0) if step.positions in layouts else None
    declared = Declared(node, op, step, types, positions, rows)
    if step.logged:
        declared = dataclasses.replace(declared, logged=_as_logged(declared, names, dtypes))
    return declared, results


def _as_logged(plain: Declared, names: dict[str, Any], dtypes: dict[str, ir.DataType]) -> Declared:
    op = schemas.ops()[plain.step.logged]
    assert op.step is not None
    rows = {name: _row(name, state, names, dtypes) for name, state in op.step.states.items()}
    return dataclasses.replace(plain, op=op, step=op.step, rows=rows)


def _row(name: str, state: State, names: dict[str, Any], dtypes: dict[str, ir.DataType]) -> Layout:
    dims = eval(state.row, {"__builtins__": {}}, names)  # the text is the schema's, not a model's
    if not (all(isinstance(dim, int) for dim in dims) and dtypes[state.type] in FLOAT_TYPES):
        raise DeclinedError(f"has a {name} whose shape or type is not declared")
    return Layout(dtypes[state.type], tuple(dims))


def _require_plain(site: Site, role: str, value: ir.Value) -> None:
    """The engine gives its own lengths and positions, so the decoder's must mean the same."""
    if role in _HINTS:
        return
    for call, given in zip(site.books.calls, site.books.values(value), strict=True):
        if not any(np.array_equal(given.ravel(), right) for right in call.plain(role)):
            raise DeclinedError(f"gets other {role} than a request's own, from {value.name}")


def _require_carried(name: str, past: ir.Value | None, present: ir.Value | None) -> None:
    """A state must come from an input and go to that input's output, at most in another float."""
    source = past and _uncast(past)
    if not (source and source.is_graph_input() and source.dtype in FLOAT_TYPES):
        maker = source and source.producer()
        through = f", but from the {maker.op_type} node {maker.name}" if maker else ""
        raise DeclinedError(f"does not get its {name} from an input of the model{through}")
    assert source.graph is not None
    suffix = str(source.name).partition(".")[2]  # past.0.conv goes with present.0.conv
    named = (x for x in source.graph.outputs if x.name == f"present.{suffix}")
    if not (output := next(named, None)):
        raise DeclinedError(f"takes {source.name}, but the model has no present.{suffix}")
    if (result := _uncast(output)) is not present:
        through = f" but by the {n.op_type} node {n.name}" if (n := result.producer()) else ""
        raise DeclinedError(f"takes {source.name}, and present.{suffix} is not made by it{through}")


def _uncast(value: ir.Value) -> ir.Value:
    """Behind at most one `Cast`."""
    cast = made_by(value := behind(value, "Identity"), "Cast")
    return behind(operand(cast), "Identity") if cast else value
