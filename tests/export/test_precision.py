"""Half-precision and quantised exports."""

import re

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from safetensors.numpy import load_file, save_file

import ortgdn
from ortgdn import modelfile
from ortgdn.export import graph
from ortgdn.runtime import create_session
from support.checkpoints import (
    random_checkpoint,
    random_ids,
    relative_error,
    transformers_model,
)
from support.decoders import BareDecoder

BLOCK_SIZE = 32
FORMS = {
    "fp32": {"dtype": "fp32"},
    "fp16": {"dtype": "fp16"},
    "bf16": {"dtype": "bf16"},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4", "recipe": "plain"},
}
# For weights that the form holds exactly, so this is the rounding of activations: to half
# precision, or to int8 in the CPU's quantised products. Attention on CUDA is never wider than fp16.
LOGIT_ERROR = {"fp32": 2e-3, "fp16": 5e-3, "bf16": 4e-2, "int8": 4e-2, "int4": 4e-2}


def snap_to_int4(folder):
    """Replace the matrices by ones that every form holds exactly, with a scale for each block."""
    random, tensors = np.random.default_rng(0), load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if tensor.ndim > 1 and "conv1d" not in name:
            codes = random.integers(-7, 8, (tensor.size // BLOCK_SIZE, BLOCK_SIZE))
            codes[np.arange(len(codes)), random.integers(BLOCK_SIZE, size=len(codes))] = -8
            scales = random.choice([-2, -1, 1, 2], (len(codes), 1)) / 512
            tensors[name] = (codes * scales).astype(tensor.dtype).reshape(tensor.shape)
    save_file(tensors, folder / "model.safetensors")
    return folder


def perplexity(logits, ids):
    logits = logits[:, :-1].astype(np.float64)
    chosen = np.take_along_axis(logits, ids[:, 1:, None], axis=2)[..., 0]
    return np.exp(np.mean(np.logaddexp.reduce(logits, axis=2) - chosen))


@pytest.mark.parametrize(
    ("form", "limit"), [("fp16", 0.005), ("bf16", 0.005), ("int8", 0.005), ("int4", 0.1)]
)
def test_perplexity(form, limit, device, test_data, tmp_path):
    source = test_data / "checkpoints/trained_target"
    reference = np.load(source / "ref.npz")
    ortgdn.export(source, tmp_path, device=device, logits="all", **FORMS[form])
    logits = BareDecoder(tmp_path, device).in_pieces(reference["ids"], [130, 1, 1])
    expected = perplexity(reference["logits"], reference["ids"])
    actual = perplexity(logits, reference["ids"])
    print(f"{form} on {device}: perplexity {actual:.4f}, transformers {expected:.4f}")
    assert abs(actual / expected - 1) < limit


@pytest.mark.parametrize("form", FORMS)
def test_padded_batch_is_near_float32(form, device, tmp_path):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    source = random_checkpoint(tmp_path / "checkpoint", tie_word_embeddings=True, **sizes)
    snap_to_int4(source)
    ortgdn.export(source, tmp_path / "exact", device="cpu", logits="all")
    ortgdn.export(source, tmp_path / form, device=device, logits="all", **FORMS[form])
    ids = random_ids(3, 80)
    mask = np.ones(ids.shape, bool)
    mask[1, :30] = mask[2, 50:70] = mask[2, 72:75] = False

    def logits(decoder):
        decoder.reset(3)
        ends = [70, 75, 76]
        pieces = zip(np.split(ids, ends, axis=1), np.split(mask, ends, axis=1), strict=True)
        return np.concatenate([decoder(*piece) for piece in pieces], axis=1)[mask]

    expected = logits(BareDecoder(tmp_path / "exact"))
    for library in (True, False):
        actual = logits(BareDecoder(tmp_path / form, device, library=library))
        assert relative_error(actual, expected) < LOGIT_ERROR[form]


@pytest.mark.parametrize("form", ["bf16", "int8", "int4"])
def test_experts(form, tmp_path):
    # Every expert is active, so that rounding cannot send a token to other ones.
    source, ids = tmp_path / "checkpoint", random_ids(2, 40)
    transformers_model("moe", num_experts_per_tok=4).save_pretrained(source)
    ortgdn.export(snap_to_int4(source), tmp_path / "exact", device="cpu", logits="all")
    ortgdn.export(source, tmp_path / form, device="cpu", logits="all", **FORMS[form])
    actual, expected = (BareDecoder(tmp_path / f).in_pieces(ids, [39]) for f in (form, "exact"))
    assert relative_error(actual, expected) < LOGIT_ERROR[form]
    op_types = {node.op_type for node in modelfile.load(tmp_path / form).graph}
    assert "Experts" in op_types


@pytest.mark.parametrize("form", ["fp32", "int4"])
def test_tied_embedding_is_stored_once_and_gates_stay_exact(form, tmp_path):
    source = random_checkpoint(tmp_path / "checkpoint", tie_word_embeddings=True, vocab_size=1000)
    ortgdn.export(source, tmp_path / form, device="cpu", **FORMS[form])
    weights = modelfile.load(tmp_path / form).graph.initializers
    tables = [name for name, w in weights.items() if w.shape[0] == 1000 and "scales" not in name]
    assert len(tables) == 1
    if form == "int4":
        assert weights["layers.0.linear_attn.in_proj_ba.weight"].dtype.name == "FLOAT"


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_only_shape_arithmetic_runs_on_the_host(form, tmp_path):
    source = random_checkpoint(tmp_path / "checkpoint", tie_word_embeddings=True)
    ortgdn.export(
        source, tmp_path / form, device="cuda", draft_tokens=7, check=False, **FORMS[form]
    )
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "placed.onnx")
    create_session(tmp_path / form / "model.onnx", "cuda", options=options)
    # Work that fell back to the host would need its tensors copied there and back.
    op_types = {node.op_type for node in ir.load(tmp_path / "placed.onnx").graph}
    assert "GatedDeltaMixer" in op_types
    assert not op_types & {"MemcpyFromHost", "MemcpyToHost"}


@pytest.mark.parametrize("family", ["dense", "moe"])
def test_half_precision_stays_half_in_the_file(family, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "_LARGEST_FOLDED_BYTES", 0)  # as if the model were large
    transformers_model(family).save_pretrained(tmp_path / "checkpoint")
    ortgdn.export(tmp_path / "checkpoint", tmp_path / "onnx", device="cpu", dtype="bf16")
    model = modelfile.load(tmp_path / "onnx").graph
    matrices = [v for n, v in model.initializers.items() if re.search("proj|embed|head", n)]
    assert {value.dtype for value in matrices} == {ir.DataType.BFLOAT16}
    assert not any(node.op_type == "Cast" for value in matrices for node in value.consumers())


@pytest.mark.parametrize("tied", [False, True])
def test_the_runtimes_quantiser_converts_a_contrib_export(tied, tmp_path):
    quantiser = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    source = snap_to_int4(random_checkpoint(tmp_path / "checkpoint", tie_word_embeddings=tied))
    ortgdn.export(source, tmp_path / "mixer", device="cpu")
    ortgdn.export(source, tmp_path / "contrib", device="cpu", ops="contrib")
    file = str(tmp_path / "contrib/model.onnx")
    converter = quantiser.MatMulNBitsQuantizer(file, block_size=BLOCK_SIZE, is_symmetric=True)
    converter.process()
    converter.model.save_model_to_file(file)
    assert {n.op_type for n in ir.load(file).graph if "MatMul" in n.op_type} == {"MatMulNBits"}
    actual, expected = (BareDecoder(tmp_path / f)(random_ids(1, 9)) for f in ("contrib", "mixer"))
    assert relative_error(actual, expected) < 1e-4
