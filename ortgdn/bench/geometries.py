"""The published geometries, by the names that `bench --model` takes."""

from typing import Any

from ortgdn.export.synthetic import GEOMETRIES, QWEN3_5_0_8B

_QWEN4 = {
    "eos_token_id": 256,
    "max_position_embeddings": 262144,
    "indexer_budget": 2048,
    "indexer_compress_ratio": 4,
    "indexer_head_dim": 128,
    "indexer_kv_heads": 1,
    "indexer_n_heads": 4,
    "output_gate_type": "sigmoid",
    "ple_layer_ids": [2],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7},
    "partial_rotary_factor": 0.25,
    # 16 heads with so many rows of 160 take 8 GB in bf16. The published model has 20,000,000.
    "ngram_vocab_size_base": 1_562_491,
}
QWEN4_GEOMETRIES: dict[str, dict[str, Any]] = {
    "flash-next": _QWEN4
    | {
        "model_type": "qwen4_exp_text",
        "hidden_size": 2560,
        "num_hidden_layers": 48,
        "num_attention_heads": 24,
        "linear_num_value_heads": 48,
        "moe_intermediate_size": 640,
        "shared_expert_intermediate_size": 640,
    },
    "qwen4-35b-a3b": _QWEN4
    | {
        "model_type": "qwen4_moe_text",
        "hc_lowrank": 256,
        "num_experts": 256,
        "num_experts_per_tok": 8,
    },
}
"""What differs from transformers' defaults."""
RANDOM_MODELS = (*GEOMETRIES, *QWEN4_GEOMETRIES)


def config_of(geometry: str, layers: int | None = None) -> dict[str, Any]:
    changes = {"num_hidden_layers": layers} if layers else {}
    if geometry in QWEN4_GEOMETRIES:
        return QWEN4_GEOMETRIES[geometry] | changes | ({"ple_layer_ids": 1} if layers == 1 else {})
    return QWEN3_5_0_8B | {"max_position_embeddings": 262144} | GEOMETRIES[geometry] | changes
