"""The block's two halves in stock ops: what the exporter writes, and the ops' fallbacks."""

from dataclasses import dataclass

import onnx_ir as ir

from ortgdn.graph.builder import END, Builder
from ortgdn.schemas import CONTRIB_DOMAIN

FLOAT, INT32, INT64 = ir.DataType.FLOAT, ir.DataType.INT32, ir.DataType.INT64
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
        """The embeddings, as float, and the present ids."""
        eos, before = build.constant(self.eos_token_id), self.order - 1
        earlier = build.cast(build.reshape(self.past_ids, [0, before]), FLOAT, INT64)
        rows = build.node(
            HASH,
            self.input_ids,
            self.multipliers,
            self.vocab_sizes,
            build.op("Add", earlier, eos),
            self.head_offsets,
            eos,
            outputs=2,
            domain=CONTRIB_DOMAIN,
            max_ngram_size=self.order,
            n_head_per_ngram=self.heads // before,
            pad_id=self.eos_token_id,
            reset_on_eos=1,
        ).outputs[0]
        values = build.op("Gather", self.table, rows)
        if self.codebook:
            values = build.op("Gather", self.codebook, build.op("Cast", values, to=int(INT32)))
        else:
            values = build.op("Cast", values, to=int(FLOAT))
        if self.scales:
            scales = build.op("Cast", build.op("Gather", self.scales, rows), to=int(FLOAT))
            blocks = [0, 0, self.heads * self.row_scales, -1]
            values = build.op("Mul", build.reshape(values, blocks), build.reshape(scales, blocks))
        new = build.cast(build.op("Sub", self.input_ids, eos), INT64, FLOAT)
        present = last_rows(build, self.past_ids, build.unsqueeze(new, 2), self.lengths, before, 1)
        return build.reshape(values, [0, 0, self.heads * self.row_size]), present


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
