"""A stand-in for each published model, shrunk but with every key, matches transformers."""

import json
import re

import numpy as np
import pytest
import tokenizers

import ortgdn
from ortgdn.export.synthetic import byte_tokenizer
from ortgdn.tokenizer import Tokenizer
from support.checkpoints import transformers_logits
from support.decoders import BareDecoder

MODELS = [
    *(f"Qwen3.5-{size}" for size in ("0.8B", "2B", "4B", "9B", "27B")),
    *(f"Qwen3.5-{size}" for size in ("35B-A3B", "122B-A10B", "397B-A17B")),
    "Qwen3.6-35B-A3B",
    "Qwen3.8-27B",
]
FIRST_ADDED, LAST_IN_FILE = 248044, {"Qwen3.8-27B": 248076}
SHRUNK = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "num_experts": 12,
    "num_hidden_layers": 4,
    "vocab_size": 320,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
}
SHRUNK_VISION = {
    "depth": 1,
    "hidden_size": 32,
    "intermediate_size": 32,
    "out_hidden_size": 32,
    "num_heads": 2,
}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Höhe <m>"}}]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Åbo", "n": [1]}}}
CHAT = [
    {"role": "system", "content": "Be brief.<|audio_start|>"},
    {"role": "user", "content": [{"type": "text", "text": "\u0915\u093f cafe\u0301, 2024?"}]},
    {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [CALL]},
    {"role": "tool", "content": "noon"},
    {"role": "assistant", "content": "<think>so</think>At noon."},
    {"role": "user", "content": "Thanks"},
]


def published(test_data, model, name):
    """A model's own file, or else that of its nearest relative, with ids that follow the bytes'."""
    relatives = (model, model.replace("3.6", "3.5"), "Qwen3.5-27B", "Qwen3.5-0.8B")
    files = (test_data / "published" / relative / name for relative in relatives)
    text = next(file for file in files if file.exists()).read_text()
    return re.sub(r"\b2480\d\d\b", lambda match: str(int(match[0]) - FIRST_ADDED + 256), text)


def write_tokenizer(test_data, model, folder):
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        (folder / name).write_text(published(test_data, model, name))
    listed = json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    vocabulary = byte_tokenizer().get_vocab()
    vocabulary["ķà"] = vocabulary.pop("ÿ")  # a merge of a letter with its combining mark
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [("ķ", "à")]))
    count = LAST_IN_FILE.get(model, 248069) - FIRST_ADDED + 1
    backend.add_tokens([tokenizers.AddedToken(**token) for token in listed.values()][:count])
    backend.save(str(folder / "tokenizer.json"))


def write_stand_in(test_data, model, folder):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = json.loads(published(test_data, model, "config.json"))
    text = config["text_config"]
    text |= {key: size for key, size in SHRUNK.items() if key in text}
    text["layer_types"] = text["layer_types"][:4]
    config["vision_config"] |= SHRUNK_VISION
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    if (test_data / "published" / model / "generation_config.json").exists():
        (folder / "generation_config.json").write_text(
            published(test_data, model, "generation_config.json")
        )
    write_tokenizer(test_data, model, folder)

    kind = getattr(transformers, config["architectures"][0])
    with torch.device("meta"):
        shapes = kind(transformers.AutoConfig.from_pretrained(folder)).state_dict()
    if config["tie_word_embeddings"]:
        del shapes["lm_head.weight"]
    layer = "model.language_model.layers.3."
    shapes |= {k.replace(layer, "mtp.layers.0."): v for k, v in shapes.items() if layer in k}
    for part in ("fc", "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        shapes[f"mtp.{part}.weight"] = torch.empty((32, 64) if part == "fc" else 32)
    torch.manual_seed(0)
    tensors = {name: 0.2 * torch.randn(tensor.shape) for name, tensor in shapes.items()}
    for name in tensors:
        if not name.endswith(("A_log", "linear_attn.norm.weight")):
            tensors[name] = tensors[name].bfloat16()
    shard = "model.safetensors-00001-of-00001.safetensors"
    pytest.importorskip("safetensors.torch").save_file(tensors, folder / shard)
    index = {"metadata": {}, "weight_map": dict.fromkeys(tensors, shard)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return kind.from_pretrained(folder, dtype=torch.float32), set(tensors)


@pytest.mark.parametrize("model", MODELS)
def test_stand_in_matches_transformers(model, test_data, tmp_path):
    source = tmp_path / "checkpoint"
    network, names = write_stand_in(test_data, model, source)
    if (listing := test_data / "published" / model / "tensors.tsv").exists():
        real = [line.split()[0] for line in listing.read_text().splitlines()]
        assert {re.sub(r"\.\d+\.", ".", n) for n in real} == {
            re.sub(r"\.\d+\.", ".", n) for n in names
        }
    report = ortgdn.export(source, tmp_path / "onnx", device="cpu", logits="all")
    kept = "kept the multi-token prediction head, for --draft mtp"
    assert set(report.notes) == {kept, "kept the vision tower, for images and video"}

    oracle = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(source)
    tokenizer = Tokenizer(report.folder)
    for variables in ({"tools": TOOLS}, {"enable_thinking": True}, {"enable_thinking": False}):
        expected = oracle.apply_chat_template(CHAT, add_generation_prompt=True, **variables)
        ids = tokenizer.encode(tokenizer.render(CHAT, **variables))
        assert ids == expected["input_ids"]

    ids = [ids[-70:]]
    logits = BareDecoder(report.folder).in_pieces(ids, [66, 1])
    np.testing.assert_allclose(logits, transformers_logits(network, ids), atol=1e-4)

    genai = json.loads((report.folder / "genai_config.json").read_text())
    stops = {oracle.eos_token_id, *np.atleast_1d(network.generation_config.eos_token_id)}
    assert set(genai["model"]["eos_token_id"]) == stops == {256, 258}
    assert genai["model"]["pad_token_id"] == oracle.pad_token_id
    if (source / "generation_config.json").exists():
        sampling = {"do_sample": True, "temperature": 1.0, "top_k": 20, "top_p": 0.95}
        assert sampling.items() <= genai["search"].items()
