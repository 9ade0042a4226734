"""`echo` with `logprobs`, and lm-eval on it."""

import datasets
import lm_eval
import pytest
import torch
import transformers
from lm_eval.tasks import TaskManager

QUESTIONS = [
    {"question": "The sky is", "choices": ["blue", "a café", "x"], "label": 0},
    {"question": "Two and two make", "choices": ["five", "four", "22"], "label": 1},
]


@pytest.fixture(scope="module")
def scores(folder):
    """transformers' log probabilities of every token, after each of some tokens but the last."""
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder.parent / "checkpoint", dtype=torch.float32
    )
    return lambda tokens: model(torch.tensor([tokens[:-1]])).logits[0].detach().log_softmax(-1)


def _given(scores, tokens):
    return scores(tokens)[range(len(tokens) - 1), tokens[1:]].tolist()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("new", [0, 2])
def test_echo_scores_the_prompt(server, scores, new, stream):
    reply = server.complete("Hé there", echo=True, logprobs=2, max_tokens=new, stream=stream)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices

    def joined(field):
        return [item for choice in choices for item in getattr(choice.logprobs, field)]

    tokens = server.last.tokens
    assert (len(tokens), choices[-1].finish_reason) == (9 + new, "length")
    assert choices[0].text.startswith("Hé there")
    assert joined("tokens")[:4] == ["H", r"bytes:\xc3", r"bytes:\xa9", " "]
    assert joined("text_offset")[:4] == [0, 1, 2, 2]
    assert joined("token_logprobs") == pytest.approx([None, *_given(scores, tokens)], abs=1e-3)
    first, *tops = joined("top_logprobs")
    assert first is None
    assert [max(top.values()) for top in tops] == pytest.approx(
        scores(tokens).amax(1).tolist(), abs=1e-3
    )


def test_prompts_of_one_token_and_of_the_whole_context(server):
    short, full = server.complete([[1], [1] * 4096], echo=True, logprobs=0, max_tokens=0).choices
    assert (short.logprobs.token_logprobs, len(full.logprobs.token_logprobs)) == ([None], 4096)


def test_lm_eval_scores_a_task_as_transformers_does(server, scores):
    task = {
        "task": "own",
        "custom_dataset": lambda **_: {"test": datasets.Dataset.from_list(QUESTIONS)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }
    results = lm_eval.simple_evaluate(
        "local-completions",
        {"model": "m", "base_url": f"{server.url}/v1/completions", "batch_size": 4},
        tasks=[task],
        task_manager=TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )
    encode = server.engine.tokenizer.encode
    for sample, asked in zip(results["samples"]["own"], QUESTIONS, strict=True):
        start = len(encode(asked["question"])) - 1
        texts = [f"{asked['question']} {choice}" for choice in asked["choices"]]
        expected = [sum(_given(scores, encode(text))[start:]) for text in texts]
        assert [total for total, _ in sample["filtered_resps"]] == pytest.approx(expected, abs=2e-3)
