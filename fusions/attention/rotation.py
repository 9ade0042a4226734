"""Reading the tables, positions and M-RoPE sections of a stock rotation."""

import math
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from ortgdn.fusions.attention.layer import MOST_IN_A_SECTION, MROPE_LAYOUTS, Rotation, Sections
from ortgdn.fusions.attention.tensors import RESHAPES, Tensors
from ortgdn.fusions.base import DeclinedError, require_plain
from ortgdn.graph.builder import typed
from ortgdn.graph.dtypes import FLOAT, FLOAT_TYPES
from ortgdn.graph.matching import behind, literal, made_by, operand
from ortgdn.reference.rotary import mrope_axes
from ortgdn.schemas import CONTRIB_DOMAIN

_MOST_CHOICES = 8


@dataclass(frozen=True)
class _Lookup:
    """Rows of a table, one for each token."""

    table: ir.Value
    ids: ir.Value
    axes: tuple[int, ...] | None
    """The axis of `ids` that each column follows; None if there is only one."""


class Rotations:
    def __init__(self, tensors: Tensors, cache_type: ir.DataType, size: int) -> None:
        self.tensors, self.size = tensors, size
        self.harmless = (FLOAT, cache_type)
        """The types that a cast may round to: the op rounds its keys and queries as much."""

    def of_tables(self, cos: ir.Value, sin: ir.Value, sections: Sections) -> Rotation:
        cos, sin = self._table(cos), self._table(sin)
        ours, theirs = self.tensors[cos], self.tensors[sin]
        pairs = ours.shape[1]
        if ours != theirs or not 0 < 2 * pairs <= self.size:
            raise DeclinedError("its rotary tables differ in form, or do not fit its heads")
        if sections.layout not in MROPE_LAYOUTS or not all(
            0 <= count <= MOST_IN_A_SECTION for count in (sections.height, sections.width)
        ):
            raise DeclinedError("its M-RoPE sections are malformed")
        return Rotation(cos, sin, sections)

    def of_node(self, node: ir.Node, heads: int) -> Rotation:
        """What a `RotaryEmbedding` or `MRotaryEmbedding` does to tokens of so many `heads`."""
        if node.domain != CONTRIB_DOMAIN:
            raise DeclinedError(f"it rotates with a {node.op_type} that is not {CONTRIB_DOMAIN}'s")
        attributes, tokens = node.attributes, self.tensors.tokens
        ids, cos, sin = (operand(node, index) for index in (1, 2, 3))
        if len(tokens) == 1:  # packed tokens pose as one row
            ids = behind(ids, "Identity", "Unsqueeze")
        if node.op_type == "MRotaryEmbedding":
            _, height, width = attributes["mrope_section"].as_ints()
            sections = Sections(MROPE_LAYOUTS[attributes.get_int("mrope_layout", 0)], height, width)
            turn = replace(self.of_tables(cos, sin, sections), position_ids=ids, three_axes=True)
        elif self._counts_tokens(ids):
            turn = self._looked_up(cos, sin)
        elif self.tensors.shape(ids) == tokens:
            turn = replace(self.of_tables(cos, sin, Sections()), position_ids=ids)
        else:
            raise DeclinedError(f"it rotates by {ids.name}, which may not be one for each token")
        channels = 2 * self.tensors[turn.cos].shape[1]
        whole = (0,) if channels == self.size else ()
        plain = {"rotary_embedding_dim": (channels, *whole), "num_heads": (heads, *whole)}
        if not whole and not plain.keys() <= attributes.keys():
            raise DeclinedError(f"its {node.op_type} node does not say which channels it turns")
        free = ("mrope_section", "mrope_layout", "is_packed_batching")
        require_plain(node, free, {**plain, "scale": (1.0,)})
        return turn

    def _uncast(self, value: ir.Value) -> ir.Value:
        while (node := made_by(value, "Cast", "Identity")) and value in self.tensors:
            if self.tensors[value].dtype not in self.harmless:
                break
            value = operand(node)
        return value

    def _table(self, value: ir.Value) -> ir.Value:
        tensor = literal(value := self._uncast(value))
        if tensor is None or len(tensor.shape) != 2 or tensor.dtype not in FLOAT_TYPES:
            raise DeclinedError(f"its rotary table {value.name} is not stored in the model")
        return typed(value, tensor.dtype, tensor.shape.numpy())

    def _counts_tokens(self, ids: ir.Value) -> bool:
        """Whether the elements of `ids` are 0, 1, ... through all the tokens."""
        node = made_by(behind(ids, *RESHAPES), "Range")
        wanted = [[0], [math.prod(self.tensors.tokens)], [1]]
        return node is not None and list(map(self.tensors.numbers, node.inputs)) == wanted

    def _looked_up(self, cos: ir.Value, sin: ir.Value) -> Rotation:
        """A graph may look each token's angles up itself, and have the op take them in order."""
        first, second = (self._rows(self._unflattened(x), _MOST_CHOICES) for x in (cos, sin))
        if (first.ids, first.axes) != (second.ids, second.axes):
            raise DeclinedError("it looks its cosines and sines up by different positions")
        if self.tensors[first.ids].dtype != ir.DataType.INT64:
            raise DeclinedError(f"its positions {first.ids.name} are not int64")
        sections = Sections() if first.axes is None else _sections_of(first.axes)
        turn = self.of_tables(first.table, second.table, sections)
        return replace(turn, position_ids=first.ids, three_axes=first.axes is not None)

    def _unflattened(self, rows: ir.Value) -> ir.Value:
        node = made_by(rows := self._uncast(rows), "Reshape")
        if node and (self.tensors.shape(rows) or ())[:-1] == (math.prod(self.tensors.tokens),):
            return operand(node)
        raise _not_looked_up(rows)

    def _rows(self, rows: ir.Value, depth: int) -> _Lookup:
        tensors, rows = self.tensors, self._uncast(rows)
        node, shape = made_by(rows, "Gather", "Where"), tensors.shape(rows) or ()
        if node and shape[:-1] == tensors.tokens and node.op_type == "Gather":
            table = self._table(operand(node))
            ids = behind(operand(node, 1), "Identity", "Squeeze", "Unsqueeze")
            if (pick := made_by(ids, "Gather")) is None:
                return _Lookup(table, operand(node, 1), None)
            axis = tensors.numbers(operand(pick, 1))
            if axis in ([0], [1], [2]) and tensors.shape(operand(pick)) == (3, *tensors.tokens):
                return _Lookup(table, operand(pick), (*(axis or ()),) * shape[-1])
        elif node and shape[:-1] == tensors.tokens and depth:
            mask = literal(operand(node))
            yes, no = (self._rows(operand(node, index), depth - 1) for index in (1, 2))
            by_column = mask is not None and mask.size == shape[-1] == (1, *mask.shape)[-1]
            if mask and by_column and yes.axes and no.axes and yes == replace(no, axes=yes.axes):
                axes = np.where(mask.numpy().ravel(), yes.axes, no.axes)
                return replace(yes, axes=tuple(axes.tolist()))
        raise _not_looked_up(rows)


def _not_looked_up(rows: ir.Value) -> DeclinedError:
    return DeclinedError(f"its rotary angles {rows.name} are not each token's in one stored table")


def _sections_of(axes: tuple[int, ...]) -> Sections:
    for layout in MROPE_LAYOUTS:
        counts = axes.count(1), axes.count(2)
        if np.array_equal(mrope_axes(len(axes), layout, *counts), axes):
            return Sections(layout, *counts)
    raise DeclinedError("its rotary frequencies follow the three axes in neither of M-RoPE's ways")
