"""What the prefix cache spares in chats and among requests that share a prompt."""

import numpy as np
import pytest

import ortgdn
from support.checkpoints import copy_of, random_checkpoint
from support.engines import alone, finish

SYSTEM = "".join(np.random.default_rng(0).choice(list("abcdefgh "), 2000)).strip()
QUESTIONS = [f"Question {letter}: why is that so?" for letter in "AABCDEFG"]
TEMPLATE = """{% for m in messages %}<{{ m.role }}>{{ m.content }}</>{% endfor %}\
{% if add_generation_prompt %}<assistant><think>{% endif %}"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    root = tmp_path_factory.mktemp("long")
    sizes = {"max_position_embeddings": 40000, "num_attention_heads": 1, "num_key_value_heads": 1}
    source = random_checkpoint(root / "checkpoint", **sizes)
    (source / "chat_template.jinja").write_text(TEMPLATE)
    return ortgdn.export(source, root / "model", device="cpu", check=False).folder


@pytest.fixture(params=["own", "Qwen3.5-0.8B", "Qwen3.5-27B", "Qwen3.6-35B-A3B", "Qwen3.8-27B"])
def chat_model(request, model, tmp_path):
    if request.param == "own":
        return model
    template = request.getfixturevalue("test_data") / "published" / request.param
    folder = copy_of(model, tmp_path / "model")
    (folder / "chat_template.jinja").write_bytes((template / "chat_template.jinja").read_bytes())
    return folder


@pytest.mark.parametrize("think", [True, False])
def test_a_turn_recomputes_nothing_before_the_previous_reply(chat_model, think):
    generator = ortgdn.Generator(chat_model)
    tokenizer, letters = generator.tokenizer, generator.tokenizer.encode("rstuvwxyz")
    messages, reply_start = [{"role": "system", "content": SYSTEM}], 0
    for question in QUESTIONS[:5]:
        messages.append({"role": "user", "content": question})
        prompt = tokenizer.encode(tokenizer.render(messages, enable_thinking=think))
        [result] = generator.generate(prompt, max_new_tokens=6, token_mask=letters).results
        assert result.cached_tokens >= reply_start
        reply_start = tokenizer.decode(prompt).rindex("assistant") + len("assistant\n")
        messages.append({"role": "assistant", "content": result.text})
    assert result.cached_tokens > 2200
    assert result.tokens == alone(chat_model)(prompt, max_new_tokens=6, token_mask=letters)


@pytest.mark.parametrize("together", [True, False], ids=["together", "in turn"])
@pytest.mark.parametrize("chat", [True, False], ids=["chat", "raw"])
def test_at_most_two_of_eight_compute_a_shared_prompt(chat_model, together, chat):
    generator = ortgdn.Generator(chat_model)
    prompts = [SYSTEM + question + str(i) for i, question in enumerate(QUESTIONS)]
    if chat:
        system = {"role": "system", "content": SYSTEM}
        users = ({"role": "user", "content": prompt[len(SYSTEM) :]} for prompt in prompts)
        prompts = [generator.tokenizer.render([system, user]) for user in users]
    calls = [prompts] if together else prompts
    results = [r for call in calls for r in generator.generate(call, max_new_tokens=4).results]
    computing = sum(result.cached_tokens < len(SYSTEM) for result in results)
    assert computing == (1 if together or chat else 2)
    assert results[-1].tokens == alone(chat_model)(prompts[-1], max_new_tokens=4)


@pytest.mark.parametrize("slots", [6, 40])
def test_a_new_question_after_many_tool_rounds_starts_from_the_last_one(chat_model, slots):
    generator = ortgdn.Generator(chat_model, state_slots=slots, lanes=1)
    tokenizer, letters = generator.tokenizer, generator.tokenizer.encode("rstuvwxyz")

    def ask():
        prompt = tokenizer.render(messages, enable_thinking=True)
        return prompt, generator.generate(prompt, max_new_tokens=2, token_mask=letters).results[0]

    messages = [{"role": "system", "content": SYSTEM[:200]}]
    for question in (SYSTEM[:400], SYSTEM[400:700]):
        messages.append({"role": "user", "content": question})
        first, _ = ask()
        for turn in range(25):
            messages.append({"role": "assistant", "content": "Look.", "reasoning_content": "Hm."})
            messages.append({"role": "tool", "content": f"Result {turn}"})
            ask()
    messages.append({"role": "user", "content": "And now?"})
    assert ask()[1].cached_tokens >= first.rindex("assistant") + len("assistant\n")


def test_a_repeated_prompt_runs_one_token(model):
    generator = ortgdn.Generator(model)
    first, second = (generator.generate(SYSTEM, max_new_tokens=9).results[0] for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, len(SYSTEM) - 1)
    assert first.tokens == second.tokens


def test_a_reply_can_be_continued(model):
    generator, prompt = ortgdn.Generator(model), list(range(30))
    whole = alone(model)(prompt, max_new_tokens=50)
    generator.generate(prompt, max_new_tokens=40)
    [rest] = generator.generate(prompt + whole[:40], max_new_tokens=10).results
    assert (rest.cached_tokens, rest.tokens) == (69, whole[40:])


def test_running_requests_go_on_beside_a_long_prompt(model):
    engine = ortgdn.Engine(model)
    short = engine.add("a", max_new_tokens=999, stop_tokens=())
    engine.step()
    long = engine.add(np.arange(32768) % 251, max_new_tokens=1)
    while not long.finish_reason:
        assert short in [update.request for update in engine.step()]
    assert len(short.new_tokens) > len(long.tokens) / 512
    engine.abort(short)
    assert [update.finish_reason for update in finish(engine)] == ["abort"]
