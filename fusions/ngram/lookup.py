"""Reading a lookup, from its `NGramHashMapping` node to its embeddings."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.ngram.matching import downstream, histories, upstream, weight_shape
from ortgdn.fusions.ngram.stock import Lookup, integer_codebook
from ortgdn.graph.builder import Builder, typed
from ortgdn.graph.dims import static_dims
from ortgdn.graph.dtypes import FLOAT, FLOAT_TYPES, INT64
from ortgdn.graph.matching import input_at, is_op, is_used, literal, operand, scalar
from ortgdn.graph.template import is_written_by

_PAST, _OFFSETS, _EOS, _SEGMENTS = range(3, 7)
_MOST_ORDER = 8
_DECODING_NODES = 6


class LookupSite:
    """Raises `DeclinedError` unless `NGramEmbedding` can stand in for what follows `hashing`."""

    def __init__(self, hashing: ir.Node, build: Builder) -> None:
        self._hashing, self._build, self._rows = hashing, build, hashing.outputs[0]
        self._stock_output: ir.DataType | None = None
        """Its type, if the embeddings are `[B, S, heads, row_size]` and not as the op has them."""
        self.half = self._read_hash()
        self._read_table()
        self._read_state()

    def replacements(self, output: ir.Value, present: ir.Value) -> dict[ir.Value, ir.Value]:
        build, half = self._build, self.half
        if self._stock_output:
            apart = build.reshape(output, [0, 0, half.heads, half.row_size])
            output = build.cast(apart, FLOAT, self._stock_output)
        if self._present is self._hashing.outputs[-1]:
            present = half.earlier_ids(build, present)
        return {self._output: output, self._present: present}

    def _read_hash(self) -> Lookup:
        node, build = self._hashing, self._build
        order, eos = node.attributes.get_int("max_ngram_size", 0), scalar(input_at(node, _EOS))
        if eos is None or eos < 0 or not node.attributes.get_int("reset_on_eos", 0):
            raise DeclinedError("its n-grams do not end at a fixed EOS")
        if input_at(node, _SEGMENTS):
            raise DeclinedError("it takes segment_ids")
        if not (past := input_at(node, _PAST)) or len(node.outputs) < 2:
            raise DeclinedError("it keeps no ids between calls")
        (heads,) = weight_shape(operand(node, 2), 1, "vocab_sizes")
        if weight_shape(operand(node, 1), 1, "multipliers") != (order,) or order > _MOST_ORDER:
            raise DeclinedError(f"it has not one multiplier for each of up to {_MOST_ORDER} tokens")
        sizes = literal(operand(node, 2))
        assert sizes is not None
        if sizes.dtype != INT64:
            raise DeclinedError("it hashes in 32 bits")
        return Lookup(
            input_ids=operand(node),
            multipliers=operand(node, 1),
            vocab_sizes=operand(node, 2),
            head_offsets=input_at(node, _OFFSETS) or build.constant([0] * heads),
            table=self._rows,
            past_ids=past,
            eos_token_id=int(eos),
            order=order,
            heads=heads,
            row_size=0,
        )

    def _read_table(self) -> None:
        readers = [node for node, index in self._rows.uses() if index == 1]
        gathers = [node for node in readers if is_op(node, "Gather")]
        gathers = [node for node in gathers if not node.attributes.get_int("axis", 0)]
        if self._read_own_table(gathers):
            return
        if len(self._rows.uses()) != 1 or not readers:
            raise DeclinedError("its hashes do not go to just one table")
        self._output, table = readers[0].outputs[0], operand(readers[0])
        (_, size), tensor = weight_shape(table, 2, "table"), literal(table)
        if gathers and tensor and tensor.dtype in FLOAT_TYPES:
            self.half = replace(self.half, table=table, row_size=size)
            self._stock_output = tensor.dtype
        elif is_op(readers[0], "GatherBlockQuantized"):
            self._read_quantised_table(readers[0])
        else:
            raise DeclinedError(f"its table is read by a {readers[0].op_type} node of another kind")

    def _read_own_table(self, gathers: list[ir.Node]) -> bool:
        for first, *others in itertools.permutations(gathers) if 0 < len(gathers) < 3 else ():
            table, scales = operand(first), operand(others[0]) if others else None
            decoding = downstream(first.outputs[0], 2)[-1].producer()
            codebook = operand(decoding) if decoding and is_op(decoding, "Gather") else None
            stored, values = literal(table), literal(codebook)
            if not stored or stored.dtype not in ([ir.DataType.UINT8] if values else FLOAT_TYPES):
                continue
            if values and (values.dtype != FLOAT or weight_shape(codebook, 2, "codes")[0] != 256):
                continue
            half = replace(
                self.half,
                table=table,
                codebook=codebook if values else None,
                scales=scales,
                row_size=weight_shape(table, 2, "table")[1] * (values.size // 256 if values else 1),
                row_scales=weight_shape(scales, 2, "scales")[1] if scales else 0,
            )
            for end in downstream(first.outputs[0], _DECODING_NODES):
                if is_written_by(partial(half.decode, rows=self._rows), end):
                    self.half, self._output = half, end
                    return True
        return False

    def _read_quantised_table(self, node: ir.Node) -> None:
        table, scales, given = operand(node), operand(node, 2), node.attributes
        codes, factors, bits = literal(table), literal(scales), given.get_int("bits", 4)
        (rows, size), blocks = weight_shape(table, 2, "table"), weight_shape(scales, 2, "scales")
        assert codes is not None and factors is not None  # noqa: PT018
        axes, size = (given.get_int("gather_axis", 0), given.get_int("quantize_axis", 1)), size * 8
        plain = codes.dtype == ir.DataType.UINT8 and bits in (4, 8) and not input_at(node, 3)
        whole_blocks = (rows, size / bits / given.get_int("block_size", 128)) == blocks
        if not (plain and whole_blocks and axes in ((0, 1), (0, -1))):
            raise DeclinedError("its table is not uint8 codes in whole blocks without zero points")
        self._stock_output = factors.dtype
        self.half = replace(
            self.half,
            table=table,
            codebook=self._build.weight(ir.tensor(integer_codebook(bits).astype(np.float32))),
            scales=scales,
            row_size=size // bits,
            row_scales=blocks[1],
        )

    def _read_state(self) -> None:
        half, build, self._present = self.half, self._build, self._hashing.outputs[-1]
        if is_used(self._present):
            state = half.remembered(build, half.past_ids)
            batch = (static_dims(half.past_ids) or [None])[0]
            dims = [batch if isinstance(batch, int) else ir.SymbolicDim(batch), half.order - 1, 1]
            self.half = replace(half, past_ids=typed(state, FLOAT, dims))
            return
        past = upstream(half.past_ids, 0, 0, 0)
        if past and is_written_by(partial(half.earlier_ids, state=past), half.past_ids):
            for new, self._present, lengths in histories(past):
                if is_written_by(partial(half.remembered, ids=half.input_ids), new):
                    self.half = replace(half, past_ids=past, lengths=lengths)
                    return
        raise DeclinedError("its present ids are not its last ones")
