"""Exported models give transformers' logits."""

import numpy as np
import pytest

import ortgdn
from support.checkpoints import (
    YARN,
    greedy_cases,
    random_ids,
    transformers_logits,
    transformers_model,
)
from support.decoders import BareDecoder

TOLERANCE = 1e-4
SHARED = [
    "next_2l_k2v4_16x32",
    "q35_k2v2_16x16",
    "q35_k2v6_16x32",
    "q35moetext_k2v4_16x32",
    "q35text_2l_k2v4_16x16",
    "q35text_k2v6_16x32",
    "trained_target",
]
with_and_without_library = pytest.mark.parametrize("library", [True, False], ids=["ours", "stock"])


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE, equal_nan=False)


def exported(model, folder, **choices):
    model.save_pretrained(folder / "checkpoint")
    return ortgdn.export(folder / "checkpoint", folder / "onnx", device="cpu", **choices).folder


@pytest.fixture(scope="module", params=["dense", "nested", "moe", "next"])
def fresh(request, tmp_path_factory):
    model = transformers_model(request.param)
    return model, exported(model, tmp_path_factory.mktemp(request.param), logits="all")


@pytest.fixture(scope="module")
def dense():
    return transformers_model("dense")


@pytest.mark.parametrize("name", SHARED)
def test_saved_checkpoints(name, test_data, tmp_path):
    source = test_data / "checkpoints" / name
    reference = np.load(source / "ref.npz")
    ortgdn.export(source, tmp_path, device="cpu", logits="all")
    for library in (True, False):
        decoder = BareDecoder(tmp_path, library=library)
        for sizes in ([], [7, 1, 1, 65]):
            assert_close(decoder.in_pieces(reference["ids"], sizes), reference["logits"])


@with_and_without_library
def test_trained_model_continues_as_in_transformers(library, test_data, tmp_path):
    ortgdn.export(test_data / "checkpoints/trained_target", tmp_path, device="cpu")
    decoder, tokenizer = (
        BareDecoder(tmp_path, library=library),
        ortgdn.Generator(tmp_path).tokenizer,
    )
    for case in greedy_cases(test_data):
        assert (
            decoder.greedy(tokenizer.encode(case["prompt"]), len(case["tokens"])) == case["tokens"]
        )


@with_and_without_library
def test_one_graph_takes_any_batch_and_length(fresh, library):
    model, folder = fresh
    ids = random_ids(3, 200)
    expected, decoder = transformers_logits(model, ids), BareDecoder(folder, library=library)
    for batch in (1, 3):
        for length in (1, 5, 64, 65, 200):
            assert_close(decoder.in_pieces(ids[:batch, :length], []), expected[:batch, :length])


@pytest.mark.parametrize("sizes", [[1], [2], [64], [1] * 69], ids=["1+69", "2+68", "64+6", "steps"])
def test_pieces_carry_the_state(fresh, sizes):
    model, folder = fresh
    ids = random_ids(2, 70)
    assert_close(BareDecoder(folder).in_pieces(ids, sizes), transformers_logits(model, ids))


@with_and_without_library
@pytest.mark.parametrize("side", ["left", "right", "anywhere"])
def test_padded_rows_give_what_they_give_alone(fresh, library, side):
    model, folder = fresh
    ids, random = random_ids(4, 24), np.random.default_rng(1)
    mask = np.arange(20) < np.array([[20], [2], [13], [9]])
    mask = {"right": mask, "left": mask[:, ::-1], "anywhere": random.permuted(mask, axis=1)}[side]
    mask = np.concatenate([mask, np.ones((4, 4), bool)], axis=1)
    decoder = BareDecoder(folder, library=library)
    for ends in ([20, 21, 22], [8, 16, 20, 21]):  # in the second, some pieces are all padding
        decoder.reset(4)
        pieces = zip(np.split(ids, ends, axis=1), np.split(mask, ends, axis=1), strict=True)
        logits = np.concatenate([decoder(*piece) for piece in pieces], axis=1)
        for row, real in enumerate(mask):
            assert_close(logits[row, real], transformers_logits(model, ids[row, real][None])[0])


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
@pytest.mark.parametrize("pad", [0, 77])
@pytest.mark.parametrize("mask", [[0, 0, 0, 1, 1], [1, 1, 0, 0, 0]], ids=["left", "right"])
def test_last_logits_are_the_last_real_token_s(dense, tmp_path, ops, pad, mask):
    ids = np.full((1, 5), pad)
    ids[0, np.flatnonzero(mask)] = [5, 6]
    expected = transformers_logits(dense, [[5, 6, 7, 8]])
    decoder = BareDecoder(exported(dense, tmp_path, ops=ops))
    assert_close(decoder(ids, [mask]), expected[:, 1:2])
    assert_close(decoder([[7, 8, pad]], [[1, 1, 0]]), expected[:, 3:])


@pytest.mark.parametrize("cache", [11, 40])
def test_mask_as_wide_as_the_cache(dense, tmp_path, cache):
    """As onnxruntime-genai feeds it when CUDA graphs are on, up to a full cache."""
    ids, lengths = random_ids(2, 11), [8, 3]
    decoder = BareDecoder(exported(dense, tmp_path)).reset(2, cache)
    mask = (np.arange(cache) < np.array(lengths)[:, None]).astype(np.int64)
    logits = [decoder(ids[:, :8], whole_mask=mask)]
    for column in (8, 9, 10):
        mask[:, column] = 1
        logits.append(decoder(ids[:, column : column + 1], whole_mask=mask))
    for row, length in enumerate(lengths):
        alone = transformers_logits(dense, [[*ids[row, :length], *ids[row, 8:]]])
        assert_close(np.concatenate(logits, axis=1)[row], alone[0, -4:])


def test_verify_logits_are_the_last_tokens(dense, tmp_path):
    ids = random_ids(1, 12)
    expected = transformers_logits(dense, ids)
    decoder = BareDecoder(exported(dense, tmp_path, draft_tokens=3))
    assert_close(decoder(ids[:, :10]), expected[:, 9:10])
    assert_close(decoder.output("verify_logits"), expected[:, 6:10])
    decoder(ids[:, 10:])
    assert_close(decoder.output("verify_logits"), expected[:, 10:])
    assert decoder.output("state_update.0.conv_value").shape == (1, 4, 256)


VARIANTS = {
    "tied": ("dense", {"tie_word_embeddings": True}),
    "four rotary pairs": ("dense", {"head_dim": 32, "mrope_section": [2, 1, 1]}),
    "yarn": ("next", {"rope_parameters": YARN | {"rope_theta": 1e4, "partial_rotary_factor": 0.5}}),
    "dense and sparse layers": ("next", {"decoder_sparse_step": 2, "mlp_only_layers": [3]}),
    "raw routing weights": ("next", {"norm_topk_prob": False}),
    "no attention": ("dense", {"num_hidden_layers": 2}),
    "attention first": ("dense", {"layer_types": ["full_attention", "linear_attention"] * 2}),
    "conv width 2": ("dense", {"linear_conv_kernel_dim": 2}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_config_variants(variant, tmp_path):
    family, changes = VARIANTS[variant]
    model, ids = transformers_model(family, **changes), random_ids(2, 150)
    decoder = BareDecoder(exported(model, tmp_path, logits="all"))
    assert_close(decoder.in_pieces(ids, [140, 1]), transformers_logits(model, ids))
