"""Qwen3.5 and its successors, dense and MoE: four flat input projections."""

from ortgdn.export.config import ModelConfig
from ortgdn.export.families.qwen import DEFAULTS, Qwen, Routing, WeightReader
from ortgdn.export.matrix import LazyMatrix


class Dense(Qwen):
    model_types = ("qwen3_5", "qwen3_5_text")
    mrope_sections = (11, 11, 10)
    defaults = DEFAULTS | {
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 32,
        "num_key_value_heads": 4,
        "vocab_size": 248320,
    }

    def projections(self, read: WeightReader) -> tuple[list[LazyMatrix], list[LazyMatrix]]:
        geometry = self.config.geometry
        qkv = read("in_proj_qkv", geometry.conv_channels)
        z = read("in_proj_z", geometry.value_channels)
        return [qkv, z], [read(f"in_proj_{part}", geometry.value_heads) for part in "ba"]


class Moe(Dense):
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")
    defaults = Dense.defaults | {
        "hidden_size": 2048,
        "moe_intermediate_size": 512,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "num_hidden_layers": 40,
        "num_key_value_heads": 2,
        "shared_expert_intermediate_size": 512,
    }

    def read_config(self) -> ModelConfig:
        self.note_unread(norm_topk_prob=True, decoder_sparse_step=1, mlp_only_layers=[])
        return super().read_config()

    def routing(self, index: int) -> Routing:
        return self.read_routing(normalise=True)
