"""The decoding loop: requests take lanes as they come free, and all running lanes step together."""

import collections
from collections.abc import Iterator, Mapping, Sequence

from ortgdn.generate.drafters import Drafter
from ortgdn.generate.lanes import Lanes, Logits
from ortgdn.generate.request import Request
from ortgdn.generate.sampling import Draft, accept_by_rejection, accept_greedily


def decode(
    requests: Sequence[Request],
    target: Lanes,
    lane_count: int,
    drafter: Drafter | None,
    draft_tokens: int,
    prefill_chunk: int | None,
) -> Iterator[tuple[Request, list[int]]]:
    """Yields a request and its new tokens, once for each step that the request takes part in.

    Between steps, a lane's state covers all of its request's tokens but the last.
    """
    waiting = collections.deque(requests)
    running: dict[int, Request] = {}
    while waiting or running:
        if waiting and len(running) < lane_count:
            lane, request = min(set(range(lane_count)) - running.keys()), waiting.popleft()
            running[lane] = request
            logits = target.prefill(lane, request.tokens, prefill_chunk)
            chosen = _choose(logits, {lane: Draft()}, running)
        else:
            drafts = _drafts(running, drafter)
            chosen = _step(target, running, drafts)
            for lane, draft in drafts.items():
                _adapt(running[lane], len(draft.tokens), len(chosen[lane]) - 1, draft_tokens)
        for lane, tokens in chosen.items():
            request = running[lane]
            yield request, request.extend(tokens)
            if request.finish_reason:
                del running[lane]


def _drafts(running: Mapping[int, Request], drafter: Drafter | None) -> dict[int, Draft]:
    drafts = {lane: Draft() for lane in running}
    # The target adds a token of its own to those that it accepts.
    counts = {
        lane: min(r.draft_tokens, r.remaining - 1) for lane, r in running.items() if r.remaining > 1
    }
    if drafter and counts:
        drafts |= drafter.propose({lane: running[lane] for lane in counts}, counts)
    return drafts


def _adapt(request: Request, drafted: int, accepted: int, most: int) -> None:
    """Rejected tokens cost time, so draft fewer after a miss and more again after a hit."""
    if accepted < drafted:
        request.draft_tokens = max(request.draft_tokens - 1, 1)
    elif drafted:
        request.draft_tokens = min(request.draft_tokens + 2, most)


def _step(
    target: Lanes, running: Mapping[int, Request], drafts: Mapping[int, Draft]
) -> dict[int, list[int]]:
    tokens = {lane: [running[lane].tokens[-1], *draft.tokens] for lane, draft in drafts.items()}
    if not any(draft.tokens for draft in drafts.values()):
        return _choose(target.advance(tokens), drafts, running)
    chosen = _choose(target.peek(tokens), drafts, running)
    target.commit({lane: len(new) for lane, new in chosen.items()})
    return chosen


def _choose(
    logits: Logits, drafts: Mapping[int, Draft], running: Mapping[int, Request]
) -> dict[int, list[int]]:
    sampling = next(iter(running.values())).sampling
    if sampling.greedy:
        return {i: accept_greedily(drafts[i], best.tolist()) for i, best in logits.best().items()}
    return {
        lane: accept_by_rejection(drafts[lane], values, sampling, running[lane].random)
        for lane, values in logits.values().items()
    }
