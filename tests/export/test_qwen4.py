"""Exports of Qwen3.8-Flash-Next and Qwen4, in bare sessions."""

import json
import re

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ortgdn
from ortgdn import modelfile
from ortgdn.bench.random_source import write_config
from ortgdn.chat.effort import effort_variables
from ortgdn.export import graph
from ortgdn.export.families import read_family
from ortgdn.tokenizer import Tokenizer
from support import releases
from support.checkpoints import copy_of, edit_json, random_ids, transformers_logits
from support.decoders import BareDecoder
from support.op_runner import needs_stock_ops
from support.qwen4 import EXPERTS, RECORDED, recorded, transformers_model

pytestmark = needs_stock_ops
FLASH_NEXT = "qwen4/published/Qwen3.8-Flash-Next"
# Attention on CUDA is never wider than fp16.
ERROR = {"cpu": 1e-4, "cuda": 2e-2}


@pytest.mark.parametrize("name", RECORDED)
def test_recorded_logits(name, device, test_data, tmp_path):
    source, answers = recorded(test_data, name)
    ortgdn.export(source, tmp_path, device=device, dtype="fp32", logits="all", mtp=False)
    model = modelfile.load(tmp_path / "model.onnx")
    gates = sum(node.op_type.startswith("StreamMix") for node in model.graph)
    assert gates == 2 * read_family(source).config.layers + 1
    for library in (True, False):
        decoder = BareDecoder(tmp_path, device, library=library)
        for pieces in ([], [33, 1, 1, 1, 1, 30, 3]):
            logits = decoder.in_pieces(answers["ids"], pieces)
            np.testing.assert_allclose(logits, answers["logits"], atol=ERROR[device])


@pytest.mark.parametrize(
    ("choices", "median", "ninth_decile"),
    [
        ({"dtype": "fp16"}, 0.01, 0.05),
        ({"dtype": "bf16"}, 0.06, 0.2),
        ({"quantize": "int8"}, 0.08, 0.25),
    ],
    ids=str,
)
def test_reduced_precision_by_quantiles(choices, median, ninth_decile, device, test_data, tmp_path):
    """Near ties flip, so a few positions are far off. In bf16, transformers' own logits are off
    by 0.03 at the median position and by 0.38 at the worst."""
    source, answers = recorded(test_data, RECORDED[0])
    ortgdn.export(source, tmp_path, device=device, logits="all", mtp=False, check=False, **choices)
    logits = BareDecoder(tmp_path, device).in_pieces(answers["ids"], [120, 8, 1, 1])
    errors = np.linalg.norm(logits - answers["logits"], axis=-1)
    errors /= np.linalg.norm(answers["logits"], axis=-1)
    assert (np.quantile(errors, [0.5, 0.9]) < [median, ninth_decile]).all()


INDEXER = {"indexer_n_heads": 12, "indexer_kv_heads": 1, "indexer_compress_ratio": 4}
OTHER_SIZES = {
    "Qwen4": {
        "intermediate_size": 96,
        "hc_count": 2,
        "hc_lowrank": 20,
        "tie_word_embeddings": True,
    },
    "Qwen4Exp": EXPERTS | INDEXER | {"ple_layer_ids": [1, 3], "output_gate_type": "sigmoid"},
    "Qwen4Moe": EXPERTS | INDEXER | {"hc_count": 3, "norm_topk_prob": False},
}


@pytest.mark.parametrize("prefix", OTHER_SIZES)
def test_other_sizes_match_transformers(prefix, tmp_path):
    network = transformers_model(prefix, **OTHER_SIZES[prefix])
    network.save_pretrained(tmp_path / "checkpoint")
    ids = random_ids(2, 30)
    report = ortgdn.export(tmp_path / "checkpoint", tmp_path / "onnx", device="cpu", logits="all")
    assert report.model_type.endswith("_text")
    logits = BareDecoder(report.folder).in_pieces(ids, [13, 1])
    np.testing.assert_allclose(logits, transformers_logits(network, ids), atol=1e-4)


@pytest.mark.parametrize(
    ("scheme", "form", "kept"),
    [("W4A16", "pack-quantized", True), ("FP8_DYNAMIC", "float-quantized", False)],
)
def test_a_quantised_release(scheme, form, kept, tmp_path, monkeypatch):
    monkeypatch.setattr(graph, "_INT8_ARITHMETIC", 0)
    network = transformers_model("Qwen4Exp", **EXPERTS, **INDEXER, ple_layer_ids=[2])
    network.bfloat16().save_pretrained(tmp_path / "checkpoint")
    writer = releases.compressed_tensors(scheme, form, **{"group_size": 32} if kept else {})
    layers = releases.LINEAR_LAYERS + r"|input_mix_weight_(down|up)\.weight"
    logits, notes = [], []
    for source in releases.write_release(tmp_path / "checkpoint", tmp_path, *writer, layers):
        report = ortgdn.export(source, f"{source}-onnx", device="cpu", logits="all", check=False)
        logits.append(BareDecoder(report.folder)(random_ids(1, 10)))
        notes += report.notes
    assert ("kept the release's int4 weights as they are" in notes) == kept
    np.testing.assert_allclose(*logits, atol=1e-4)


@pytest.mark.parametrize(("rank", "bits"), [(96, {8}), (20, set())])
def test_gates_keep_eight_bits_in_any_blocks(rank, bits, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "linear_num_value_heads": 4}
    transformers_model("Qwen4", hc_lowrank=rank, **sizes).save_pretrained(tmp_path / "checkpoint")
    choices = {"quantize": "int4", "block_size": 128, "ops": "contrib", "check": False}
    ortgdn.export(tmp_path / "checkpoint", tmp_path / "onnx", device="cpu", **choices)
    products = (
        n for n in modelfile.load(tmp_path / "onnx/model.onnx").graph if "bits" in n.attributes
    )
    assert {n.attributes["bits"].value for n in products if ".up." in n.inputs[1].name} == bits


def write_stand_in(test_data, folder):
    """Flash-Next's config and tensors, with four layers and an eighth of each width."""

    def shrunk(size):
        return {248320: 320, 2500012: table_rows}.get(size, size // 8 if size >= 128 else size)

    small = load_file(recorded(test_data, RECORDED[0])[0] / "model.safetensors")
    table_rows = sum(len(x) for name, x in small.items() if ".shard_" in name) // 128
    copy_of(test_data / FLASH_NEXT, folder).chmod(0o755)
    for file in folder.glob("*.json"):
        ids = re.sub(r"\b2480\d\d\b", lambda id: str(int(id[0]) - 248044 + 256), file.read_text())
        file.write_text(ids)
    (folder / "tokenizer.json").write_bytes(
        (write_config(folder.parent / "bytes", "flash-next") / "tokenizer.json").read_bytes()
    )
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    sizes = [k for k in text if re.search("_size$|_dim$|lowrank|num_experts$", k)]
    text |= {key: shrunk(text[key]) for key in sizes}
    text |= {"num_hidden_layers": 4, "layer_types": text["layer_types"][:4]}
    text |= {"ngram_vocab_size_base": 100}
    text["rope_parameters"]["mrope_section"] = [2, 1, 1]
    config["vision_config"] |= {"depth": 1, "hidden_size": 32, "intermediate_size": 32}
    (folder / "config.json").write_text(json.dumps(config))

    rng, tensors = np.random.default_rng(0), {}
    for name, kind, shape in map(str.split, (folder / "tensors.tsv").read_text().splitlines()):
        if kind == "I64":
            tensors[name] = small[name]
        elif not re.search(r"visual\.(?!blocks\.0\.norm1\.bias)|layers\.([4-9]|\d\d)", name):
            shape = [32] if "visual" in name else [shrunk(int(n)) for n in shape.split(",")]
            tensors[name] = (0.1 * rng.standard_normal(shape, "f")).astype(ml_dtypes.bfloat16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def test_a_stand_in_for_flash_next_matches_transformers(test_data, tmp_path):
    source = write_stand_in(test_data, tmp_path / "checkpoint")
    report = ortgdn.export(source, tmp_path / "onnx", device="cpu", logits="all")
    kept = "kept the multi-token prediction head, for --draft mtp"
    assert set(report.notes) == {kept, "skipped the vision tower"}

    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    oracle, tokenizer = transformers.AutoTokenizer.from_pretrained(source), Tokenizer(report.folder)
    chat, effort = [{"role": "user", "content": "Caf\u00e9?"}], {"reasoning_effort": "low"}
    ids = tokenizer.encode(tokenizer.render(chat, **effort))
    assert (
        ids == oracle.apply_chat_template(chat, add_generation_prompt=True, **effort)["input_ids"]
    )
    network = transformers.Qwen4ExpForConditionalGeneration.from_pretrained(
        source, dtype=torch.float32
    )
    logits = BareDecoder(report.folder).in_pieces([ids[-30:]], [20, 1])
    np.testing.assert_allclose(logits, transformers_logits(network, [ids[-30:]]), atol=2e-4)


def test_the_benchmark_has_the_published_sizes(test_data, tmp_path):
    ours = read_family(write_config(tmp_path, "flash-next")).text.values
    published = read_family(test_data / FLASH_NEXT).text.values
    own = {"eos_token_id", "rope_parameters", "ngram_vocab_size_base"}
    assert {key for key, value in ours.items() if published[key] != value} == own
    assert 16 * ours["ngram_vocab_size_base"] * 160 * 2 <= 8e9


def test_a_tokenizer_in_tokenizer_compat_is_used_and_no_code_runs(checkpoint, tmp_path):
    expected = Tokenizer(checkpoint).encode("Caf\u00e9<|endoftext|>")
    (compat := checkpoint / "tokenizer-compat").mkdir()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (checkpoint / name).rename(compat / name)
    (compat / "chat_template.jinja").write_text(
        "{% if reasoning_effort in ('off', 'low', 'high', 'xhigh') %}"
        "{{ reasoning_effort }}{% endif %}"
    )
    remote = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    (checkpoint / "tokenizer_config.json").write_text(json.dumps(remote))
    (checkpoint / "own.py").write_text("raise SystemExit('it ran')")
    edit_json(checkpoint / "config.json", auto_map={"AutoConfig": "own.Own"})

    report = ortgdn.export(checkpoint, tmp_path / "onnx", device="cpu", check=False)
    assert any("tokenizer-compat/" in note for note in report.notes)
    assert not list(report.folder.rglob("*.py"))
    assert "auto_map" not in (report.folder / "tokenizer_config.json").read_text()
    tokenizer = Tokenizer(report.folder)
    assert tokenizer.encode("Caf\u00e9<|endoftext|>") == expected
    efforts = (effort_variables(x, tokenizer.template) for x in ("none", "minimal", "high", "max"))
    assert [tokenizer.render([], **each) for each in efforts] == ["off", "low", "high", "xhigh"]
