"""What a step takes beside token ids: embedding rows, rotary positions, and tokens to score."""

import math

import numpy as np
import pytest

import ortgdn
from ortgdn.engine.scheduling.scheduler import MOST_SCORED
from support.checkpoints import random_checkpoint, transformers_model
from support.decoders import BareDecoder
from support.engines import finish, log_softmax


def run(engine, prompt, **options):
    request = engine.add(prompt, **{"stop_tokens": ()} | options)
    finish(engine)
    assert request.finish_reason == "length"
    return request


@pytest.fixture(scope="module")
def pictured(tmp_path_factory, device):
    """A transformers model with M-RoPE, and its export."""
    root, model = tmp_path_factory.mktemp("pictured"), transformers_model("dense")
    model.save_pretrained(source := root / "checkpoint")
    tokenizer = random_checkpoint(root / "bytes") / "tokenizer.json"
    (source / tokenizer.name).write_bytes(tokenizer.read_bytes())
    return model, ortgdn.export(source, root / "model", device=device, dtype="fp32").folder


def picture(model, seed, rows=4, columns=6):
    """Text, a grid of made-up embeddings, and more text, with the positions of Qwen's images."""
    random, size = np.random.default_rng(seed), rows * columns
    grid = np.stack([np.zeros(size, int), *np.divmod(np.arange(size), columns)])
    before, after = np.arange(70), 70 + max(rows, columns) + np.arange(60)
    positions = np.hstack([np.tile(before, (3, 1)), 70 + grid, np.tile(after, (3, 1))])
    embeddings = random.normal(0, 0.3, (size, model.config.hidden_size)).astype("f")
    tokens = [*range(70), *[3] * size, *range(60)]
    return tokens, {"embeddings": {70: embeddings}, "positions": positions}


@pytest.mark.parametrize("options", [{}, {"prefill_chunk": 7}, {"draft": "ngram"}], ids=str)
def test_embeddings_and_positions_give_what_transformers_does(pictured, device, options):
    torch = pytest.importorskip("torch")
    model, folder = pictured
    engine = ortgdn.Engine(folder, overlap=True, fixed_drafts=True, **options)
    cases = [picture(model, 0), picture(model, 1), picture(model, 0, 6, 4), picture(model, 0)]
    settings = {"max_new_tokens": 8, "logprobs": 0, "stop_tokens": ()}
    requests = [engine.add(tokens, **extra, **settings) for tokens, extra in cases]
    finish(engine)
    assert requests[3].cached_tokens > 70 + 24
    assert all(request.cached_tokens <= 70 + 4 for request in requests[:3])
    for request, (prompt, extra) in zip(requests, cases, strict=True):
        later = extra["positions"].max() + 1 + np.tile(np.arange(8), (3, 1))
        positions = torch.tensor(np.hstack([extra["positions"], later]))[:, None]
        with torch.no_grad():
            embedded = model.get_input_embeddings()(torch.tensor([request.tokens]))
            embedded[0, 70:94] = torch.tensor(extra["embeddings"][70])
            logits = model(inputs_embeds=embedded, position_ids=positions).logits[0].numpy()
        wanted = log_softmax(logits)[len(prompt) - 1 + np.arange(8), request.new_tokens]
        found = [each.logprob for each in request.logprobs]
        np.testing.assert_allclose(found, wanted, atol=1e-4 if device == "cpu" else 3e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"embeddings": {0: np.zeros((1, 3))}}, r"must be \[n, 64\]"),
        ({"embeddings": {2: np.zeros((2, 64))}}, "overlap others or the prompt's end"),
        ({"embeddings": {0: np.zeros((2, 64)), 1: np.zeros((1, 64))}}, "at 1 overlap"),
        ({"embeddings": {-1: np.zeros((1, 64))}}, "at least 0"),
        ({"embeddings": {0: "text"}}, "cannot have the type"),
        ({"positions": [0, 1, 2]}, r"must be \[3, 3\]"),
        ({"positions": [[0, 1, 3]] * 3}, "from 0 to 2"),
        ({"positions": [[0, 0.5, 1]] * 3}, "cannot have the type"),
        ({"prompt_logprobs": 21}, "at most 20"),
        ({"max_new_tokens": 0}, "at least 1"),
        ({"min_new_tokens": 300}, "at most 256"),
        ({"cache_salt": 5}, "must be text"),
    ],
)
def test_bad_options_are_named(plain, options, message):
    with pytest.raises(ortgdn.OrtgdnError, match=message):
        plain.add([1, 2, 3], **options)


@pytest.fixture(scope="module")
def plain(small):
    return ortgdn.Engine(small / "target", threads=1)


@pytest.mark.parametrize("new", [0, 3])
@pytest.mark.parametrize("length", [1, 2, MOST_SCORED + 50])
def test_a_prompt_is_scored_whether_cached_or_not(pictured, device, length, new):
    folder, prompt = pictured[1], np.random.default_rng(0).integers(200, size=length).tolist()
    engine = ortgdn.Engine(folder, overlap=True, draft="ngram")
    unscored = run(engine, prompt, max_new_tokens=3)
    request = run(engine, prompt, prompt_logprobs=2, max_new_tokens=new)
    assert request.new_tokens == unscored.new_tokens[:new]
    assert [each.token for each in request.prompt_logprobs] == prompt[1:]

    torch = pytest.importorskip("torch")
    with torch.no_grad():
        expected = log_softmax(pictured[0](torch.tensor([prompt])).logits[0].numpy())
    close = {"abs": 1e-4 if device == "cpu" else 3e-3}
    for each, row in zip(request.prompt_logprobs, expected, strict=False):
        assert each.logprob == pytest.approx(row[each.token], **close)
        assert [x for _, x in each.alternatives] == pytest.approx(-np.sort(-row)[:2], **close)


def test_a_whole_context_can_be_scored(plain, small):
    prompt = [token % 200 for token in range(plain.context_length)]
    request = run(plain, prompt, prompt_logprobs=0, max_new_tokens=0)
    last = log_softmax(BareDecoder(small / "target").in_pieces([prompt[:-1]], [])[0, -1])
    assert math.isclose(request.prompt_logprobs[-1].logprob, last[prompt[-1]], abs_tol=1e-4)
