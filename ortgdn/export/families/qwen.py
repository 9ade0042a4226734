"""What Qwen's hybrids share: pre-norm layers, gains stored less one, and gated attention."""

import abc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from ortgdn.export.blocks.attention import AttentionWeights, gated_attention
from ortgdn.export.blocks.feed_forward import Experts, mixture, swiglu
from ortgdn.export.blocks.linear_attention import DeltaWeights
from ortgdn.export.blocks.mixing import Mixing
from ortgdn.export.blocks.norm import Norm
from ortgdn.export.blocks.residual import OneStream, Residual
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.config import ModelConfig
from ortgdn.export.families.family import Family
from ortgdn.export.graph import Graph
from ortgdn.export.matrix import LazyMatrix, stack
from ortgdn.export.rotary import read_rotary
from ortgdn.folder import LAYER_OUTPUT
from ortgdn.fusions.layer import Geometry

WeightReader = Callable[[str, int], LazyMatrix]
"""Gives a linear-attention layer's input projection, by its name and its number of rows."""

DEFAULTS = {
    "full_attention_interval": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "max_position_embeddings": 32768,
    "num_attention_heads": 16,
    "partial_rotary_factor": 0.25,
    "rms_norm_eps": 1e-6,
}
_LINEAR, _FULL = "linear_attention", "full_attention"
_MOST_LAYERS = 1024
_LARGEST_HEAD = 1024


@dataclass(frozen=True)
class Routing:
    count: int
    active: int
    normalise: bool


class Reads(NamedTuple):
    """The names of the weights through which the residual is read."""

    mixer: str
    feed_forward: str
    head: str


class Qwen(Family):
    skipped = MappingProxyType(
        {r"mtp\.": "the multi-token prediction head", r"visual\.": "the vision tower"}
    )
    mrope_sections: Sequence[int] = ()
    """The default, in a family whose positions have three axes."""
    attention_kinds: Sequence[str] = (_FULL,)
    """What `layer_types` may call an attention layer."""
    output_gates: Sequence[str] = ("silu", "swish")
    reads = Reads("input_layernorm", "post_attention_layernorm", "norm")

    @abc.abstractmethod
    def projections(self, read: WeightReader) -> tuple[Sequence[LazyMatrix], Sequence[LazyMatrix]]:
        """A linear-attention layer's input weights: the rows of q, k, v and z, and of b and a."""

    def routing(self, index: int) -> Routing | None:
        """None for a layer whose feed-forward block is dense."""
        return None

    def read_routing(self, normalise: bool) -> Routing:
        count = self.text.integer("num_experts", most=2**14)
        return Routing(count, self.text.integer("num_experts_per_tok", most=count), normalise)

    def read_config(self) -> ModelConfig:
        text = self.text
        text.choice("hidden_act", "silu", "swish")
        self._output_gate = text.choice("output_gate_type", *self.output_gates)
        if text.flag("attention_bias", False):
            raise text.invalid("attention_bias", "false")
        self.note_unread(attn_output_gate=True, use_sliding_window=False)
        self._epsilon = text.number("rms_norm_eps")
        layers = text.integer("num_hidden_layers", most=_MOST_LAYERS)
        head_size = text.integer("head_dim", most=_LARGEST_HEAD)
        if head_size % 16:
            raise text.invalid("head_dim", "a multiple of 16 for ONNX Runtime's attention")
        heads, kv_heads = self._head_counts("num_attention_heads", "num_key_value_heads")
        value_heads, key_heads = self._head_counts("linear_num_value_heads", "linear_num_key_heads")
        return ModelConfig(
            vocab_size=text.integer("vocab_size"),
            hidden_size=text.integer("hidden_size"),
            layers=layers,
            attention_layers=self._attention_layers(layers),
            tied=any(part.flag("tie_word_embeddings", False) for part in (self.whole, text)),
            geometry=Geometry(
                key_heads,
                value_heads,
                text.integer("linear_key_head_dim", most=_LARGEST_HEAD),
                text.integer("linear_value_head_dim", most=_LARGEST_HEAD),
                text.integer("linear_conv_kernel_dim", most=64),
            ),
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            rotary=read_rotary(text, head_size, self.notes, self.mrope_sections),
        )

    def _head_counts(self, many: str, few: str) -> tuple[int, int]:
        counts = self.text.integer(many, most=1024), self.text.integer(few, most=1024)
        if counts[0] % counts[1]:
            raise self.text.invalid(many, f"a multiple of {few}")
        return counts

    def _attention_layers(self, layers: int) -> tuple[int, ...]:
        if "layer_types" not in self.text:
            interval = self.text.integer("full_attention_interval")
            kinds = [_LINEAR if (index + 1) % interval else _FULL for index in range(layers)]
        else:
            kinds = self.text.values["layer_types"]
        allowed = (_LINEAR, *self.attention_kinds)
        known = isinstance(kinds, list) and all(kind in allowed for kind in kinds)
        if not known or len(kinds) != layers or _LINEAR not in kinds:
            expected = f"{layers} entries, {_LINEAR} and perhaps {_FULL}"
            raise self.text.invalid("layer_types", expected)
        return tuple(index for index, kind in enumerate(kinds) if kind != _LINEAR)

    def layers(self, checkpoint: Checkpoint, mixing: Mixing, x: ir.Value) -> ir.Value:
        graph, config = mixing.graph, self.config
        if config.streams > 1:
            x = graph.op("Concat", *[x] * config.streams, axis=-1)
        residual = self.residual(checkpoint, graph, x)
        for index in range(config.layers):
            name = f"layers.{index}"
            self.begin_layer(checkpoint, mixing, index, residual)
            x = residual.read(f"{name}.{self.reads.mixer}")
            if index in config.attention_layers:
                x = self.attention(checkpoint, mixing, index, f"{name}.self_attn", x)
            else:
                x = self.linear_attention(checkpoint, mixing, index, f"{name}.linear_attn", x)
            residual.write(x)
            if index == config.layers - 1:
                residual.change(mixing.finish)
            x = residual.read(f"{name}.{self.reads.feed_forward}")
            x = self.feed_forward(checkpoint, graph, self.routing(index), f"{name}.mlp", x)
            residual.write(x, LAYER_OUTPUT % index)
        x = residual.read(self.reads.head)
        if all(map(_has_one_too_many, residual.norms)):
            graph.notes.add(
                "every norm seems to be stored with its 1 added already, as MLX converts them, and "
                "transformers too would add another: if the replies are nonsense, export the "
                "checkpoint that this one was converted from"
            )
        return x

    def residual(self, checkpoint: Checkpoint, graph: Graph, x: ir.Value) -> Residual:
        """The residual that starts as `x`."""
        return OneStream(graph, x, partial(self.norm, checkpoint, size=self.config.hidden_size))

    def begin_layer(
        self, checkpoint: Checkpoint, mixing: Mixing, index: int, residual: Residual
    ) -> None:
        """Whatever changes the residual before a layer reads it."""

    def norm(self, checkpoint: Checkpoint, name: str, size: int) -> Norm:
        return Norm(name, 1 + checkpoint.array(f"{name}.weight", size), self._epsilon)

    def attention_weights(self, checkpoint: Checkpoint, name: str) -> AttentionWeights:
        """In q_proj, the rows of each head's output gate follow those of its query."""
        config, size = self.config, self.config.head_size
        heads = {"q": 2 * config.heads, "k": config.kv_heads, "v": config.kv_heads}
        q, k, v = (
            checkpoint.matrix(f"{name}.{part}_proj.weight", count * size, config.hidden_size)
            for part, count in heads.items()
        )
        rows = np.arange(q.rows).reshape(-1, 2, size)
        norms = [self.norm(checkpoint, f"{name}.{part}_norm", size) for part in "qk"]
        return AttentionWeights(q.take(rows[:, 0]), k, v, q.take(rows[:, 1]), norms)

    def attention_output(
        self, checkpoint: Checkpoint, graph: Graph, name: str, x: ir.Value
    ) -> ir.Value:
        shape = self.config.hidden_size, self.config.heads * self.config.head_size
        output = checkpoint.matrix(f"{name}.o_proj.weight", *shape)
        return graph.linear(x, f"{name}.o_proj", "output", output)

    def attention(
        self, checkpoint: Checkpoint, mixing: Mixing, index: int, name: str, x: ir.Value
    ) -> ir.Value:
        weights, attend = self.attention_weights(checkpoint, name), partial(mixing.attend, index)
        gated = gated_attention(mixing.graph, name, x, weights, attend)
        return self.attention_output(checkpoint, mixing.graph, name, gated)

    def linear_attention(
        self, checkpoint: Checkpoint, mixing: Mixing, index: int, name: str, x: ir.Value
    ) -> ir.Value:
        hidden, sizes, norm = self.config.hidden_size, self.config.geometry, f"{name}.norm.weight"
        qkvz, ba = self.projections(
            lambda part, rows: checkpoint.matrix(f"{name}.{part}.weight", rows, hidden)
        )
        weights = DeltaWeights(
            qkvz=qkvz,
            ba=ba,
            conv=checkpoint.array(
                f"{name}.conv1d.weight", sizes.conv_channels, 1, sizes.conv_width
            ),
            a_log=checkpoint.array(f"{name}.A_log", sizes.value_heads),
            dt_bias=checkpoint.array(f"{name}.dt_bias", sizes.value_heads),
            # The one gain that is stored as it is.
            norm=Norm(norm, checkpoint.array(norm, sizes.value_size), self._epsilon),
            norm_activation="sigmoid" if self._output_gate == "sigmoid" else "silu",
        )
        output = checkpoint.matrix(f"{name}.out_proj.weight", hidden, sizes.value_channels)
        mixed = mixing.delta(index, name, x, weights)
        return mixing.graph.linear(mixed, f"{name}.out_proj", "output", output)

    def feed_forward(
        self, checkpoint: Checkpoint, graph: Graph, routing: Routing | None, name: str, x: ir.Value
    ) -> ir.Value:
        """Dense, or routed experts beside one that is shared and gated."""

        def dense(name: str, key: str) -> ir.Value:
            return swiglu(graph, name, x, *self._mlp(checkpoint, name, self.text.integer(key)))

        if routing is None:
            return dense(name, "intermediate_size")
        gate_name = f"{name}.shared_expert_gate"
        weight = checkpoint.matrix(f"{gate_name}.weight", 1, self.config.hidden_size)
        gate = graph.linear(x, gate_name, "exact", weight)
        shared = dense(f"{name}.shared_expert", "shared_expert_intermediate_size")
        shared = graph.op("Mul", shared, graph.op("Sigmoid", gate))
        routed = mixture(graph, name, x, self._experts(checkpoint, name, routing))
        return graph.op("Add", routed, shared)

    def _mlp(self, checkpoint: Checkpoint, name: str, size: int) -> list[LazyMatrix]:
        hidden = self.config.hidden_size
        shapes = {"gate": (size, hidden), "up": (size, hidden), "down": (hidden, size)}
        return [checkpoint.matrix(f"{name}.{part}_proj.weight", *shapes[part]) for part in shapes]

    def _experts(self, checkpoint: Checkpoint, name: str, routing: Routing) -> Experts:
        """Checkpoints have either one tensor for all experts or one for each."""
        count, hidden = routing.count, self.config.hidden_size
        size = self.text.integer("moe_intermediate_size")
        up_name, down_name = f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"
        if up_name in checkpoint:
            gate_up = checkpoint.matrix(up_name, count, 2 * size, hidden)
            down = checkpoint.matrix(down_name, count, hidden, size)
        else:
            each = [self._mlp(checkpoint, f"{name}.experts.{i}", size) for i in range(count)]
            gate_up = stack([matrix for expert in each for matrix in expert[:2]])
            down = stack([expert[2] for expert in each])
        return Experts(
            router=checkpoint.matrix(f"{name}.gate.weight", count, hidden),
            gate_up=checkpoint.experts(up_name, count, gate_up),
            down=checkpoint.experts(down_name, count, down),
            active=routing.active,
            normalise=routing.normalise,
        )


def _has_one_too_many(norm: Norm) -> bool:
    """Stored values start from 0 and move both ways, whereas hardly any gain is negative."""
    stored = norm.gain - 1
    return bool(np.mean(stored > 0) > 0.95 and stored.mean() > 0.25)
