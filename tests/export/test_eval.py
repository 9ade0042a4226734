"""`ortgdn eval` gives the figures that the models' own logits give."""

import json
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import ortgdn
from ortgdn.evaluate import evaluate, score, windows
from ortgdn.tokenizer import Tokenizer
from support.checkpoints import copy_of, edit_json, random_checkpoint
from support.decoders import BareDecoder
from support.ngrams import ngram_checkpoint
from support.op_runner import needs_stock_ops

TEXT = "".join(f"Line {i} of a café's text,\n\n  indented 'twice'.\n" for i in range(12))


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("eval")
    (home / "text").write_text(TEXT)
    for name, seed in (("model", 0), ("other", 1)):
        source = random_checkpoint(home / f"{name}-checkpoint", seed=seed)
        ortgdn.export(source, home / name, device="cpu", logits="all", check=False)
    return home


def expected_figures(home, context):
    ids = np.array(Tokenizer(home / "model").encode(TEXT))

    def scores(name):
        decoder, parts = (
            BareDecoder(home / name),
            np.split(ids[:-1], range(context, len(ids) - 1, context)),
        )
        logits = np.concatenate([decoder.in_pieces([w], [])[0] for w in parts]).astype(float)
        return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)

    ours, theirs = scores("model"), scores("other")
    return {
        "tokens": len(ids) - 1,
        "perplexity": np.exp(-ours[np.arange(len(ours)), ids[1:]].mean()),
        "reference_perplexity": np.exp(-theirs[np.arange(len(ours)), ids[1:]].mean()),
        "kl": (np.exp(theirs) * (theirs - ours)).sum(1).mean(),
        "top1": (ours.argmax(1) == theirs.argmax(1)).mean(),
    }


@pytest.mark.parametrize(
    "choices", [{}, {"logits": "all"}, {"draft_tokens": 3}, {"ops": "contrib"}], ids=str
)
def test_figures_of_any_export(choices, home, tmp_path, monkeypatch):
    monkeypatch.setattr(windows, "_CHARACTERS_A_PIECE", 100)
    ortgdn.export(home / "model-checkpoint", tmp_path, device="cpu", check=False, **choices)
    calls = []
    result = evaluate(
        tmp_path,
        home / "text",
        home / "other",
        context=300,
        progress=lambda *call: calls.append(call),
    )
    assert vars(result) == pytest.approx(expected_figures(home, 300), rel=1e-4)
    assert calls[-1] == (result.tokens, result.tokens)


@needs_stock_ops
def test_an_n_gram_block_of_stock_ops_keeps_its_states(home, tmp_path):
    source = ngram_checkpoint(tmp_path / "checkpoint")
    stock, fused = (
        ortgdn.export(source, tmp_path / ops, device="cpu", ops=ops, check=False).folder
        for ops in ("contrib", "mixer")
    )
    result = evaluate(stock, home / "text", fused)
    assert result.perplexity == pytest.approx(result.reference_perplexity, rel=1e-4)
    assert result.kl < 1e-6


def test_one_model_is_scored_on_the_engine(home, monkeypatch):
    monkeypatch.delattr(score, "ScoringDecoder")
    result, expected = (
        evaluate(home / "model", home / "text", context=256),
        expected_figures(home, 256),
    )
    assert (result.tokens, result.kl) == (expected["tokens"], None)
    assert result.perplexity == pytest.approx(expected["perplexity"], rel=1e-4)


def test_a_model_that_the_engine_refuses_is_scored_in_a_session(home, monkeypatch):
    def refuse(*_, **__):
        raise ortgdn.OrtgdnError("an op is unknown")

    monkeypatch.setattr(score, "Engine", refuse)
    result = evaluate(home / "model", home / "text", context=256)
    assert result.perplexity == pytest.approx(expected_figures(home, 256)["perplexity"], rel=1e-4)


def test_the_command(home, tmp_path):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    command = [sys.executable, "-m", "ortgdn", "eval", home / "model", "--text", tmp_path / "text"]
    figures = json.loads(subprocess.check_output([*command, "--against", home / "other", "--json"]))
    assert figures == pytest.approx(expected_figures(home, 512), rel=1e-4)  # the model's context
    assert f"Perplexity {figures['perplexity']:.4f}" in subprocess.check_output(command, text=True)


def test_memory_does_not_grow_with_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(score, "_LOGITS_A_STEP", 2**18)
    source = random_checkpoint(tmp_path / "checkpoint", vocab_size=2**13, num_hidden_layers=1)
    folder = ortgdn.export(source, tmp_path / "onnx", device="cpu", check=False).folder
    (tmp_path / "text").write_text(TEXT * 4)
    tracemalloc.start()
    try:
        evaluate(folder, tmp_path / "text", folder)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 512 * 2**13 * 4  # one window's logits


@pytest.mark.parametrize(
    ("data", "message"),
    [(b"", "fewer than two"), (b"a", "fewer than two"), (b"caf\xe9 au lait", "not UTF-8")],
)
def test_texts_that_cannot_be_scored(data, message, home, tmp_path):
    (tmp_path / "text").write_bytes(data)
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        evaluate(home / "model", tmp_path / "text")


def test_models_that_cannot_be_compared(home, tmp_path):
    source = random_checkpoint(tmp_path / "checkpoint", vocab_size=300)
    larger = ortgdn.export(source, tmp_path / "larger", device="cpu", check=False).folder
    with pytest.raises(ortgdn.OrtgdnError, match="vocabularies of 264 and 300"):
        evaluate(home / "model", home / "text", larger)
    other = copy_of(home / "other", tmp_path / "other")
    edit_json(other / "tokenizer.json", normalizer={"type": "Lowercase"})
    with pytest.raises(ortgdn.OrtgdnError, match="split the text differently"):
        evaluate(home / "model", home / "text", other)
