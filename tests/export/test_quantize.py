"""The recipes: how they round, and how they spend their bits."""

import inspect
import textwrap

import numpy as np
import pytest
from onnxruntime.capi import _pybind_state
from safetensors.numpy import load_file, save_file

import ortgdn
from ortgdn import modelfile
from ortgdn.evaluate import evaluate
from ortgdn.export import matrix
from ortgdn.export.options import ExportOptions
from ortgdn.export.quantize.recipe import Recipe
from ortgdn.export.quantize.rounding import Scheme, quantise
from support.checkpoints import random_checkpoint, random_ids, relative_error, transformers_model
from support.decoders import BareDecoder
from support.folders import contents

WEIGHTS = np.random.default_rng(0).standard_t(8, (64, 256)).astype(np.float32) / 50


def rounded(weights, scheme):
    codes, scales, zero_points = quantise(weights, scheme, np.float16)
    assert codes.max() < 2**scheme.bits
    steps = codes - zero_points.repeat(scheme.block, 1).astype(np.float32)
    return steps * scales.repeat(scheme.block, 1)


def block_bytes(folder):
    """The bytes in a block of each quantised matrix."""
    tensors = modelfile.load(folder).graph.initializers
    return {
        n.removesuffix(".codes"): v.shape[2] for n, v in tensors.items() if n.endswith(".codes")
    }


@pytest.mark.parametrize("bits", [4, 8])
def test_plain_rounding_is_the_runtimes_own(bits):
    weights = np.concatenate([WEIGHTS, np.zeros((1, 256), np.float32), np.sign(WEIGHTS)])
    count = weights.size // 32
    packed, scales = np.zeros((count, 4 * bits), np.uint8), np.zeros(count, np.float32)
    theirs = getattr(_pybind_state, f"quantize_matmul_{bits}bits")
    theirs(
        packed, weights.reshape(-1, 1), scales, np.zeros(count, np.uint8), 32, 1, weights.size, True
    )
    expected = packed if bits == 8 else np.stack([packed & 15, packed >> 4], axis=-1)
    codes, our_scales, _ = quantise(weights, Scheme(bits, 32), np.float32)
    np.testing.assert_array_equal(our_scales.ravel(), scales)
    np.testing.assert_array_equal(codes.ravel(), expected.ravel())


@pytest.mark.parametrize("block", [32, 64, 128])
def test_searching_and_zero_points_each_cut_the_error(block):
    plain, searched, offset = (
        np.square(rounded(WEIGHTS, Scheme(4, block, *flags)) - WEIGHTS).sum()
        for flags in ((False, False), (False, True), (True, True))
    )
    assert searched < 0.93 * plain
    assert offset < 0.93 * searched


@pytest.mark.parametrize("zero_points", [False, True])
def test_blocks_without_a_spread(zero_points):
    weights = np.array([[0], [0.25], [-3], [1e-12]], np.float32).repeat(32, 1)
    scheme = Scheme(4, 32, zero_points, searched=True)
    np.testing.assert_allclose(rounded(weights, scheme), weights, rtol=1e-3, atol=1e-11)
    weights[0, 0] = np.nan
    assert np.isnan(rounded(weights, scheme)[0]).all()


def test_the_default_int4_cuts_the_divergence_within_five_bits(test_data, tmp_path):
    source, text = test_data / "checkpoints/trained_target", tmp_path / "text"
    ortgdn.export(source, tmp_path / "exact", device="cpu", check=False)
    text.write_text(inspect.getsource(textwrap)[:6000])
    divergence = {}
    for recipe in ("plain", "searched"):
        report = ortgdn.export(
            source, tmp_path / recipe, device="cpu", quantize="int4", recipe=recipe
        )
        divergence[recipe] = evaluate(report.folder, text, tmp_path / "exact", context=256).kl
    assert divergence["searched"] < 0.7 * divergence["plain"]
    stored = modelfile.load(report.folder).graph.initializers
    size = sum(v.const_value.nbytes for name, v in stored.items() if "rotary" not in name)
    assert 8 * size / 4_549_540 == pytest.approx(report.bits_per_weight)
    assert report.bits_per_weight <= 5


@pytest.mark.parametrize(("vocab_size", "head_bytes"), [(264, 128), (8192, 16)])
def test_the_head_is_int8_if_the_bits_allow(vocab_size, head_bytes, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": vocab_size}
    source = random_checkpoint(tmp_path / "checkpoint", **sizes)
    report = ortgdn.export(source, tmp_path / "onnx", device="cpu", quantize="int4")
    found = block_bytes(report.folder)
    assert (found["lm_head"], found["layers.0.mlp.down_proj"]) == (head_bytes, 128)
    assert "embed_tokens" in found
    assert 4.3 < report.bits_per_weight <= 5


@pytest.mark.parametrize(("width", "block"), [(128, 64), (192, 32)])
def test_experts_in_halved_blocks_cost_the_recipe_nothing_more(width, block):
    """CUDA's `QMoE` needs an even number of blocks, so a width of 192 starts from the finest."""
    recipe = Recipe(ExportOptions(device="cuda", dtype="bf16", quantize="int4"))
    shapes = (2 * width, 128), (128, width)
    assert recipe.scheme("experts", "experts", *shapes).block == block
    recipe.scheme("qkv", "input", (8, 128))
    recipe.spend(8 * 2 * (16 + 4), 16)  # two more blocks in each row of qkv
    assert recipe.scheme("qkv", "input", (8, 128)).block == block


def test_the_plain_recipe_treats_all_alike_and_spares_an_untied_embedding(checkpoint, tmp_path):
    report = ortgdn.export(
        checkpoint, tmp_path / "onnx", device="cpu", quantize="int4", recipe="plain"
    )
    found = block_bytes(report.folder)
    assert set(found.values()) == {16}
    assert "embed_tokens" not in found


def snap_to_offset_grids(folder):
    """Replace the matrices by ones that int4 holds exactly, given each row's own zero point."""
    random, tensors = np.random.default_rng(0), load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and "conv1d" not in name:
            codes, rows = random.integers(16, size=tensor.shape), (*tensor.shape[:-1], 1)
            codes[..., 0::32], codes[..., 1::32] = 0, 15
            zero_points = 8 if "embed" in name else random.integers(6, 10, rows)
            tensors[name] = ((codes - zero_points) * random.choice([1, 2], rows) / 512).astype("f")
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture(scope="module", params=["dense", "moe"])
def snapped(request, tmp_path_factory):
    """A checkpoint and its logits. Every expert is active, so that rounding cannot change which."""
    folder = tmp_path_factory.mktemp(request.param)
    sizes = {"hidden_size": 128, "linear_num_value_heads": 4, "num_hidden_layers": 2}
    widths = ["intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size"]
    sizes |= dict.fromkeys(widths, 128) | {"num_experts_per_tok": 4, "vocab_size": 1024}
    transformers_model(request.param, **sizes).save_pretrained(folder / "checkpoint")
    snap_to_offset_grids(folder / "checkpoint")
    ortgdn.export(folder / "checkpoint", folder / "exact", device="cpu", logits="all")
    return folder / "checkpoint", BareDecoder(folder / "exact").in_pieces(random_ids(2, 20), [])


@pytest.mark.parametrize("block_size", [None, 32, 64, 128])
def test_the_search_finds_an_exact_grid_at_any_block_size(snapped, block_size, device, tmp_path):
    source, expected = snapped
    choices = {"quantize": "int4", "block_size": block_size, "logits": "all"}
    ortgdn.export(source, tmp_path, device=device, **choices)
    for library in (True, False):
        actual = BareDecoder(tmp_path, device, library=library).in_pieces(random_ids(2, 20), [19])
        # What is left is the rounding of activations, to bf16 or int8.
        assert relative_error(actual, expected) < 0.04
    if block_size:
        assert block_bytes(tmp_path)["layers.0.linear_attn.in_proj_qkvz"] == block_size // 2


@pytest.mark.parametrize("choices", [{"quantize": "int4"}, {"ops": "contrib"}], ids=str)
def test_the_result_does_not_depend_on_the_cores(choices, checkpoint, tmp_path, monkeypatch):
    ortgdn.export(checkpoint, tmp_path / "whole", device="cpu", check=False, **choices)
    monkeypatch.setattr(matrix, "processors", lambda: 5)
    monkeypatch.setattr(matrix, "_PIECE_ELEMENTS", 3000)
    monkeypatch.setattr(matrix, "_TRANSPOSED_ROWS", 50)
    ortgdn.export(checkpoint, tmp_path / "pieces", device="cpu", check=False, **choices)
    assert contents(tmp_path / "whole") == contents(tmp_path / "pieces")


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"block_size": 64}, "give --quantize too"),
        ({"quantize": "int4", "block_size": 48}, "use one of 32, 64, 128"),
        ({"quantize": "int4", "block_size": 128}, "64 inputs, which is not a multiple of 128"),
    ],
)
def test_block_sizes_that_do_not_fit_are_refused(choices, message, checkpoint, tmp_path):
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        ortgdn.export(checkpoint, tmp_path / "onnx", **choices)


@pytest.mark.parametrize(
    ("width", "dtype", "message"), [(32, "bf16", "multiple of 64, not 32"), (64, "fp32", "no fp32")]
)
def test_experts_that_cudas_qmoe_cannot_run_are_refused(width, dtype, message, tmp_path):
    transformers_model("moe", moe_intermediate_size=width).save_pretrained(tmp_path / "checkpoint")
    choices = {"device": "cuda", "ops": "contrib", "quantize": "int8", "dtype": dtype}
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        ortgdn.export(tmp_path / "checkpoint", tmp_path / "onnx", **choices)
