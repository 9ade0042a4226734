"""Qwen3.8-Flash-Next and Qwen4 in the engine, with each drafter."""

import numpy as np
import onnx_ir as ir
import pytest
from onnx_ir.passes.common import RemoveUnusedNodesPass

import ortgdn
from ortgdn.bench.model import time_rounds
from ortgdn.bench.traffic import Traffic
from ortgdn.folder import LAYER_OUTPUT, ROTARY_TABLES, ModelFolder
from ortgdn.runtime import create_session
from support.checkpoints import random_ids
from support.decoders import BareDecoder, run
from support.drafters import drafts_of, random_dflash
from support.engines import alone, assert_alternatives, assert_no_leak, finish, log_softmax
from support.op_runner import needs_stock_ops
from support.qwen4 import RECORDED, random_model, recorded

pytestmark = needs_stock_ops
# Attention on CUDA is never wider than fp16.
ERROR = {"cpu": 1e-4, "cuda": 2e-2}
OPTIONS = {"threads": 1, "kv_tokens": 4096, "state_slots": 16, "lanes": 4}


@pytest.fixture(scope="module", params=RECORDED)
def exported(request, device, test_data, tmp_path_factory):
    """The folder, with a random DFlash2 drafter, the checkpoint, and its answers."""
    (source, answers), root = recorded(test_data, request.param), tmp_path_factory.mktemp("qwen4")
    choices = {"device": device, "dtype": "fp32", "logits": "all", "check": False}
    drafter = random_dflash(root / "drafter", source, second=True)
    return ortgdn.export(source, root / "model", drafter=drafter, **choices).folder, source, answers


def assert_recorded(engine, answers, device):
    """The first new token's likeliest alternatives, and then the greedy tokens."""
    count, last = answers["greedy"].shape[1], answers["logits"][:, -1].astype(np.float64)
    requests = [
        engine.add(ids.tolist(), max_new_tokens=count, logprobs=20) for ids in answers["ids"]
    ]
    finish(engine)
    assert [request.new_tokens for request in requests] == answers["greedy"].tolist()
    for request, logits in zip(requests, last, strict=True):
        assert_alternatives(request.logprobs[0], logits, ERROR[device])
    assert_no_leak(engine.scheduler)
    return requests


@pytest.mark.parametrize("chunk", [None, 13])
def test_recorded_answers_whole_and_in_chunks(exported, device, chunk):
    folder, _, answers = exported
    engine = ortgdn.Engine(folder, prefill_chunk=chunk, prefix_cache=False, **OPTIONS)
    assert_recorded(engine, answers, device)
    for ids, logits in zip(answers["ids"], answers["logits"].astype(np.float64), strict=True):
        request = engine.add(ids.tolist(), max_new_tokens=0, prompt_logprobs=0)
        finish(engine)
        expected = log_softmax(logits)[np.arange(len(ids) - 1), ids[1:]]
        scores = [each.logprob for each in request.prompt_logprobs]
        np.testing.assert_allclose(scores, expected, atol=ERROR[device])


def test_recorded_answers_from_a_cached_prefix(exported, device):
    folder, _, answers = exported
    engine = ortgdn.Engine(folder, overlap=True, **OPTIONS)
    for ids, length in zip(answers["ids"], (102, 123), strict=True):
        engine.add(ids[:length].tolist(), max_new_tokens=1)
    finish(engine)
    assert all(request.cached_tokens > 100 for request in assert_recorded(engine, answers, device))


@pytest.mark.parametrize("drafter", ["ngram", "model", "mtp", "dflash"])
def test_recorded_tokens_with_each_drafter(exported, drafter):
    folder, source, answers = exported
    if drafter == "mtp" and not (source / "mtp_ref.npz").exists():
        with pytest.raises(ortgdn.OrtgdnError, match="has an MTP head"):
            ortgdn.Engine(folder, draft=drafter)
        return
    draft = folder if drafter == "model" else drafter
    engine = ortgdn.Engine(folder, draft=draft, fixed_drafts=True, prefill_chunk=50, **OPTIONS)
    runs = drafts_of(engine, answers["ids"].tolist(), max_new_tokens=24)
    assert [request.new_tokens for request, _ in runs] == answers["greedy"].tolist()
    if drafter == "model":  # its own drafts all stand
        assert all(0 < len(drafts) < 8 for _, drafts in runs)
    if drafter == "mtp":
        guesses = np.load(source / "mtp_ref.npz")["logits_whole"][:, -1].argmax(axis=-1)
        assert [drafts[1][0] for _, drafts in runs] == guesses.tolist()


def load(file):
    return ir.external_data.load_to_model(ir.load(file))


def compute(model, value, given, device):
    """One value of a model. Its inputs are `given`, or else empty states and caches."""
    model.graph.outputs[:] = [value]
    RemoveUnusedNodesPass()(model)
    feed = {}
    for each in model.graph.inputs:
        dtype, shape = each.dtype.numpy(), [n if isinstance(n, int) else None for n in each.shape]
        if each.name.startswith("cache."):
            shape = [1, shape[1], 256, shape[3]]
        empty = np.zeros([1, *(size or 0 for size in shape[1:])], dtype)
        feed[each.name] = np.asarray(given.get(each.name, empty), dtype)
    [result] = run(create_session(ir.to_proto(model).SerializeToString(), device), feed).values()
    return result


def input_of(model, op_type):
    return next(node for node in model.graph if node.op_type == op_type).inputs[0]


def test_recorded_logits_of_the_mtp_head(exported, device):
    folder, source, answers = exported
    if not (source / "mtp_ref.npz").exists():
        pytest.skip("it has no MTP head")
    expected = np.load(source / "mtp_ref.npz")
    for row, ids in enumerate(answers["ids"]):
        target, head, count = load(folder / "model.onnx"), load(folder / "mtp.onnx"), len(ids)
        given = {name: x.const_value.numpy() for name, x in target.graph.initializers.items()}
        [tap] = (x.name for x in head.graph.inputs if x.name.endswith(".output"))
        streams = ir.convenience.create_value_mapping(target.graph)[tap]
        prompt = {"input_ids": [ids], "attention_mask": np.ones((1, count))}
        given |= {
            tap: compute(target, streams, prompt, device),
            "candidates": [*ids[1:], answers["greedy"][row, 0]],
            "places": range(count),
            "rows": range(count - 24, count),
            "cu_seqlens": [0, count],
            "max_length": [count],
            "turns": [*range(count)] * 3,
        }
        zeros = (
            "turns_advance",
            "rows_advance",
            "past_lengths",
            "past_lengths_advance",
            "block_table",
            "table_starts",
        )
        given |= {name: [0] for name in zeros}
        [logits] = compute(head, input_of(head, "Sample"), given, device)
        clear = expected["margin_whole"][row] > (1e-4 if device == "cpu" else 3e-3)
        assert clear.sum() > 12
        np.testing.assert_allclose(
            logits[clear], expected["logits_whole"][row, clear], atol=ERROR[device]
        )


@pytest.fixture(scope="module")
def random(device, tmp_path_factory):
    return random_model(
        tmp_path_factory.mktemp("random"), device, dtype="fp32", heads=["mtp", "dflash"]
    )


def test_dflash_taps_the_mean_of_the_streams(random, device):
    context = load(random / "dflash.context.onnx")
    streams = np.random.default_rng(0).standard_normal((4, 1, 5, 4, 64))
    given = {LAYER_OUTPUT % i: tap.reshape(1, 5, -1) for i, tap in enumerate(streams)}
    taps = compute(context, input_of(context, "FusedMatMul"), given, device)
    np.testing.assert_allclose(taps, np.concatenate(streams.mean(axis=3), axis=-1), atol=1e-6)


@pytest.mark.parametrize("drafter", [None, "mtp", "dflash"])
def test_requests_that_are_pre_empted_get_their_tokens(random, drafter):
    prompts, settings = random_ids(3, 21).tolist(), {"max_new_tokens": 30, "stop_tokens": ()}
    options = {"kv_tokens": 112, "block_size": 16, "prefill_chunk": 9, "overlap": True}
    engine = ortgdn.Engine(random, draft=drafter, fixed_drafts=True, **OPTIONS | options)
    requests, expected = [engine.add(prompt, **settings) for prompt in prompts], alone(random)
    finish(engine)
    assert engine.scheduler.preemptions
    assert [each.new_tokens for each in requests] == [expected(p, **settings) for p in prompts]


@pytest.mark.parametrize("geometry", ["flash-next", "qwen4-35b-a3b"])
def test_the_benchmark_runs_on_random_codes(geometry, device, tmp_path):
    folder = random_model(tmp_path, device, geometry, quantize="int4", heads=["mtp"])
    logits = BareDecoder(folder, device)(random_ids(1, 12))
    assert np.isfinite(logits).all()
    assert logits.std() > 0.01
    assert time_rounds(folder, device, "mtp", 3, lanes=[1], threads=1)
    traffic, plain = Traffic.of(ModelFolder.open(folder), device), load(folder / "model.onnx")
    [lookup] = (node for node in plain.graph if node.op_type == "NGramEmbedding")
    looked_up = [lookup.inputs[4], *(plain.graph.initializers[name] for name in ROTARY_TABLES)]
    others = set(plain.graph.initializers.values()) - set(looked_up)
    assert traffic.weights + traffic.experts <= sum(x.const_value.nbytes for x in others)
    assert traffic.step(1, 1, 10**5) == traffic.step(1, 1, 2048) > traffic.step(1, 1, 1)
