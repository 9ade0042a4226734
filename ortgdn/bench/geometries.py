"""The published geometries, by the names that `bench --model` takes."""

from typing import Any

from ortgdn.export.synthetic import QWEN3_5_0_8B


def _geometry(hidden: int, layers: int, heads: tuple[int, int, int], **rest: Any) -> dict[str, Any]:
    names = "num_attention_heads", "num_key_value_heads", "linear_num_value_heads"
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "tie_word_embeddings": False}
    return sizes | dict(zip(names, heads, strict=True)) | rest


def _experts(count: int, active: int, size: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3_5_moe_text",
        "num_experts": count,
        "num_experts_per_tok": active,
        "moe_intermediate_size": size,
        "shared_expert_intermediate_size": size,
    }


GEOMETRIES = {
    "0.8b": {},
    "2b": _geometry(2048, 24, (8, 2, 16), intermediate_size=6144, tie_word_embeddings=True),
    "4b": _geometry(2560, 32, (16, 4, 32), intermediate_size=9216, tie_word_embeddings=True),
    "9b": _geometry(4096, 32, (16, 4, 32), intermediate_size=12288),
    "27b": _geometry(5120, 64, (24, 4, 48), intermediate_size=17408),
    "35b-a3b": _geometry(2048, 40, (16, 2, 32), **_experts(256, 8, 512)),
    "122b-a10b": _geometry(3072, 48, (32, 2, 64), **_experts(256, 8, 1024)),
    "397b-a17b": _geometry(4096, 60, (32, 2, 64), **_experts(512, 10, 1024)),
}
"""How each published model differs from the 0.8B."""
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
