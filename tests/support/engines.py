"""Driving an engine in tests."""

import collections

import numpy as np

import ortgdn
from ortgdn.generate.sampling import Draft


def finish(engine):
    """Step until nothing is left. Returns all updates."""
    updates = []
    while engine.busy:
        updates += engine.step()
    return updates


def forcing(tokens, vocab_size):
    """A token mask that allows no reply but `tokens`."""
    ids = np.arange(vocab_size + -vocab_size % 32)
    return lambda reply: np.packbits(ids == tokens[len(reply)], bitorder="little").view(np.int32)


def assert_no_leak(scheduler):
    """Each block and slot has just the holders that its pool counts, and the rest are free."""
    holders = [*scheduler.running.values(), *scheduler.cache.states]
    for pool, rows in (
        (scheduler.blocks, [block for holder in holders for block in holder.blocks]),
        (scheduler.slots, [holder.slot for holder in holders]),
    ):
        counted = {row: count for row, count in enumerate(pool.holders.counts.tolist()) if count}
        assert counted == collections.Counter(rows)
        assert pool.free == pool.size - len(counted)
    seated = {block for seat in scheduler.running.values() for block in seat.blocks}
    assert scheduler._seated_blocks.held == len(seated)


def alone(folder, **options):
    """A function that gives a prompt's new tokens, with nothing cached and nothing beside it."""
    engine = ortgdn.Engine(folder, lanes=1, threads=1, prefix_cache=False, **options)

    def tokens(prompt, **settings):
        request = engine.add(prompt, **settings)
        finish(engine)
        return request.new_tokens

    return tokens


def has_recorded(engine):
    """Whether steps of any shape now run as a CUDA graph."""
    return any(plan.replay for plan in engine.runner._plans.values())


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def assert_alternatives(chosen, logits, tolerance):
    """Those of a token have the log probabilities that this row of logits gives them."""
    tokens, found = zip(*chosen.alternatives, strict=True)
    np.testing.assert_allclose(found, log_softmax(logits)[list(tokens)], atol=tolerance)


class RightUpToAPoint:
    """A drafter that knows each request's `reply`, and gets so many of a round's drafts `right`."""

    def __init__(self, reply, right):
        self._reply, self._right, self.rounds = reply, right, 0

    def prepare(self, lanes, capacity):
        pass

    def propose(self, requests, counts):
        self.rounds += 1
        return {lane: self._guess(request, counts[lane]) for lane, request in requests.items()}

    def _guess(self, request, count):
        tokens, right = self._reply(request)[-request.remaining :][:count], self._right(request)
        return Draft([token ^ (index >= right) for index, token in enumerate(tokens)])
