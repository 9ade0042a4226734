"""Llama's architecture as a family, so that recipes can be measured on small, real weights."""

from types import MappingProxyType

import onnx_ir as ir

from ortgdn.export.blocks.feed_forward import swiglu
from ortgdn.export.blocks.mixing import Mixing
from ortgdn.export.blocks.norm import Norm
from ortgdn.export.blocks.residual import OneStream
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.config import ModelConfig
from ortgdn.export.families import FAMILIES
from ortgdn.export.families.family import Family
from ortgdn.export.matrix import LazyMatrix
from ortgdn.export.rotary import read_rotary
from ortgdn.fusions.layer import Geometry


class Llama(Family):
    model_types = ("llama",)
    defaults = MappingProxyType({})

    def read_config(self) -> ModelConfig:
        text = self.text
        hidden, heads = text.integer("hidden_size"), text.integer("num_attention_heads")
        layers, size = text.integer("num_hidden_layers"), text.integer("head_dim", hidden // heads)
        return ModelConfig(
            vocab_size=text.integer("vocab_size"),
            hidden_size=hidden,
            layers=layers,
            attention_layers=tuple(range(layers)),
            tied=text.flag("tie_word_embeddings", False),
            geometry=Geometry(1, 1, size, size),  # of delta layers, which it has none of
            heads=heads,
            kv_heads=text.integer("num_key_value_heads"),
            head_size=size,
            rotary=read_rotary(text, size, self.notes),
        )

    def layers(self, checkpoint: Checkpoint, mixing: Mixing, x: ir.Value) -> ir.Value:
        graph, config = mixing.graph, self.config
        hidden, inner = config.hidden_size, self.text.integer("intermediate_size")
        queries, keys = (count * config.head_size for count in (config.heads, config.kv_heads))

        def norm(name: str) -> Norm:
            gain = checkpoint.array(f"{name}.weight", hidden)
            return Norm(name, gain, self.text.number("rms_norm_eps"))

        def matrix(name: str, rows: int, columns: int = hidden) -> LazyMatrix:
            return checkpoint.matrix(f"{name}_proj.weight", rows, columns)

        residual = OneStream(graph, x, norm)
        for index in range(config.layers):
            x, name = residual.read(f"layers.{index}.input_layernorm"), f"layers.{index}.self_attn"
            parts = (
                matrix(f"{name}.q", queries),
                matrix(f"{name}.k", keys),
                matrix(f"{name}.v", keys),
            )
            x = mixing.attend(index, graph.linear(x, f"{name}.qkv_proj", "input", *parts))
            output = matrix(f"{name}.o", hidden, queries)
            residual.write(graph.linear(x, f"{name}.o_proj", "output", output))
            if index == config.layers - 1:
                residual.change(mixing.finish)
            x = residual.read(f"layers.{index}.post_attention_layernorm")
            name = f"layers.{index}.mlp"
            gate, up = matrix(f"{name}.gate", inner), matrix(f"{name}.up", inner)
            residual.write(swiglu(graph, name, x, gate, up, matrix(f"{name}.down", hidden, inner)))
        return residual.read("norm")


FAMILIES["llama"] = Llama
