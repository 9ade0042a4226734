"""The block's two halves in stock ops: what the exporter writes, and the ops' fallbacks."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.graph.builder import END, Builder
from ortgdn.graph.dtypes import FLOAT, INT32, INT64
from ortgdn.schemas import CONTRIB_DOMAIN

EMBEDDING, MIXER = "NGramEmbedding", "NGramMixer"
HASH, GATE, CONV = "NGramHashMapping", "EngramGate", "CausalConvWithState"


@dataclass(frozen=True, kw_only=True)
class Lookup:
    """The inputs of `NGramEmbedding`, and its sizes."""

    input_ids: ir.Value
    multipliers: ir.Value
    vocab_sizes: ir.Value
    head_offsets: ir.Value
    table: ir.Value
    codebook: ir.Value | None = None
    scales: ir.Value | None = None
    past_ids: ir.Value
    lengths: ir.Value | None = None

    eos_token_id: int
    order: int
    """The tokens of the longest n-gram."""
    heads: int
    """For all orders together."""
    row_size: int
    row_scales: int = 0

    def attributes(self) -> dict[str, int | float]:
        return {"eos_token_id": self.eos_token_id}

    def write(self, build: Builder) -> tuple[ir.Value, ir.Value]:
        """The embeddings and the present state."""
        before = self.order - 1
        rows = build.node(
            HASH,
            self.input_ids,
            self.multipliers,
            self.vocab_sizes,
            self.earlier_ids(build, self.past_ids),
            self.head_offsets,
            build.constant(self.eos_token_id),
            outputs=2,
            domain=CONTRIB_DOMAIN,
            max_ngram_size=self.order,
            n_head_per_ngram=self.heads // before,
            pad_id=self.eos_token_id,
            reset_on_eos=1,
        ).outputs[0]
        new = self.remembered(build, self.input_ids)
        present = last_rows(build, self.past_ids, new, self.lengths, before, 1)
        return self.decode(build, rows), present

    def remembered(self, build: Builder, ids: ir.Value) -> ir.Value:
        """`ids [B, S]` as the state holds them."""
        less_eos = build.op("Sub", ids, build.constant(self.eos_token_id))
        return build.unsqueeze(build.cast(less_eos, INT64, FLOAT), 2)

    def earlier_ids(self, build: Builder, state: ir.Value) -> ir.Value:
        less_eos = build.cast(build.reshape(state, [0, self.order - 1]), FLOAT, INT64)
        return build.op("Add", less_eos, build.constant(self.eos_token_id))

    def decode(self, build: Builder, rows: ir.Value) -> ir.Value:
        """The table's `rows [B, S, heads]`, joined and as float."""
        values = build.op("Gather", self.table, rows)
        if self.codebook:
            values = build.op("Gather", self.codebook, build.op("Cast", values, to=int(INT32)))
        else:
            values = build.op("Cast", values, to=int(FLOAT))
        if self.scales:
            scales = build.op("Cast", build.op("Gather", self.scales, rows), to=int(FLOAT))
            blocks = [0, 0, self.heads * self.row_scales, -1]
            values = build.op("Mul", build.reshape(values, blocks), build.reshape(scales, blocks))
        return build.reshape(values, [0, 0, self.heads * self.row_size])


@dataclass(frozen=True, kw_only=True)
class Mixer:
    """The inputs of `NGramMixer`, and its sizes."""

    input: ir.Value
    key: ir.Value
    value: ir.Value
    key_gain: ir.Value
    query_gain: ir.Value
    conv_gain: ir.Value
    conv_weight: ir.Value
    past_conv: ir.Value
    lengths: ir.Value | None = None

    epsilon: float
    dilation: int
    streams: int
    hidden: int
    taps: int

    @property
    def history(self) -> int:
        return (self.taps - 1) * self.dilation

    def attributes(self) -> dict[str, int | float]:
        return {"epsilon": self.epsilon, "dilation": self.dilation}

    def write(self, build: Builder) -> tuple[ir.Value, ir.Value]:
        """The new streams and the present conv state."""
        width, apart = self.streams * self.hidden, [0, 0, self.streams, self.hidden]
        gate = build.node(
            GATE,
            build.reshape(self.key, apart),
            build.reshape(self.input, apart),
            self.value,
            self.key_gain,
            self.query_gain,
            self.conv_gain,
            outputs=2,
            domain=CONTRIB_DOMAIN,
            epsilon=self.epsilon,
        )
        gated, normed = (build.reshape(output, [0, 0, width]) for output in gate.outputs)
        local, present = build.node(
            CONV,
            normed,
            self.conv_weight,
            None,
            self.past_conv,
            outputs=2,
            domain=CONTRIB_DOMAIN,
            activation="silu",
            channels_last=1,
            dilation=self.dilation,
        ).outputs
        if self.lengths:
            present = last_rows(build, self.past_conv, normed, self.lengths, self.history, width)
        return build.op("Add", self.input, build.op("Add", gated, local)), present


def last_rows(
    build: Builder, past: ir.Value, new: ir.Value, lengths: ir.Value | None, count: int, width: int
) -> ir.Value:
    """`past [B, count, width]`, moved on by each request's real rows of `new [B, S, width]`."""
    joined = build.op("Concat", past, new, axis=1)
    if lengths is None:
        return build.slice(joined, -count, END, axis=1)
    steps = build.constant([[[i] for i in range(count)]], INT32)
    places = build.op("Add", build.unsqueeze(lengths, 1, 2), steps)
    wanted = build.op("Expand", places, build.constant([1, 1, width]))
    return build.op("GatherElements", joined, wanted, axis=1)


def integer_codebook(bits: int) -> Array:
    """What each byte stands for, in symmetric int4 or int8 whose low half comes first."""
    codes = np.arange(256)[:, None]
    return np.hstack([codes % 16, codes // 16]) - 8 if bits == 4 else codes - 128
