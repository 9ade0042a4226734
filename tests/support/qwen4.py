"""Qwen4 checkpoints with transformers' answers, and random models that need neither."""

from unittest import mock

import numpy as np
import pytest

from ortgdn.bench.geometries import QWEN4_GEOMETRIES
from ortgdn.bench.random_model import export_random_model
from support.checkpoints import SMALL, randomised

RECORDED = ["q4exp_k2v6_16x32", "q4moe_k2v4_16x32", "q4_k2v4_32x32"]
SIZES = SMALL | {"hc_lowrank": 32, "indexer_budget": 8, "indexer_head_dim": 64}
EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "ngram_vocab_size_base": 50,
}


def recorded(test_data, name):
    """A checkpoint's folder, and its answers."""
    folder = test_data / "qwen4/checkpoints" / name
    return folder, dict(np.load(folder / "ref.npz"))


def random_model(folder, device, geometry="flash-next", **options):
    """What `bench --model` exports, shrunk."""
    shrunk = {geometry: QWEN4_GEOMETRIES[geometry] | SIZES | EXPERTS}
    with mock.patch.dict(QWEN4_GEOMETRIES, shrunk):
        return export_random_model(folder, device, geometry=geometry, **options)


def transformers_model(prefix, **changes):
    kind = getattr(pytest.importorskip("transformers"), f"{prefix}ForCausalLM")
    return randomised(kind, kind.config_class(**SIZES | {"eos_token_id": 7} | changes), 0.1)
