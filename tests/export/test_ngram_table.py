"""Exporting the n-gram block, and its table in each format."""

import sys
import tracemalloc

import ml_dtypes
import numpy as np
import onnx_ir as ir
import pytest
import safetensors.numpy

import ortgdn
from ortgdn import modelfile
from support.checkpoints import random_ids
from support.decoders import BareDecoder
from support.ngrams import TABLE, ngram_checkpoint
from support.op_case import assert_close
from support.op_runner import needs_stock_ops

pytestmark = needs_stock_ops
PARTS = [f"{TABLE}.shard_{part}.weight" for part in range(12)]
IDS = random_ids(2, 24)


def export(tmp_path, name="model", options=(), **checkpoint):
    source = ngram_checkpoint(tmp_path / f"{name}_source", **checkpoint)
    options = {"device": "cpu", "logits": "all", "check": False, **dict(options)}
    return ortgdn.export(source, tmp_path / name, **options).folder


def weight(folder, part=""):
    return modelfile.load(folder).graph.initializers[f"layers.1.ple.table{part}"].const_value


def as_fp8(tensors):
    for name in PARTS:
        tensors[name] = (tensors[name].astype(np.float32) * 64).astype(ml_dtypes.float8_e4m3fn)
    tensors[f"{TABLE}.weight_scale"] = np.array([1 / 64], ml_dtypes.bfloat16)


def through_fp8(tensors):
    as_fp8(tensors)
    scale = tensors.pop(f"{TABLE}.weight_scale").astype(np.float32)
    tensors[f"{TABLE}.weight"] = (
        np.vstack([tensors.pop(name).astype("f") for name in PARTS]) * scale
    )


def test_parts_are_joined_by_number_and_stay_in_16_bits(tmp_path):
    table = weight(export(tmp_path))
    tensors = safetensors.numpy.load_file(tmp_path / "model_source/model.safetensors")
    assert table.dtype == ir.DataType.BFLOAT16
    assert table.tobytes() == b"".join(tensors[name].tobytes() for name in PARTS)


def test_an_fp8_table_keeps_its_codes_and_its_scale(tmp_path):
    nvfp4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    coded = export(tmp_path, edit=as_fp8, quantization_config=nvfp4)
    expected = BareDecoder(export(tmp_path, "floats", edit=through_fp8)).in_pieces(IDS, [])
    assert weight(coded).dtype == ir.DataType.UINT8
    for library in (False, True):
        assert_close(BareDecoder(coded, library=library).in_pieces(IDS, [5]), expected, 1e-5, "")


@pytest.mark.parametrize(("quantize", "error"), [("int4", 0.1), ("int8", 0.007)])
def test_quantised_tables(tmp_path, quantize, error):
    folder = export(tmp_path, options={"quantize": quantize})
    codes, codebook, scales = (weight(folder, p).numpy() for p in ("", ".codebook", ".scales"))
    tensors = safetensors.numpy.load_file(tmp_path / "model_source/model.safetensors")
    rows = np.vstack([tensors[name] for name in PARTS])
    assert_close(codebook[codes].reshape(-1, 32) * scales, rows, error, "the table")
    ours, stock = (BareDecoder(folder, library=x).in_pieces(IDS, [1, 5]) for x in (True, False))
    assert_close(ours, stock, 0.05, "logits")  # each rounds the products' inputs in its own way


@pytest.mark.parametrize("library", [False, True])
def test_padding_on_either_side_moves_no_n_gram(tmp_path, library, device):
    options = {"device": device, "dtype": "fp32", "logits": "last"}
    decoder = BareDecoder(export(tmp_path, options=options), device, library=library)
    expected = decoder.in_pieces(IDS[:, :8], [])[:, -1]
    padded = np.stack([np.r_[[9] * 5, IDS[0, :7]], np.r_[IDS[1, :7], [9] * 5]])
    decoder.reset(2)(padded, np.array([[0] * 5 + [1] * 7, [1] * 7 + [0] * 5]))
    assert_close(decoder(IDS[:, 7:8])[:, -1], expected, 1e-4, "logits")


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_the_table_is_never_in_memory(tmp_path, quantize, monkeypatch):
    monkeypatch.setattr(sys.modules["ortgdn.export.matrix"], "processors", lambda: 1)
    source = ngram_checkpoint(tmp_path / "source", part_rows=2**17)  # a table of 101 MB
    tracemalloc.start()
    try:
        ortgdn.export(source, tmp_path / "model", device="cpu", quantize=quantize, check=False)
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        ({"edit": lambda tensors: tensors.pop(PARTS[5])}, "a part is missing"),
        ({"ple_layer_ids": [0]}, "layer numbers from 1 to 2"),
        ({"eos_token_id": None}, "the token at which n-grams end"),
        ({"heads_per_ngram": 3}, "a multiple of the 6 n-gram heads"),
    ],
)
def test_refusals(tmp_path, checkpoint, message):
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        export(tmp_path, **checkpoint)


def test_n_grams_end_at_the_config_s_first_eos_and_not_at_a_stop_token(tmp_path):
    (node,) = (n for n in modelfile.load(export(tmp_path)).graph if n.op_type == "NGramEmbedding")
    assert node.attributes.get_int("eos_token_id") == 2
