"""Whatever happens around a request, it gets the tokens that it gets alone."""

import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import ortgdn
from ortgdn.engine import loading
from ortgdn.generate.sampling import Draft
from support.checkpoints import random_checkpoint
from support.drafters import add_random_mtp, random_dflash
from support.engines import alone, assert_no_leak, finish, has_recorded

SETTINGS = [
    {},
    {"temperature": 0.3, "seed": 1},
    {"temperature": 0.5, "top_k": 4, "top_p": 0.9, "seed": 2, "logprobs": 2},
    {"presence_penalty": 0.3, "frequency_penalty": 0.2, "repetition_penalty": 1.2},
    {"stop_tokens": range(0, 264, 9)},
    {"stop_tokens": range(0, 264, 2), "min_new_tokens": 1, "prompt_logprobs": 1},
    {"token_mask": lambda reply: np.full(9, 0x55555555 >> len(reply) % 2, np.int32)},
]


class Repeats:
    def prepare(self, lanes, capacity):
        pass

    def propose(self, requests, counts):
        return {lane: Draft(r.tokens[-1:] * counts[lane]) for lane, r in requests.items()}


@pytest.fixture(scope="module")
def folders(tmp_path_factory, device):
    """A float model on CUDA has a float16 cache, so its heads are too small for tensor cores."""
    root = tmp_path_factory.mktemp("any_order")
    source = add_random_mtp(random_checkpoint(root / "checkpoint"))
    dflash = random_dflash(root / "dflash", source, second=True)
    ortgdn.export(source, root / "target", device=device, dtype="fp32", drafter=dflash, check=False)
    ortgdn.export(source, root / "drafter", device=device, quantize="int8", check=False)
    return root


@pytest.mark.parametrize("draft", [None, "ngram", "drafter", "custom", "mtp", "dflash", "changing"])
def test_any_order(folders, device, draft, monkeypatch):
    expected = alone(folders / "target", overlap=False)
    monkeypatch.setitem(loading.LOGS, device, True)
    sources = {"drafter": folders / "drafter", "custom": Repeats(), "changing": "mtp"}
    pools = {"kv_tokens": 224, "state_slots": 5, "block_size": 8, "prefill_chunk": 40}
    drafting = {"draft": sources.get(draft, draft), "fixed_drafts": draft != "changing"}
    engine = ortgdn.Engine(
        folders / "target", lanes=3, threads=1, overlap=True, **drafting, **pools
    )
    if draft in (None, "custom", "mtp"):  # on the CPU too, pad each step as CUDA graphs need
        engine.runner.writer.pads = True
    if draft == "changing":  # steps overlap only while nothing is drafted
        lengths = itertools.cycle([0, 0, 0, 3, 3, 0, 7])
        engine.drafting._planner.choose = lambda lanes: next(lengths)
    opening, seen = np.random.default_rng(0).integers(256, size=100).tolist(), {"cached": 0}

    class Machine(RuleBasedStateMachine):
        @initialize()
        def start(self):
            self.requests, self.told = {}, {}

        @rule(data=st.data(), more=st.lists(st.integers(0, 3), min_size=1, max_size=20))
        def fork(self, data, more):
            tokens = data.draw(st.sampled_from([opening, *(r.tokens for r in self.requests)]))
            cut = data.draw(st.sampled_from([0, 70, 100, 150]))
            options = {"stop_tokens": ()} | data.draw(st.sampled_from(SETTINGS))
            options["max_new_tokens"] = data.draw(st.sampled_from([1, 9, 40]))
            self.requests[engine.add(tokens[:cut] + more, **options)] = options

        @rule(count=st.integers(1, 15))
        def step(self, count):
            self.hear(update for _ in range(count) for update in engine.step())

        @precondition(lambda self: self.requests)
        @rule(data=st.data())
        def abort(self, data):
            engine.abort(data.draw(st.sampled_from(list(self.requests))))

        @precondition(lambda self: engine.busy)
        @rule(which=st.integers(0, 2))
        def preempt(self, which):
            self.hear(engine.step())
            if running := list(engine.scheduler.running):
                engine.scheduler.preempt(running[which % len(running)])

        @precondition(lambda self: engine.scheduler.cache.states)
        @rule()
        def evict(self):
            engine.scheduler.cache.evict()

        @invariant()
        def no_leak(self):
            assert_no_leak(engine.scheduler)

        def hear(self, updates):
            for update in updates:
                self.told.setdefault(update.request, []).extend(update.tokens)

        def teardown(self):
            self.hear(finish(engine))
            engine.clear_cache()
            statistics = engine.statistics()
            assert (statistics.used_blocks, statistics.used_slots) == (0, 0)
            for request, options in getattr(self, "requests", {}).items():
                wanted = expected(request.tokens[: request.prompt_length], **options)
                if request.finish_reason == "abort":
                    wanted = wanted[: len(request.new_tokens)]
                assert self.told[request] == request.new_tokens == wanted
                if "prompt_logprobs" in options and request.new_tokens:
                    scored = [each.token for each in request.prompt_logprobs]
                    assert scored == request.tokens[1 : request.prompt_length]
                seen["cached"] += request.cached_tokens

    run_state_machine_as_test(
        Machine,
        settings=settings(
            max_examples=20,
            stateful_step_count=30,
            deadline=None,
            derandomize=True,
            suppress_health_check=list(HealthCheck),
        ),
    )
    assert seen["cached"] > 200
    assert engine.statistics().preemptions > 3
    assert has_recorded(engine) == (device == "cuda")


@pytest.mark.parametrize("draft", [None, "mtp"])
def test_prompts_join_a_crowd(folders, device, draft, monkeypatch):
    """Such steps are padded in coarser units, and tell the ops how many requests are short."""
    expected = alone(folders / "target", overlap=False)
    monkeypatch.setitem(loading.LOGS, device, True)
    options = {"lanes": 36, "prefill_chunk": 100, "prefix_cache": False, "fixed_drafts": True}
    engine = ortgdn.Engine(folders / "target", threads=1, overlap=True, draft=draft, **options)
    engine.runner.writer.pads, hints = True, set()
    write = engine.runner.writer.write

    def watch(pieces):
        inputs = write(pieces)
        hints.add(inputs.short_requests)
        return inputs

    engine.runner.writer.write = watch
    random, limits = np.random.default_rng(1), {"max_new_tokens": 24, "stop_tokens": ()}
    prompts = [random.integers(256, size=random.integers(1, 30)).tolist() for _ in range(48)]
    requests = [engine.add(prompt, **limits) for prompt in prompts]
    finish(engine)
    assert (16, 8 if draft else 1) in hints
    assert [r.new_tokens for r in requests[::3]] == [expected(p, **limits) for p in prompts[::3]]
