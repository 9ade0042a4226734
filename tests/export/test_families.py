"""The shared blocks serve a family that is unlike Qwen's, with no change."""

from types import MappingProxyType

import numpy as np
import pytest

import ortgdn
from ortgdn.export.blocks.feed_forward import swiglu
from ortgdn.export.blocks.linear_attention import DeltaWeights
from ortgdn.export.blocks.norm import Norm, normalised
from ortgdn.export.config import ModelConfig
from ortgdn.export.families import FAMILIES
from ortgdn.export.families.family import Family
from ortgdn.export.rotary import read_rotary
from ortgdn.fusions.layer import Geometry
from support.checkpoints import random_ids, transformers_logits
from support.decoders import BareDecoder

SIZES = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_allow_neg_eigval": False,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "eos_token_id": 0,
}


class OlmoHybrid(Family):
    """Plain gains, norms after the attention layers, no attention gate, and other tensor names."""

    model_types = ("olmo_hybrid",)
    defaults = MappingProxyType({})

    def read_config(self):
        rotary = read_rotary(self.text, 32, self.notes)
        sizes = {"vocab_size": 264, "hidden_size": 64, "layers": 2, "attention_layers": (1,)}
        heads = {"geometry": Geometry(2, 2, 32, 32), "heads": 2, "kv_heads": 2, "head_size": 32}
        return ModelConfig(**sizes, **heads, rotary=rotary, tied=False)

    def layers(self, checkpoint, mixing, x):
        graph = mixing.graph

        def matrix(name, rows=64, columns=64):
            return checkpoint.matrix(f"{name}.weight", rows, columns)

        def norm(x, name):
            return normalised(graph, x, Norm(name, checkpoint.array(f"{name}.weight", 64), 1e-6))

        def linear(x, name, role):
            return graph.linear(x, name, role, matrix(name))

        def mlp(x, name):
            gate, up = (matrix(f"{name}.{part}_proj", 96) for part in ("gate", "up"))
            return swiglu(graph, name, x, gate, up, matrix(f"{name}.down_proj", 64, 96))

        name = "layers.0.linear_attn"
        taps = [checkpoint.array(f"{name}.{p}_conv1d.weight", 64, 1, 4) for p in "qkv"]
        weights = DeltaWeights(
            qkvz=[matrix(f"{name}.{part}_proj") for part in "qkvg"],
            ba=[matrix(f"{name}.{part}_proj", 2) for part in "ba"],
            conv=np.concatenate(taps),
            a_log=checkpoint.array(f"{name}.A_log", 2),
            dt_bias=checkpoint.array(f"{name}.dt_bias", 2),
            norm=Norm("o_norm", checkpoint.array(f"{name}.o_norm.weight", 32), 1e-5),
        )
        mixed = mixing.delta(0, name, norm(x, "layers.0.attention_layer_norm"), weights)
        x = graph.op("Add", x, linear(mixed, f"{name}.o_proj", "output"))
        x = graph.op("Add", x, mlp(norm(x, "layers.0.feedforward_layer_norm"), "layers.0.mlp"))

        name = "layers.1.self_attn"
        q, k, v = (linear(x, f"{name}.{part}_proj", "input") for part in "qkv")
        qkv = graph.op("Concat", norm(q, f"{name}.q_norm"), norm(k, f"{name}.k_norm"), v, axis=-1)
        mixed = linear(mixing.attend(1, qkv), f"{name}.o_proj", "output")
        x = mixing.finish(graph.op("Add", x, norm(mixed, "layers.1.feedforward_layer_norm")))
        x = graph.op("Add", x, norm(mlp(x, "layers.1.mlp"), "layers.1.post_feedforward_layernorm"))
        return norm(x, "norm")


@pytest.fixture
def model(tmp_path, monkeypatch):
    """It is saved as `checkpoint`, without a tokenizer."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.OlmoHybridConfig(**SIZES, initializer_range=0.2)
    model = transformers.OlmoHybridForCausalLM(config).eval()
    model.save_pretrained(tmp_path / "checkpoint")
    monkeypatch.setitem(FAMILIES, "olmo_hybrid", OlmoHybrid)
    return model


def test_a_new_family_is_one_class(model, tmp_path):
    ids = random_ids(2, 20)
    report = ortgdn.export(tmp_path / "checkpoint", tmp_path / "onnx", device="cpu", logits="all")
    logits = BareDecoder(report.folder).in_pieces(ids, [18, 1])
    np.testing.assert_allclose(logits, transformers_logits(model, ids), atol=1e-4)


def test_a_new_family_can_be_calibrated(model, tmp_path):
    ids, choices = random_ids(16, 60), {"device": "cpu", "logits": "all", "quantize": "int4"}
    expected, errors = transformers_logits(model, ids), []
    for recipe in ("calibrated", "searched"):
        ortgdn.export(tmp_path / "checkpoint", tmp_path / recipe, recipe=recipe, **choices)
        logits = BareDecoder(tmp_path / recipe).in_pieces(ids, [])
        errors.append(np.square(logits - expected).mean())
    assert errors[0] < errors[1]
