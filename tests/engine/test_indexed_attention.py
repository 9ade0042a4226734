"""A model with an indexer gives what its standard nodes give, wherever a request is cut."""

import numpy as np
import pytest

import ortgdn
from ortgdn import modelfile
from support.checkpoints import random_ids
from support.decoders import BareDecoder
from support.engines import assert_alternatives, assert_no_leak, finish
from support.op_runner import needs_stock_ops
from support.qwen4 import random_model

pytestmark = needs_stock_ops
ERROR = {"cpu": 2e-5, "cuda": 2e-4}
OPTIONS = {"threads": 1, "kv_tokens": 4096, "state_slots": 16, "lanes": 4}


@pytest.fixture(scope="module")
def folder(device, tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("indexed"), device, dtype="fp32")


@pytest.fixture(scope="module")
def stock(folder, device):
    return BareDecoder(folder, device, library=False)


def assert_as_stock(request, stock, device):
    for n, chosen in enumerate(request.logprobs):
        logits = stock.reset()([request.tokens[: n - len(request.logprobs)]])[0, -1].astype(float)
        assert_alternatives(chosen, logits, ERROR[device])


def add(engine, prompt, count=3):
    return engine.add(prompt, max_new_tokens=count, logprobs=20, stop_tokens=(), temperature=0)


def test_no_score_or_bias_is_left_in_the_fused_model(folder):
    op_types = {node.op_type for node in modelfile.load(folder / "model.onnx").graph}
    assert {"BlockIndexer", "GatedAttention"} <= op_types
    assert not {"TopK", "GroupQueryAttention"} & op_types


@pytest.mark.parametrize("library", [True, False])
def test_padding_on_the_left_moves_no_block(folder, stock, device, library):
    ids, decoder = random_ids(2, 45), BareDecoder(folder, device, library=library).reset(2)
    mask = np.arange(45) >= np.array([[5], [0]])
    decoder(ids[:, :30], mask[:, :30])
    actual = decoder(ids[:, 30:], mask[:, 30:])[:, -1]
    expected = [stock.reset()([row[real]])[0, -1] for row, real in zip(ids, mask, strict=True)]
    np.testing.assert_allclose(actual, expected, atol=ERROR[device])


def test_requests_at_the_same_positions_keep_their_own_blocks(folder, stock, device):
    engine = ortgdn.Engine(folder, prefill_chunk=7, prefix_cache=False, **OPTIONS)
    lengths = [30, 30, 1, 2, 3, 11, 12]  # the budget is 8
    requests = [
        add(engine, ids[:n].tolist()) for ids, n in zip(random_ids(7, 30), lengths, strict=True)
    ]
    finish(engine)
    for request in requests:
        assert_as_stock(request, stock, device)
    assert_no_leak(engine.scheduler)


@pytest.mark.parametrize("shared", [65, 66, 67, 68])
def test_two_requests_go_on_from_a_prefix_that_ends_in_a_block(folder, stock, device, shared):
    engine, (prefix, *rests) = ortgdn.Engine(folder, **OPTIONS), random_ids(3, shared).tolist()
    add(engine, prefix, 1)
    finish(engine)
    requests = [add(engine, prefix + rest[:9]) for rest in rests]
    finish(engine)
    for request in requests:
        assert request.cached_tokens == shared
        assert_as_stock(request, stock, device)
