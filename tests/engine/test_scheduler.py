"""The scheduler alone, against a model that only remembers which tokens each row has seen."""

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from ortgdn.engine.request import Request
from ortgdn.engine.scheduling.scheduler import ZERO_SLOT, Limits, Scheduler
from ortgdn.generate.sampling import Draft, Sampling
from support.engines import assert_no_leak

BLOCK = 8


def request(tokens, new=5):
    random, limit = np.random.default_rng(0), len(tokens) + new
    return Request(0, list(tokens), limit, set(), Sampling(), random, 0, prompt_length=len(tokens))


class Model:
    """Checks that each piece starts from the state and keys of exactly its earlier tokens."""

    def __init__(self, **limits):
        limits = {"lanes": 8, "prefill_chunk": 512, "blocks": 4000, "slots": 24} | limits
        self.scheduler = Scheduler(Limits(block_size=BLOCK, **limits))
        self.rows = {"slots": {ZERO_SLOT: []}, "blocks": {}}
        self.computed = 0

    def step(self, drafts=0):
        running = self.scheduler.running.items()
        guesses = {r: Draft([0] * min(drafts, r.remaining - 1)) for r, s in running if s.decoding}
        copies, pieces = self.scheduler.schedule(guesses)
        for kind, source, target in copies:
            self.rows[kind][target] = self.rows[kind][source].copy()
        for seat, tokens, _, _ in pieces:
            for at, token in enumerate(tokens, seat.computed):
                self.rows["blocks"].setdefault(seat.blocks[at // BLOCK], {})[at % BLOCK] = token
        for seat, tokens, draft, chooses in pieces:
            seen = seat.request.tokens[: seat.computed] + tokens
            keys = [
                self.rows["blocks"][seat.blocks[i // BLOCK]][i % BLOCK] for i in range(len(seen))
            ]
            assert keys == seen
            assert self.rows["slots"][seat.slot] == seen[: seat.computed]
            accepted = len(draft.tokens) // 2
            count = 1 + accepted if draft.tokens else len(tokens)
            self.rows["slots"][seat.slot] = seen[: seat.computed + count]
            self.computed += count
            seat.request.extend([0] * accepted + [1] if chooses else [])
            self.scheduler.advance(seat, count)
        return pieces

    def run(self, *requests):
        self.scheduler.waiting.extend(requests)
        while self.scheduler.waiting or self.scheduler.running:
            assert self.step()
        return [request.cached_tokens for request in requests]


class AnyOrder(RuleBasedStateMachine):
    @initialize(
        lanes=st.integers(1, 5),
        prefill_chunk=st.sampled_from([7, 60, 500]),
        blocks=st.integers(52, 120),
        slots=st.integers(1, 8),
        lookahead=st.sampled_from([0, 7]),
    )
    def start(self, **limits):
        self.model, self.requests = Model(**limits), [request(range(400))]

    @rule(data=st.data(), more=st.integers(1, 90), token=st.integers(0, 2), new=st.integers(1, 30))
    def fork(self, data, more, token, new):
        tokens = data.draw(st.sampled_from(self.requests)).tokens
        cut = data.draw(st.sampled_from([0, 70, 280, len(tokens)]))
        self.requests.append(request((tokens[:cut] + [token] * more)[:370], new))
        self.model.scheduler.waiting.append(self.requests[-1])

    @rule(drafts=st.integers(0, 7), count=st.integers(1, 12))
    def step(self, drafts, count):
        for _ in range(count):
            self.model.step(drafts)

    @rule(data=st.data())
    def abort(self, data):
        self.model.scheduler.release(data.draw(st.sampled_from(self.requests)))

    @invariant()
    def no_leak(self):
        assert_no_leak(self.model.scheduler)

    def teardown(self):
        if hasattr(self, "model"):
            self.model.run()


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=60, deadline=None, derandomize=True)


def test_decoding_goes_first_and_prompts_share_the_budget():
    model, short, long = Model(prefill_chunk=50), request([5], 99), request(range(1000))
    model.scheduler.waiting += short, long
    assert [len(piece.tokens) for piece in model.step()] == [1, 49]
    for _ in range(19):
        assert [len(piece.tokens) for piece in model.step()] == [1, 50]
    assert len(short.new_tokens) == 20


def test_the_youngest_gives_way_and_comes_back():
    model, requests = Model(blocks=12), [request([i] * 20, 60) for i in range(3)]
    model.run(*requests)
    assert model.scheduler.preemptions >= 2
    assert [r.finish_reason for r in requests] == ["length"] * 3


def test_chance_overlap_of_the_first_two_prompts_does_not_cost_the_third():
    model, shared = Model(), list(range(1000))
    prompts = [[*shared, 1, 1, 2], [*shared, 1, 1, 3], [*shared, 4, 4, 4]]
    assert [model.run(request(prompt + [9] * 80))[0] for prompt in prompts] == [0, 0, 986]


def test_the_least_recently_used_checkpoint_goes():
    model = Model(slots=3)
    for token in (1, 2):
        model.run(request([token] * 20, 1))
    assert model.run(request([1] * 21, 1)) == [20]
    model.run(request([3] * 20, 1))
    assert model.run(request([1] * 20 + [5], 1), request([2] * 21, 1)) == [20, 0]


def test_without_the_cache_nothing_is_kept():
    model = Model(prefix_cache=False)
    assert model.run(request(range(300)), request(range(300))) == [0, 0]
    assert model.scheduler.blocks.free == 4000
