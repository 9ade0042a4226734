"""Write Flash-Next's geometry as a GGUF file of random weights, for `llama-bench`.

Its matrices have the bytes of those of `ortgdn bench --model flash-next --quantize int4`. This
needs the `gguf` package of a llama.cpp that knows `qwen4exp`.
"""

import argparse
import math
from collections.abc import Iterator

import gguf
import numpy as np

HIDDEN, VOCABULARY, STREAMS, RANK = 2560, 248320, 4, 320
EXPERTS, EXPERT_WIDTH, VALUE_HEADS, HEAD_ROWS = 512, 640, 48, 100_003
WIDTH, VALUES, CHANNELS = STREAMS * HIDDEN, VALUE_HEADS * 128, (32 + VALUE_HEADS) * 128
SETTINGS = {
    "context_length": 262144,
    "embedding_length": HIDDEN,
    "vocab_size": VOCABULARY,
    "layer_norm_rms_eps": 1e-6,
    "tokenizer_model": "none",
    "head_count": 24,
    "head_count_kv": 2,
    "key_length": 256,
    "value_length": 256,
    "rope_dimension_sections": [11, 11, 10, 0],
    "rope_dimension_count": 64,
    "rope_freq_base": 1e7,
    "ssm_conv_kernel": 4,
    "ssm_inner_size": VALUES,
    "ssm_state_size": 128,
    "ssm_time_step_rank": VALUE_HEADS,
    "ssm_group_count": 16,
    "expert_count": EXPERTS,
    "expert_used_count": 10,
    "expert_feed_forward_length": EXPERT_WIDTH,
    "expert_shared_feed_forward_length": EXPERT_WIDTH,
    "hyper_connection_count": STREAMS,
    "hyper_connection_low_rank": RANK,
    "indexer_head_count": 4,
    "indexer_key_length": 128,
    "indexer_top_k": 2048,
    "ple_layers": [1],
    "ple_ngram_size": 3,
    "ple_heads_per_ngram": 8,
    "ple_conv_kernel": 4,
    "ple_eos_token_id": 256,
    "embedding_length_per_layer_input": 160,
    "ple_layer_multipliers": [23703573157769, 20109073645365, 8052911324071],
    "ple_head_offsets": [HEAD_ROWS * head for head in range(16)],
    "ple_head_vocab_sizes": [HEAD_ROWS] * 16,
}

Tensors = dict[str, tuple[str, tuple[int, ...]]]
"""The type and shape of each. Where llama.cpp can take two matrices as one, they are merged."""
ENDS: Tensors = {
    "token_embd.weight": ("Q4_0", (VOCABULARY, HIDDEN)),
    "per_layer_token_embd.weight": ("Q4_0", (16 * HEAD_ROWS, 160)),
    "output_hc_norm.weight": ("F32", (WIDTH,)),
    "output_hc_down.weight": ("Q8_0", (RANK, WIDTH)),
    "output_hc_up.weight": ("Q8_0", (WIDTH, RANK)),
    "output.weight": ("Q4_0", (VOCABULARY, HIDDEN)),
}
EVERY_LAYER: Tensors = {
    **{f"hc_{x}_norm.weight": ("F32", (WIDTH,)) for x in ("attn", "ffn")},
    **{f"hc_{x}_down_inject.weight": ("Q8_0", (RANK + STREAMS, WIDTH)) for x in ("attn", "ffn")},
    **{f"hc_{x}_up.weight": ("Q8_0", (WIDTH, RANK)) for x in ("attn", "ffn")},
    "ffn_gate_inp.weight": ("F16", (EXPERTS, HIDDEN)),
    "ffn_gate_up_exps.weight": ("Q4_0", (EXPERTS, 2 * EXPERT_WIDTH, HIDDEN)),
    "ffn_down_exps.weight": ("Q4_0", (EXPERTS, HIDDEN, EXPERT_WIDTH)),
    "ffn_gate_inp_shexp.weight": ("F32", (HIDDEN,)),
    **{f"ffn_{x}_shexp.weight": ("Q4_0", (EXPERT_WIDTH, HIDDEN)) for x in ("gate", "up")},
    "ffn_down_shexp.weight": ("Q4_0", (HIDDEN, EXPERT_WIDTH)),
}
DELTA_NET: Tensors = {
    "attn_qkv_gate.weight": ("Q4_0", (CHANNELS + VALUES, HIDDEN)),
    "ssm_beta_alpha.weight": ("F16", (2 * VALUE_HEADS, HIDDEN)),
    "ssm_conv1d.weight": ("F32", (CHANNELS, 4)),
    **dict.fromkeys(("ssm_dt.bias", "ssm_a"), ("F32", (VALUE_HEADS,))),
    "ssm_norm.weight": ("F32", (128,)),
    "ssm_out.weight": ("Q4_0", (HIDDEN, VALUES)),
}
ATTENTION: Tensors = {
    "attn_q.weight": ("Q4_0", (2 * 24 * 256, HIDDEN)),
    **{f"attn_{x}.weight": ("Q4_0", (2 * 256, HIDDEN)) for x in "kv"},
    "attn_output.weight": ("Q4_0", (HIDDEN, 24 * 256)),
    **{f"attn_{x}_norm.weight": ("F32", (256,)) for x in "qk"},
    "indexer.q_proj.weight": ("F16", (4 * 128, HIDDEN)),
    "indexer.k_proj.weight": ("F16", (128, HIDDEN)),
    **{f"indexer.{x}_norm.weight": ("F32", (128,)) for x in "qk"},
}
NGRAMS: Tensors = {
    "ple_key.weight": ("Q4_0", (WIDTH, HIDDEN)),
    "ple_value.weight": ("Q4_0", (HIDDEN, HIDDEN)),
    **{f"ple_norm_{x}.weight": ("F32", (WIDTH,)) for x in ("key", "query", "conv")},
    "ple_conv1d.weight": ("F32", (WIDTH, 4)),
}


def tensors(layers: int) -> Iterator[tuple[str, tuple[str, tuple[int, ...]]]]:
    yield from ENDS.items()
    for layer in range(layers):
        own = EVERY_LAYER | (ATTENTION if layer % 4 == 3 else DELTA_NET)
        for name, form in (own | (NGRAMS if layer == 1 else {})).items():
            yield f"blk.{layer}.{name}", form


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file")
    parser.add_argument("--layers", type=int, default=8)
    args = parser.parse_args()

    writer, contents = gguf.GGUFWriter(args.file, "qwen4exp"), []
    ratios = [4 * (layer % 4 == 3) for layer in range(args.layers)]
    by_layers = {"block_count": args.layers, "attention_compress_ratios": ratios}
    for name, value in (SETTINGS | by_layers).items():
        getattr(writer, f"add_{name}")(value)
    pool = np.random.default_rng(0).normal(0, 0.02, (100_003, 32)).astype(np.float32)
    for name, (type_name, shape) in tensors(args.layers):
        kind = gguf.GGMLQuantizationType[type_name]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // block * block_bytes
        writer.add_tensor_info(name, shape, pool.dtype, size, kind)
        fixed = 1.0 if "norm" in name else -1.0 if name.endswith("ssm_a") else None
        contents.append((kind, size, fixed))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    coded = {kind: gguf.quants.quantize(pool, kind) for kind in {each[0] for each in contents}}
    for kind, size, fixed in contents:
        source = coded[kind] if fixed is None else np.full_like(pool[0], fixed)
        writer.write_tensor_data(np.resize(source.view(np.uint8), size))
    writer.close()


if __name__ == "__main__":
    main()
