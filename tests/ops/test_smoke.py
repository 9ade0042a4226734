"""Every kind of kernel once: a set that is small enough to run under a sanitizer."""

import pytest

from support.op_attention import attention_case, check_attention, padded_case, with_positions
from support.op_case import BF16, F16, F32
from support.op_indexers import check_indexer, indexer_case, padded_indexer_case, with_selection
from support.op_inputs import (
    MIXED,
    ODD,
    QWEN_CONV,
    TUNED,
    commit_case,
    conv_case,
    delta_case,
    logged_case,
    mixer_case,
    norm_case,
    qwen_case,
    varlen_case,
)
from support.op_ngrams import embedding_case, history_commit_case, ngram_mixer_case
from support.op_products import (
    DENSE,
    FP8_ROW,
    FP8_TILE,
    INT4,
    INT8,
    SWIGLU,
    Form,
    experts_case,
    projection_case,
    stream_mix_case,
)
from support.op_sampling import check_sample, logits, sample_case

CAPTURE = {"state_update_capacity": 7}

CASES = {
    "conv_decode": lambda: conv_case(BF16, (2, 1), 256, **QWEN_CONV),
    "conv_verify": lambda: conv_case(F16, (2, 8), 256, state_length=4, **QWEN_CONV, **CAPTURE),
    "conv_prefill": lambda: conv_case(BF16, (2, 200), 256, **QWEN_CONV),
    "conv_generic": lambda: conv_case(F32, (2, 21), 37, 3, dilation=2, state_window=3),
    "conv_ragged": lambda: varlen_case(F16, MIXED, 256, activation="silu", **CAPTURE),
    "norm": lambda: norm_case(BF16, (5, 3 * 128), 128),
    "norm_generic": lambda: norm_case(F32, (5, 3 * 13), 13, activation="sigmoid"),
    "delta_decode": lambda: qwen_case(BF16, (2, 1), TUNED),
    "delta_verify": lambda: qwen_case(BF16, (2, 8), TUNED, **CAPTURE),
    "delta_prefill": lambda: qwen_case(BF16, (1, 200), TUNED),
    "delta_prefill_long": lambda: qwen_case(F16, (1, 600), TUNED),
    "delta_prefill_pairs": lambda: qwen_case(BF16, (12, 70), TUNED),
    "delta_prefill_float": lambda: qwen_case(F32, (1, 200), TUNED),
    "delta_ragged": lambda: qwen_case(F16, MIXED, TUNED, packed=False, **CAPTURE),
    "delta_generic": lambda: delta_case(F16, (2, 21), ODD, per_key=True, **CAPTURE),
    "mixer_decode": lambda: mixer_case(BF16, (2, 1), TUNED),
    "mixer_verify": lambda: mixer_case(BF16, (2, 8), TUNED, **CAPTURE),
    "mixer_prefill": lambda: mixer_case(BF16, (1, 200), TUNED),
    "mixer_prefill_pairs": lambda: mixer_case(F16, (12, 70), TUNED),
    "mixer_lead": lambda: mixer_case(BF16, [1, 800, 20, 0, 1], TUNED),
    "mixer_ragged": lambda: mixer_case(
        F16, [70, 0, 1, 8], TUNED, slots=[4, 0, -1, 2], pool_rows=5, **CAPTURE
    ),
    "mixer_key_major": lambda: mixer_case(F32, (2, 3), TUNED, state_dtype=F16, state_layout="kv"),
    "mixer_generic": lambda: mixer_case(F32, (2, 21), ODD, padding=0, **CAPTURE),
    "logged_decode": lambda: logged_case(BF16, [(3, 1), (8, 1)], TUNED),
    "logged_lanes": lambda: logged_case(BF16, [(n % 9, 1) for n in range(12)], TUNED),
    "logged_verify": lambda: logged_case(F16, [(2, 5), (4, 8)], TUNED),
    "logged_verify_lanes": lambda: logged_case(BF16, [(n % 9, n % 8) for n in range(12)], TUNED),
    "logged_mixed": lambda: logged_case(
        F16, [(5, 70), (0, 0), (8, 1), (3, 4), (2, 12), (0, 1)], TUNED, slots=[4, 0, 1, 2, 3, -1]
    ),
    "logged_generic": lambda: logged_case(F32, [(2, 21), (8, 1), (1, 3)], ODD, 3),
    "commit": lambda: commit_case(BF16, [0, 2, 4], TUNED),
    "commit_generic": lambda: commit_case(
        F32, [1, 4], ODD, state_dtype=BF16, slots=[2, 0], pool_rows=3, state_layout="kv"
    ),
    "projection_decode": lambda: projection_case(BF16, 1, 512, [72, 6], [INT4, DENSE], norm=True),
    "projection_verify": lambda: projection_case(F16, 8, 256, 144, Form(4, 128, True), **SWIGLU),
    "projection_lanes": lambda: projection_case(BF16, 31, 256, 72, INT8, residual=True),
    "projection_split": lambda: projection_case(BF16, 19, 2048, [72, 6], [INT4, DENSE], norm=True),
    "projection_twins": lambda: projection_case(BF16, 1090, 256, 2600, INT4, residual=True),
    "projection_prefill": lambda: projection_case(BF16, 500, 256, 144, INT4, **SWIGLU),
    "projection_dense_decode": lambda: projection_case(BF16, 1, 256, [72, 72], **SWIGLU),
    "projection_dense_prefill": lambda: projection_case(F16, 200, 256, 72, residual=True),
    "projection_rounded": lambda: projection_case(F32, 21, 96, 13, INT4, accuracy_level=4),
    "projection_generic": lambda: projection_case(F32, 21, 37, 13, Form(dtype=BF16), norm=True),
    "projection_fp8_decode": lambda: projection_case(BF16, 2, 512, 256, FP8_TILE, **SWIGLU),
    "projection_fp8_lanes": lambda: projection_case(F16, 21, 256, [72, 6], [FP8_ROW, DENSE]),
    "projection_fp8_prefill": lambda: projection_case(BF16, 400, 384, 128, FP8_TILE, residual=True),
    "projection_fp8_rounded": lambda: projection_case(
        BF16, 70, 896, [128, 6], [FP8_TILE, DENSE], norm=True, fp8_activations=1
    ),
    "projection_fp8_rounded_swiglu": lambda: projection_case(
        F16, 130, 640, 144, FP8_ROW, **SWIGLU, fp8_activations=1
    ),
    "projection_fp8_generic": lambda: projection_case(F32, 3, 37, 13, FP8_ROW),
    "experts_fp8": lambda: experts_case(BF16, 40, 256, 256, 4, FP8_TILE, shared=(256,)),
    "experts_decode": lambda: experts_case(BF16, 1, 512, 512, form=INT4, shared=(512,)),
    "experts_prefill": lambda: experts_case(F16, 200, 256, 256, form=INT4, shared=(512,)),
    "experts_lanes": lambda: experts_case(BF16, 21, 512, 128, form=INT4, shared=(256,)),
    "experts_wide": lambda: experts_case(BF16, 2, 128, 896, 16, INT8, k=16, shared=(256,)),
    "experts_runs_few": lambda: experts_case(BF16, 2, 512, 224, form=INT4, shared=(192,)),
    "experts_runs_prefill": lambda: experts_case(F16, 150, 256, 96, form=INT8, shared=()),
    "experts_generic": lambda: experts_case(F32, 21, 23, 7, 5, shared=(6,)),
    "ngram_embedding_decode": lambda: embedding_case([1, 8, 1], slots=[1, 4, -1], **CAPTURE),
    "ngram_embedding_prefill": lambda: embedding_case((2, 300), (2, F16)),
    "ngram_mixer": lambda: ngram_mixer_case(BF16, [20, 0, 1, 8], slots=[4, 0, -1, 2], **CAPTURE),
    "history_commit": lambda: history_commit_case(BF16, [0, 2, 8], slots=[4, -1, 0]),
    "stream_mix_decode": lambda: stream_mix_case(BF16, 1, 544, 64, INT8),
    "stream_mix_lanes": lambda: stream_mix_case(F16, 11, 96, count=3),
    "stream_mix_prefill": lambda: stream_mix_case(BF16, 70, form=INT8),
    "stream_mix_generic": lambda: stream_mix_case(F32, 3, 23, 7),
}


@pytest.mark.parametrize("name", CASES)
def test_matches_the_reference(each_path, name):
    each_path.check(CASES[name](), in_place=True)


@pytest.mark.parametrize("step", [[(700, 1), (63, 1)], [(60, 8), (None, 5)], [(130, 70)]])
@pytest.mark.parametrize(("dtype", "heads"), [(BF16, (8, 2, 256)), (F32, (4, 2, 32))])
def test_attention_matches_the_reference(each_path, step, dtype, heads):
    check_attention(each_path, attention_case(dtype, step, heads), in_place=True)


def test_a_prompt_beside_decoding_matches_the_reference(runner):
    step = [(0, 210), (700, 1), (None, 2), (63, 1)]
    check_attention(runner, attention_case(F16, step, (8, 8, 128)), in_place=True)


@pytest.mark.parametrize(("dtype", "heads"), [(BF16, (8, 2, 256)), (F32, (4, 2, 34))])
def test_padded_attention_matches_the_reference(each_path, dtype, heads):
    case = padded_case(dtype, [75, 3], 5, 70, 75, heads)
    check_attention(each_path, with_positions(case, mrope_height=1, mrope_width=1))


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_indexed_attention_matches_the_reference(each_path, dtype):
    step = [(700, 1), (None, 5), (30, 40), (402, 9)]
    check_indexer(each_path, indexer_case(dtype, step, 4, 128), in_place=True)
    check_indexer(each_path, padded_indexer_case(dtype, [75, 3], 5, 70, 75, 4, 128))
    check_attention(each_path, with_selection(attention_case(dtype, step, (4, 2, 256)), 35))


@pytest.mark.parametrize(
    "rows", [None, [{"alternatives": 3}, {"temperature": 1, "top_k": 20, "top_p": 0.7}]]
)
def test_sampling_matches_the_reference(runner, rows):
    check_sample(runner, sample_case(logits(2, 5000, BF16), rows))
