"""The endpoints, through the `openai` package."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

import ortgdn
from ortgdn.serve.app import create_app
from support.checkpoints import copy_of, greedy_cases
from support.engines import alone
from support.serving import END, HELLO, TEXT, THINK, call, record, serve, tool

IDS = {"return_token_ids": True}
ENDLESS = IDS | {"ignore_eos": True}


def _tokens_and_text(server, prompt, count, stream):
    reply = server.complete(prompt, max_tokens=count, temperature=0, stream=stream, extra_body=IDS)
    choices = [chunk.choices[0] for chunk in reply] if stream else reply.choices
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + ["length"]
    return [t for choice in choices for t in choice.token_ids], "".join(c.text for c in choices)


@pytest.mark.parametrize("draft", [None, "ngram"])
def test_the_tokens_are_those_of_transformers(trained, test_data, draft):
    cases = [(case, stream) for case in greedy_cases(test_data) for stream in (False, True)]
    with serve(trained / "target", draft=draft) as server:

        def check(case, stream):
            tokens, text = _tokens_and_text(server, case["prompt"], len(case["tokens"]), stream)
            assert tokens == case["tokens"]
            assert text == server.engine.tokenizer.decode(tokens)

        for case in cases:
            check(*case)
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(lambda client: check(*cases[client % len(cases)]), range(32)))


def test_32_clients_each_get_their_own_tokens(server, folder):
    expected = alone(folder)

    def ask(client):
        options = {"max_tokens": 12, "temperature": 0, "extra_body": ENDLESS}
        reply = server.complete(f"client {client}", stream=client % 2 == 1, **options)
        return [
            t for chunk in (reply if client % 2 else [reply]) for t in chunk.choices[0].token_ids
        ]

    with ThreadPoolExecutor(32) as pool:
        replies = list(pool.map(ask, range(32)))
    assert replies == [
        expected(f"client {client}", max_new_tokens=12, stop_tokens=()) for client in range(32)
    ]


def test_a_reply_runs_until_the_model_stops(server):
    server.script = "né " * 100
    for reply in (server.chat(), server.streamed_chat(stream_options={"include_usage": True})):
        [choice] = reply.choices
        assert (choice.message.content, choice.finish_reason) == (server.script, "stop")
        assert reply.usage.completion_tokens == 401
        assert reply.usage.total_tokens == 401 + server.last.prompt_length
    assert server.complete().choices[0].text == server.script


def test_responses_fit_the_published_types(server):
    body = {"messages": HELLO, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    openai.types.chat.ChatCompletion.model_validate(
        server.http.post("/v1/chat/completions", json=body).json(), strict=True
    )
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    *events, done, _ = server.http.post("/v1/chat/completions", json=body).text.split("\n\n")
    chunks = [
        openai.types.chat.ChatCompletionChunk.model_validate_json(event.removeprefix("data: "))
        for event in events
    ]
    assert done == "data: [DONE]"
    assert chunks[0].choices[0].delta.role == "assistant"
    assert (chunks[-1].choices, chunks[-1].usage.completion_tokens) == ([], 3)
    assert len({chunk.id for chunk in chunks}) == 1


def test_the_next_turn_is_cached(server):
    server.script, first = "Yes.", [{"role": "user", "content": "Is this cached? " * 10}]
    opening = server.chat(first)
    assert opening.usage.prompt_tokens_details.cached_tokens == 0
    following = server.chat([*first, opening.choices[0].message, *HELLO])
    assert following.usage.prompt_tokens_details.cached_tokens >= opening.usage.prompt_tokens


def test_choices_differ_and_a_seed_repeats_them(server):
    options = {"n": 3, "max_tokens": 8, "temperature": 1.5, "extra_body": ENDLESS}
    whole = server.complete(["a", "bc"], seed=-7, **options)
    streamed = [[] for _ in range(6)]
    for chunk in server.complete(["a", "bc"], seed=-7, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].token_ids
    assert [choice.token_ids for choice in whole.choices] == streamed
    assert len(set(map(tuple, streamed))) == 6
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (3, 48)
    assert server.complete("a", seed=8, **options).choices[0].token_ids != streamed[0]


def test_settings_reach_the_engine(server, folder):
    standard = {"temperature": 0.7, "top_p": 0.9, "seed": 3, "logit_bias": {65: 2.0}}
    standard |= {"presence_penalty": 0.5, "frequency_penalty": -0.25}
    extra = {"top_k": 30, "min_p": 0.01, "repetition_penalty": 1.2}
    reply = server.complete([5, 6], max_tokens=9, extra_body=extra | IDS, **standard)
    assert vars(server.last.sampling) == standard | extra | {"logprobs": None}
    assert reply.choices[0].token_ids == alone(folder)([5, 6], max_new_tokens=9, **standard | extra)


def test_stop_and_echo(server):
    server.script = "one two three"
    assert server.chat(stop="wo t").choices[0].message.content == "one t"
    assert server.streamed_chat(stop=["x", "three"]).choices[0].message.content == "one two "
    assert server.complete("Count: ", echo=True, stop=" ").choices[0].text == "Count: one"


def test_in_chat_stop_applies_to_the_answer_alone(server):
    server.script = "Q: two?\n</think>\n\nFour.\nQ: and more, which goes on and on?"
    usage = {"stream_options": {"include_usage": True}}
    for reply in (
        server.chat(stop="Q:", extra_body=THINK),
        server.streamed_chat(stop="Q:", extra_body=THINK, **usage),
    ):
        [choice] = reply.choices
        assert (choice.message.reasoning_content, choice.message.content) == ("Q: two?", "Four.\n")
        assert (choice.finish_reason, reply.usage.completion_tokens) == ("stop", 19)
    server.script = "So Q" + call("f", text="Q: a")
    [choice] = server.chat(stop="Q:", tools=[tool("f", record(text=TEXT))]).choices
    assert (choice.message.content, choice.finish_reason) == ("So Q", "tool_calls")
    assert choice.message.tool_calls[0].function.arguments == '{"text": "Q: a"}'


@pytest.mark.parametrize(
    "schema", [None, {"type": "json_schema", "json_schema": {"schema": {"const": 5}}}]
)
def test_a_thinking_budget_closes_the_reasoning(server, schema):
    letter = server.engine.tokenizer.encode("a")[0]
    options = {"max_tokens": 20, "logit_bias": {letter: 100}, "response_format": schema}
    message = server.chat(extra_body=THINK | {"thinking_budget": 6}, **options).choices[0].message
    assert (message.reasoning_content, message.content) == ("a" * 6, "5" if schema else "a" * 10)


def test_a_budget_that_is_not_reached_changes_nothing(server):
    server.script = "Hm.\n</think>\n\nA longer answer."
    assert (
        server.chat(extra_body=THINK | {"thinking_budget": 8}).choices[0].message.content
        == "A longer answer."
    )
    server.script = None
    server.chat(max_tokens=5, extra_body=THINK | {"thinking_budget": 4})
    assert server.last.token_mask is None


def test_min_tokens(server):
    letter = server.engine.tokenizer.encode("a")[0]
    options = {"logit_bias": {END: 100, letter: 50}, "extra_body": {"min_tokens": 3}}
    assert server.complete(**options).choices[0].text == "aaa"
    assert server.chat(**options).choices[0].message.content == "aaa"
    options["logit_bias"] = {letter: 100}
    assert (
        server.chat(stop="a", **options).choices[0].message.content
        == server.complete(stop="a", **options).choices[0].text
    )


def test_a_cache_salt_keeps_prompts_apart(server):
    def cached(salt):
        reply = server.complete("Salted. " * 20, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens > 0

    assert [cached(salt) for salt in ("a", "b", None, "a")] == [False, False, False, True]


def test_fields_without_effect_are_taken(server):
    extra = {"typical_p": 1, "bad_words": [], "best_of": 1, "user": "a", "made_up": True}
    assert server.chat(max_tokens=1, extra_body=extra).usage.completion_tokens == 1


def test_the_tokenizer(server):
    def post(path, **body):
        return server.http.post(path, json=body).raise_for_status().json()

    text = "é <think>" * 20_000  # far over the context
    tokens = server.engine.tokenizer.encode(text)
    assert post("/tokenize", prompt=text) == {
        "count": len(tokens),
        "max_model_len": 4096,
        "tokens": tokens,
    }
    assert post("/detokenize", tokens=tokens) == {"prompt": text}
    server.chat(max_tokens=1, extra_body=THINK)
    assert post("/tokenize", messages=HELLO, **THINK)["tokens"] == server.last.tokens[:-1]


def test_the_operators_origins_and_template_options(server, folder):
    def allowed(server, origin):
        asks = {
            "access-control-request-method": "POST",
            "access-control-request-headers": "x-api-key",
        }
        response = server.http.options("/v1/messages", headers={"origin": origin} | asks)
        return response.is_success and response.headers["access-control-allow-origin"] == origin

    assert not allowed(server, "http://localhost:3000")
    options = {"cors_origins": ["http://localhost:3000/"], "api_key": "key"} | THINK
    with serve(folder, options) as own:
        assert allowed(own, "http://localhost:3000")
        assert not allowed(own, "http://localhost:3001")
        for fields, thinks in (
            ({}, True),
            ({"enable_thinking": False}, False),
            ({"reasoning_effort": "none"}, False),
        ):
            own.chat(max_tokens=1, extra_body=fields)
            assert own.last_prompt().endswith("<think>\n") == thinks


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cors_origins": ["localhost:3000"]}, "no origin"),
        ({"api_key": " "}, "key is empty"),
        ({"queue": -1}, "queue"),
        ({"store_bytes": "1"}, "store_bytes"),
        ({"max_body_bytes": 0}, "max_body_bytes"),
        ({"chat_template_kwargs": "{}"}, "chat_template_kwargs"),
    ],
)
def test_a_bad_option_is_refused(server, options, words):
    with pytest.raises(ortgdn.OrtgdnError, match=words):
        create_app(server.engine, **options)


def test_logprobs(server):
    server.script = "aé"
    content = server.chat(logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert [each.token for each in content] == ["a", r"bytes:\xc3", r"bytes:\xa9", "<|im_end|>"]
    assert bytes(byte for each in content[:3] for byte in each.bytes).decode() == "aé"
    for given, known in zip(content, server.last.logprobs, strict=True):
        assert given.logprob == known.logprob
        assert [top.logprob for top in given.top_logprobs] == [p for _, p in known.alternatives]
        assert len(given.top_logprobs) == 3
    streamed = [c.choices[0].logprobs.content for c in server.chat(logprobs=True, stream=True)]
    assert [each.token for part in streamed for each in part] == [each.token for each in content]
    legacy = server.complete("Hi", logprobs=1).choices[0].logprobs
    assert legacy.text_offset == [2, 3, 4, 4]
    assert legacy.token_logprobs == [each.logprob for each in server.last.logprobs]
    assert legacy.top_logprobs[0]["a"] == legacy.token_logprobs[0]


def test_defaults_come_from_the_generation_config(folder, tmp_path):
    copy = copy_of(folder, tmp_path / "model")
    settings = {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    (copy / "generation_config.json").write_text(json.dumps(settings | {"do_sample": True}))
    with serve(copy) as server:
        server.chat(max_tokens=1, temperature=None)
        assert vars(server.last.sampling).items() >= settings.items()
        server.chat(max_completion_tokens=1, temperature=0, extra_body={"top_k": -1})
        assert vars(server.last.sampling).items() >= {"temperature": 0, "top_k": 0}.items()


def test_models_health_and_metrics(server):
    [model] = server.client.models.list()
    assert server.client.models.retrieve(model.id).id == "model"
    assert server.client.models.retrieve("any").id == "model"
    assert server.http.get("/health").json() == {"status": "ok"}
    before = server.metrics()
    server.complete("abc", max_tokens=5, logit_bias={END: -100})
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert grown["ortgdn_generated_tokens_total"] == grown["ortgdn_steps_total"] == 5
    assert grown["ortgdn_prompt_tokens_total"] == 3
    assert grown["ortgdn_first_token_seconds_count"] == 1


def test_the_key_and_the_name(folder):
    with serve(folder, {"api_key": "key", "model_name": "org/m"}) as server:
        assert server.client.models.retrieve("org/m").id == "org/m"
        with pytest.raises(openai.NotFoundError) as refusal:
            server.chat()
        assert refusal.value.code == "model_not_found"
        with pytest.raises(openai.NotFoundError):
            server.client.models.retrieve("any")
        with pytest.raises(openai.AuthenticationError):
            server.client.with_options(api_key="ke").completions.create(model="org/m", prompt="a")
        for path in ("/v1/models", "/v1/models/org/m", "/metrics"):
            assert server.http.get(path).status_code == 401
        odd = {"authorization": b"Bearer \xff"}
        assert server.http.post("/v1/chat/completions", headers=odd).status_code == 401
