"""Qwen3.8-Flash-Next and Qwen4: Qwen3.5's layers on several residual streams."""

import dataclasses
from functools import partial

import onnx_ir as ir

from ortgdn import schemas
from ortgdn.export.blocks.attention import AttentionWeights
from ortgdn.export.blocks.indexed_attention import IndexerWeights
from ortgdn.export.blocks.mixing import Mixing
from ortgdn.export.blocks.ngram import ngram_block
from ortgdn.export.blocks.residual import Residual, StreamGate, Streams
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.config import ModelConfig
from ortgdn.export.families import qwen3_5
from ortgdn.export.families.qwen import DEFAULTS, Reads, Routing
from ortgdn.export.families.qwen4_ngrams import NGrams
from ortgdn.export.graph import Graph
from ortgdn.export.rotary import Rotary
from ortgdn.fusions.attention.layer import INDEXER
from ortgdn.fusions.indexer.layer import Indexer
from ortgdn.jsonfile import Settings

_INDEXER = {"indexer_budget": 2048, "indexer_compress_ratio": 4, "indexer_kv_heads": 1}
_COMMON = DEFAULTS | {
    "hc_count": 4,
    "hc_lowrank": 320,
    "hidden_size": 2048,
    "num_hidden_layers": 40,
    "num_key_value_heads": 2,
    "partial_rotary_factor": 1.0,
    "vocab_size": 248320,
}


class Dense(qwen3_5.Dense):
    model_types = ("qwen4", "qwen4_text")
    defaults = (
        _COMMON
        | _INDEXER
        | {"indexer_head_dim": 256, "indexer_n_heads": 16, "intermediate_size": 12288}
    )
    attention_kinds = ("full_attention", "indexed_attention", "qwen_sparse_attention")
    output_gates = ("silu", "swish", "sigmoid")
    reads = Reads("attn_hyper_connection", "mlp_hyper_connection", "hyper_connection_mixer")

    def read_config(self) -> ModelConfig:
        streams = self.text.integer("hc_count", most=8)
        if streams == 1:
            raise self.text.invalid("hc_count", "at least 2")
        return dataclasses.replace(super().read_config(), streams=streams)

    def residual(self, checkpoint: Checkpoint, graph: Graph, x: ir.Value) -> Streams:
        return Streams(graph, x, partial(self.stream_gate, checkpoint))

    def attention_weights(self, checkpoint: Checkpoint, name: str) -> AttentionWeights:
        layer = _read_indexer(self.text, self.config.rotary)
        shape = (layer.num_heads + 1) * layer.head_size, self.config.hidden_size
        norms = (f"{name}.indexer.{part}_layernorm" for part in "qk")
        indexer = IndexerWeights(
            layer,
            checkpoint.matrix(f"{name}.indexer.index_qk_proj.weight", *shape),
            [self.norm(checkpoint, norm, layer.head_size) for norm in norms],
        )
        return dataclasses.replace(super().attention_weights(checkpoint, name), indexer=indexer)

    def stream_gate(self, checkpoint: Checkpoint, name: str) -> StreamGate:
        count, rank = self.config.streams, self.text.integer("hc_lowrank")
        width, last = count * self.config.hidden_size, name.endswith(self.reads.head)
        return StreamGate(
            self.norm(checkpoint, f"{name}.hc_norm", width),
            checkpoint.matrix(f"{name}.input_mix_weight_down.weight", rank, width),
            checkpoint.matrix(f"{name}.input_mix_weight_up.weight", width, rank),
            None if last else checkpoint.matrix(f"{name}.block_inject_weight.weight", count, width),
        )


class Experimental(Dense):
    model_types = ("qwen4_exp", "qwen4_exp_text")
    defaults = _COMMON | {
        "moe_intermediate_size": 512,
        "num_experts": 512,
        "num_experts_per_tok": 10,
        "shared_expert_intermediate_size": 512,
    }

    def routing(self, index: int) -> Routing:
        return self.read_routing(self.text.flag("norm_topk_prob", True))

    def begin_layer(
        self, checkpoint: Checkpoint, mixing: Mixing, index: int, residual: Residual
    ) -> None:
        if index in (ngrams := NGrams(self.text, self.config)).layers:
            name = f"layers.{index}.ple"
            weights = ngrams.weights(checkpoint, name, partial(self.norm, checkpoint))
            residual.change(
                lambda x: ngram_block(mixing.graph, index, name, x, weights, mixing.tokens)
            )


class Moe(Experimental):
    model_types = ("qwen4_moe", "qwen4_moe_text")
    defaults = Experimental.defaults | _INDEXER | {"indexer_head_dim": 256, "indexer_n_heads": 4}


def _read_indexer(text: Settings, rotary: Rotary) -> Indexer:
    op = schemas.ops()[INDEXER]
    layer = Indexer(
        num_heads=text.integer("indexer_n_heads", most=op.most("num_heads")),
        head_size=text.integer("indexer_head_dim", most=op.most("head_size")),
        compress_ratio=text.integer("indexer_compress_ratio", most=op.most("compress_ratio")),
        token_budget=text.integer("indexer_budget", most=op.most("token_budget")),
        epsilon=text.number("rms_norm_eps"),
        sections=rotary.sections,
    )
    if text.integer("indexer_kv_heads") != 1:
        raise text.invalid("indexer_kv_heads", "1")
    if layer.token_budget % layer.compress_ratio:
        raise text.invalid("indexer_budget", "a multiple of indexer_compress_ratio")
    if layer.head_size < 2 * rotary.pairs:
        raise text.invalid("indexer_head_dim", f"at least the {2 * rotary.pairs} rotary channels")
    return layer
