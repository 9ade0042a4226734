"""The n-gram block, which adds rows of a large table to the residual streams."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.export.blocks.norm import Norm
from ortgdn.export.blocks.padding import Tokens
from ortgdn.export.checkpoint.tables import Table
from ortgdn.export.graph import BATCH, SEQUENCE, Graph
from ortgdn.export.matrix import LazyMatrix
from ortgdn.export.quantize.packing import two_a_byte
from ortgdn.export.quantize.rounding import Scheme, quantise
from ortgdn.fusions.ngram.stock import Lookup, Mixer, integer_codebook
from ortgdn.graph.builder import Dim, typed
from ortgdn.graph.dtypes import FLOAT
from ortgdn.graph.streamed import StreamedTensor

UINT8, FLOAT16 = ir.DataType.UINT8, ir.DataType.FLOAT16
_BLOCK, _LEAST_BLOCK = 32, 16


@dataclass(frozen=True, kw_only=True)
class NGramWeights:
    eos: int
    multipliers: Array
    vocab_sizes: Array
    head_offsets: Array
    table: Table
    key: LazyMatrix
    value: LazyMatrix
    key_norm: Norm
    query_norm: Norm
    conv_norm: Norm
    conv: Array
    """`[streams * hidden, 1, taps]`"""


def ngram_block(
    graph: Graph, index: int, name: str, streams: ir.Value, weights: NGramWeights, tokens: Tokens
) -> ir.Value:
    """The new `streams [B, S, streams * hidden]`."""
    count, hidden = graph.config.streams, graph.config.hidden_size
    order, heads, taps = len(weights.multipliers), len(weights.vocab_sizes), weights.conv.shape[-1]

    def integers(part: str, array: Array) -> ir.Value:
        return graph.initializer(f"{name}.{part}", ir.tensor(array))

    def gain(norm: Norm) -> ir.Value:
        return graph.small(norm.name, norm.gain.reshape(count, hidden))

    def projected(part: str, matrix: LazyMatrix) -> ir.Value:
        product = graph.linear(embeddings, f"{name}.{part}", "input", matrix)
        return typed(product, graph.dtype, [BATCH, SEQUENCE, matrix.rows])

    ids_dims: list[Dim] = [BATCH, order - 1, 1]
    embeddings, present = Lookup(
        input_ids=tokens.ids,
        multipliers=integers("multipliers", weights.multipliers),
        vocab_sizes=integers("vocab_sizes", weights.vocab_sizes),
        head_offsets=integers("head_offsets", weights.head_offsets),
        past_ids=graph.input(f"past.{index}.ngram_ids", FLOAT, ids_dims),
        lengths=tokens.lengths,
        eos_token_id=weights.eos,
        order=order,
        heads=heads,
        row_size=weights.table.rows.columns,
        **_store(graph, f"{name}.table", weights.table),
    ).write(graph)
    graph.output(f"present.{index}.ngram_ids", typed(present, FLOAT, ids_dims))
    embeddings = graph.cast(embeddings, FLOAT, graph.dtype)
    typed(embeddings, graph.dtype, [BATCH, SEQUENCE, weights.key.columns])

    conv_dims: list[Dim] = [BATCH, (taps - 1) * order, count * hidden]
    output, present = Mixer(
        input=typed(streams, graph.dtype, [BATCH, SEQUENCE, count * hidden]),
        key=projected("key_proj", weights.key),
        value=projected("value_proj", weights.value),
        key_gain=gain(weights.key_norm),
        query_gain=gain(weights.query_norm),
        conv_gain=gain(weights.conv_norm),
        conv_weight=graph.small(f"{name}.conv1d.weight", weights.conv),
        past_conv=graph.input(f"past.{index}.ngram_conv", graph.dtype, conv_dims),
        lengths=tokens.lengths,
        epsilon=weights.key_norm.epsilon,
        dilation=order,
        streams=count,
        hidden=hidden,
        taps=taps,
    ).write(graph)
    graph.output(f"present.{index}.ngram_conv", typed(present, graph.dtype, conv_dims))
    return typed(output, graph.dtype, [BATCH, SEQUENCE, count * hidden])


def _store(graph: Graph, name: str, table: Table) -> dict[str, Any]:
    """The table's fields of a `Lookup`. It is never made wider than the checkpoint has it."""
    rows, block = table.rows, math.gcd(table.rows.columns, graph.options.block_size or _BLOCK)
    fields: dict[str, Any] = {}
    if table.codebook is not None:
        graph.notes.add("kept the release's FP8 n-gram table as it is")
        codebook = table.codebook[:, None]
        tensors: dict[str, ir.TensorProtocol] = {"table": rows.tensor(UINT8)}
    elif graph.options.quantize and block >= _LEAST_BLOCK:
        bits = 4 if graph.options.quantize == "int4" else 8
        codebook = integer_codebook(bits)
        scale_type = FLOAT16 if graph.stored_type == FLOAT else graph.stored_type
        tensors = _rounded(rows, Scheme(bits, block, searched=graph.recipe.searches), scale_type)
        fields["row_scales"] = rows.columns // block
    else:
        if graph.options.quantize:
            graph.notes.add(f"cannot quantise an n-gram table with rows of {rows.columns}")
        codebook, tensors = None, {"table": rows.tensor(table.half_type or graph.stored_type)}
    if codebook is not None:
        tensors["codebook"] = ir.tensor(codebook.astype(np.float32))
    for part, tensor in tensors.items():
        fields[part] = graph.initializer(name if part == "table" else f"{name}.{part}", tensor)
        graph.uncounted.add(fields[part].name)
    return fields


def _rounded(
    rows: LazyMatrix, scheme: Scheme, scale_type: ir.DataType
) -> dict[str, ir.TensorProtocol]:
    """Each is a pass over the table, whose scales alone would take gigabytes to keep."""

    def pieces(part: int) -> Iterator[Array]:
        def make(indices: Array) -> Array:
            array = quantise(rows.read(indices, np.float32), scheme, scale_type.numpy())[part]
            return two_a_byte(array) if scheme.bits == 4 and not part else array

        return rows.pieces(make)

    size, blocks = rows.columns * scheme.bits // 8, rows.columns // scheme.block
    return {
        "table": StreamedTensor(lambda: pieces(0), UINT8, (rows.rows, size)),
        "scales": StreamedTensor(lambda: pieces(1), scale_type, (rows.rows, blocks)),
    }
