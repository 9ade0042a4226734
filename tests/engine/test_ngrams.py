"""The n-gram block in the engine: each token's logprob is that of a bare stock session."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest

import ortgdn
from ortgdn import modelfile
from ortgdn.fusions.packing.step import PackingPass
from ortgdn.modelfile.in_use import QueuedReads
from support.checkpoints import copy_of, random_ids
from support.decoders import BareDecoder
from support.engines import RightUpToAPoint, finish, has_recorded, log_softmax
from support.ngrams import ngram_checkpoint
from support.op_ngrams import EOS
from support.op_runner import needs_stock_ops

pytestmark = needs_stock_ops
TEXT = random_ids(1, 200)[0].tolist()
REPLY = {"max_new_tokens": 20, "stop_tokens": (), "logprobs": 0}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return ngram_checkpoint(tmp_path_factory.mktemp("ngrams"))


@pytest.fixture(scope="module")
def folder(source, device):
    return ortgdn.export(source, source / device, device=device, dtype="fp32", check=False).folder


@pytest.fixture(scope="module")
def stock(source):
    report = ortgdn.export(source, source / "stock", device="cpu", logits="all", ops="contrib")
    return BareDecoder(report.folder, library=False)


def assert_right(stock, *requests):
    for request in requests:
        logits = stock.in_pieces([request.tokens[:-1]], [])[0, -len(request.new_tokens) :]
        best = log_softmax(logits).max(axis=1)
        assert request.new_tokens == logits.argmax(axis=1).tolist()
        np.testing.assert_allclose([each.logprob for each in request.logprobs], best, atol=1e-3)


def test_overlapped_steps_hash_the_token_that_the_host_has_not_seen(folder, stock, device):
    engine = ortgdn.Engine(folder, threads=1, overlap=True)
    requests = [engine.add(TEXT[:length], **REPLY) for length in (1, 2, 3, 30)]
    finish(engine)
    assert_right(stock, *requests)
    assert has_recorded(engine) == (device == "cuda")


@pytest.mark.parametrize("overlap", [False, True])
def test_any_number_of_drafts_is_undone_in_prompts_that_started_together(folder, stock, overlap):
    prompts = [TEXT[start : 2 * start + 5] for start in range(4)]
    replies = {prompt[0]: stock.greedy(prompt, 50) for prompt in prompts}
    drafter = RightUpToAPoint(lambda r: replies[r.tokens[0]], lambda _: drafter.rounds % 8)
    options = {"draft": drafter, "draft_tokens": 7, "fixed_drafts": True, "overlap": overlap}
    engine = ortgdn.Engine(folder, threads=1, **options)
    requests = [engine.add(prompt, **REPLY | {"max_new_tokens": 50}) for prompt in prompts]
    finish(engine)
    assert_right(stock, *requests)
    assert 8 < drafter.rounds < 25


def test_cached_prefixes_and_used_slots(folder, stock):
    engine = ortgdn.Engine(folder, threads=1, lanes=1, state_slots=4)
    for length in (81, 82, 83, 84):
        first = engine.add(TEXT[length : 2 * length], **REPLY)
        finish(engine)
        requests = [engine.add(prompt, **REPLY) for prompt in ([*first.tokens, 1], [length])]
        finish(engine)
        assert [request.cached_tokens for request in requests] == [length + 19, 0]
        assert_right(stock, first, *requests)


def test_eos_at_every_place_in_a_chunk(folder, stock):
    engine = ortgdn.Engine(folder, threads=1, prefill_chunk=4, lanes=1, prefix_cache=False)
    prompts = [[*TEXT[:place], *[EOS] * count, 9] for place in range(5) for count in (1, 2)]
    requests = [engine.add(prompt, **REPLY | {"max_new_tokens": 2}) for prompt in prompts]
    finish(engine)
    assert_right(stock, *requests)


def test_the_spec_names_the_table_as_staying_on_the_host(source, tmp_path):
    report = ortgdn.export(source, tmp_path / "model", device="cuda", quantize="int4", check=False)
    spec = PackingPass(device="cuda", context=512)(modelfile.load(report.folder)).spec
    assert set(spec.host_weights) == {"layers.1.ple.table", "layers.1.ple.table.scales"}


def test_a_file_that_is_cut_between_overlapped_steps_is_an_error(folder, tmp_path):
    engine = ortgdn.Engine(copy_of(folder, tmp_path / "model"), threads=1, overlap=True)
    request = engine.add([1, 2, 3], **REPLY)
    while len(request.new_tokens) < 6:
        engine.step()
    os.truncate(tmp_path / "model/model.onnx.data", 0)
    with pytest.raises(ortgdn.OrtgdnError, match=r"model\.onnx\.data was overwritten"):
        finish(engine)


@pytest.mark.skipif(sys.platform != "linux", reason="needs file leases")
def test_a_writer_waits_for_queued_work(tmp_path):
    (file := tmp_path / "table").write_bytes(b"rows")
    read = []
    guard = QueuedReads([file], lambda: (time.sleep(0.1), read.append(file.stat().st_size)))
    with guard.queuing():
        if not guard._files[0]._leased:
            pytest.skip("this file system gives no leases")
    subprocess.run([sys.executable, "-c", f"open({str(file)!r}, 'wb')"], check=True)
    assert read == [4]
    with pytest.raises(ortgdn.OrtgdnError, match="was overwritten"), guard.queuing():
        pass
