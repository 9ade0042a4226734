"""The scheduler alone, against a model that only remembers which tokens each row has seen."""

import sys

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from ortgdn.engine.keys import PromptKey, key_of
from ortgdn.engine.request import Request
from ortgdn.engine.scheduling.batch import UNSEEN
from ortgdn.engine.scheduling.scheduler import ZERO_SLOT, Limits, Scheduler
from ortgdn.generate.sampling import Draft
from support.engines import assert_no_leak

BLOCK = 8
CHOSEN = 1


def request(tokens, new=5, stops=(), **key):
    tokens = list(tokens)
    return Request(
        tokens=tokens,
        prompt_length=len(tokens),
        prompt_key=PromptKey(key_of(tokens), **key),
        limit=len(tokens) + new,
        stop_tokens=set(stops),
    )


class Model:
    """Checks that each piece starts from the state and keys of exactly its earlier tokens."""

    def __init__(self, overlap=False, **limits):
        limits = {"lanes": 8, "prefill_chunk": 512, "blocks": 4000, "slots": 24} | limits
        self.scheduler, self.overlap = Scheduler(Limits(block_size=BLOCK, **limits)), overlap
        self.rows = {"slots": {ZERO_SLOT: []}, "blocks": {}}
        self.flight = []

    def add(self, *requests):
        for each in requests:
            self.scheduler.waiting.append(each)

    def step(self, drafts=0):
        if drafts or any(piece.draft.tokens for piece in self.flight):
            self.collect([])
        decoding = (r for r, seat in self.scheduler.running.items() if seat.decoding and drafts)
        batch = self.scheduler.schedule(
            {r: Draft([0] * min(drafts, r.remaining - 1)) for r in decoding}
        )
        self.launch(*batch)
        self.collect(batch.pieces)
        if not self.overlap:
            self.collect([])
        return batch.pieces

    def launch(self, copies, pieces):
        for kind, source, target in copies:
            self.rows[kind][target] = self.rows[kind][source].copy()
        fed = [[CHOSEN if t == UNSEEN else t for t in piece.tokens] for piece in pieces]
        for (seat, start, *_), tokens in zip(pieces, fed, strict=True):
            for at, token in enumerate(tokens, start):
                self.rows["blocks"].setdefault(seat.blocks[at // BLOCK], {})[at % BLOCK] = token
        for (seat, start, _, _, draft, _), tokens in zip(pieces, fed, strict=True):
            seen = seat.request.tokens[:start] + tokens
            keys = [
                self.rows["blocks"][seat.blocks[i // BLOCK]][i % BLOCK] for i in range(len(seen))
            ]
            assert keys == seen
            assert self.rows["slots"][seat.slot] == seen[:start]
            count = 1 + len(draft.tokens) // 2 if draft.tokens else len(tokens)
            self.rows["slots"][seat.slot] = seen[: start + count]

    def collect(self, following):
        pieces, self.flight = self.flight, following
        for piece in pieces:
            if self.scheduler.holds(piece.seat):
                tokens = [0] * (len(piece.draft.tokens) // 2) + [CHOSEN] if piece.chooses else []
                piece.seat.request.extend(tokens)
                self.scheduler.collected(piece, len(tokens))

    def run(self, *requests):
        self.add(*requests)
        while self.scheduler.waiting or self.scheduler.running:
            collects = bool(self.flight)
            assert self.step() or collects
        return [request.cached_tokens for request in requests]

    def steps_until_a_token(self, wanted):
        steps = 0
        while not wanted.new_tokens:
            self.step()
            steps += 1
        return steps


class AnyOrder(RuleBasedStateMachine):
    @initialize(
        lanes=st.integers(1, 5),
        prefill_chunk=st.sampled_from([1, 7, 60, 500]),
        blocks=st.integers(52, 120),
        slots=st.integers(1, 8),
        lookahead=st.sampled_from([0, 7]),
        overlap=st.booleans(),
    )
    def start(self, **limits):
        self.model, self.requests = Model(**limits), [request(range(400))]

    @rule(data=st.data(), more=st.integers(1, 90), token=st.integers(0, 2), new=st.integers(1, 30))
    def fork(self, data, more, token, new):
        tokens = data.draw(st.sampled_from(self.requests)).tokens
        cut = data.draw(st.sampled_from([0, 70, 280, len(tokens)]))
        stops = data.draw(st.sampled_from([(), (), (0,), (CHOSEN,)]))
        self.requests.append(request((tokens[:cut] + [token] * more)[:370], new, stops))
        self.model.add(self.requests[-1])

    @rule(drafts=st.sampled_from([0, 0, 1, 4, 7]), count=st.integers(1, 12))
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
    model.add(short, long)
    assert [len(piece.tokens) for piece in model.step()] == [1, 49]
    for _ in range(19):
        assert [len(piece.tokens) for piece in model.step()] == [1, 50]
    assert len(short.new_tokens) == 20


def test_a_short_prompt_does_not_wait_for_long_ones():
    model, short = Model(prefill_chunk=64), request([7] * 30)
    model.add(request([1] * 4000), request([2] * 4000), short)
    assert model.steps_until_a_token(short) == 1


def test_short_prompts_take_no_more_than_half_from_a_long_one():
    model, long, steps = Model(prefill_chunk=64, prefix_cache=False), request([1] * 3200), 0
    model.add(long)
    while not long.new_tokens:
        model.add(request([2] * 64, 1))
        model.step()
        steps += 1
    assert 3200 // 64 < steps <= 3200 // 32


def test_one_that_does_not_fit_is_overtaken_only_so_often():
    model = Model(blocks=100, lanes=3, prefix_cache=False)
    large, shorts = request([2] * 700), [request([3] * 9, 1) for _ in range(9)]
    model.add(request([1] * 400, 40), large, *shorts)
    for _ in range(30):
        model.step()
    assert [bool(short.finish_reason) for short in shorts] == [True] * 3 + [False] * 6
    model.run()
    assert large.finish_reason == "length"


def test_the_youngest_gives_way_and_comes_back():
    model, requests = Model(blocks=12), [request([i] * 20, 60) for i in range(3)]
    model.run(*requests)
    assert model.scheduler.preemptions >= 2
    assert [r.finish_reason for r in requests] == ["length"] * 3


def test_a_step_launched_past_a_stop_token_is_in_the_checkpoint_s_key():
    model = Model(overlap=True, long_prompt=999)
    model.run(stopped := request(range(20), 9, stops=[CHOSEN]))
    assert stopped.new_tokens == [CHOSEN]
    later = [request([*range(20), token, 5]) for token in (CHOSEN, 7)]
    assert model.run(*later) == [21, 20]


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


@pytest.mark.parametrize("together", [True, False])
def test_only_equal_salts_share(together):
    model = Model()
    requests = [request(range(300), salt=salt) for salt in (b"a", b"b", b"", b"a")]
    cached = model.run(*requests) if together else [model.run(r)[0] for r in requests]
    assert cached == [0, 0, 0, 299]


def test_a_request_that_fails_leaves_no_checkpoint():
    model, failing = Model(), request(range(300), 50, system_end=100)
    model.add(failing)
    model.steps_until_a_token(failing)
    assert len(model.scheduler.cache.states) == 2
    failing.finish("error", "it failed")
    model.scheduler.release(failing)
    assert (model.scheduler.blocks.free, model.scheduler.slots.free) == (4000, 24)


def test_followers_go_on_when_their_leader_is_aborted():
    model, requests = Model(prefill_chunk=100), [request(range(1000)) for _ in range(4)]
    model.add(*requests)
    model.step()
    for gone in (0, 2):
        model.scheduler.release(requests[gone])
    model.run()
    assert [r.cached_tokens for r in requests] == [0, 100, 0, 999]


def lines_run(action):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("work", ["admit", "abort", "follow", "wait for room"])
def test_work_does_not_grow_with_the_cache_and_the_queue(work):
    def lines(others):
        model = Model(slots=500, prefill_chunk=100, lanes=4, blocks=4000)
        scheduler = model.scheduler
        model.run(*(request([*range(70), token], 1) for token in range(others)))
        prompt = [*range(70), *[999] * {"follow": 900, "wait for room": 20000}.get(work, 9)]
        model.add(request(prompt, 99))
        queued = [
            request(prompt, salt=b"%d" % i if work != "follow" else b"") for i in range(others)
        ]
        model.add(*queued)
        if work == "abort":
            return lines_run(lambda: scheduler.release(queued[-1]))
        if work != "admit":
            scheduler.schedule({})
        return lines_run(lambda: scheduler.schedule({}))

    assert lines(200) == lines(10)


def test_without_the_cache_nothing_is_kept():
    model = Model(prefix_cache=False)
    assert model.run(request(range(300)), request(range(300))) == [0, 0]
    assert model.scheduler.blocks.free == 4000
