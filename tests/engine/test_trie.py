"""The prefix cache's trie, against a plain list of keys."""

from hypothesis import given, settings
from hypothesis import strategies as st

from ortgdn.engine.keys import key_of
from ortgdn.engine.scheduling.pools import Pool
from ortgdn.engine.scheduling.prefix_cache import PrefixCache

KEYS = st.tuples(st.sampled_from([b"", b"x"]), st.lists(st.integers(0, 2), min_size=1, max_size=6))


def shared(first, second):
    return max(n for n in range(len(first) + 1) if list(first[:n]) == second[:n])


@given(st.lists(KEYS, max_size=60))
@settings(max_examples=200, deadline=None, derandomize=True)
def test_each_key_is_added_or_if_it_is_there_removed(keys):
    cache, known = PrefixCache(Pool(1), slots := Pool(1)), {}
    slots.take(1)
    for salt, tokens in keys:
        same = sorted((other for own, other in known if own == salt), key=len)
        assert cache.match(salt, key_of(tokens)) == (
            [known[salt, other] for other in same if list(other) == tokens[: len(other)]],
            max((shared(other, tokens) for other in same), default=0),
        )
        if state := known.pop((salt, tuple(tokens)), None):
            cache.remove(state)
        else:
            known[salt, tuple(tokens)] = cache.add(salt, key_of(tokens), 0, [])
    for state in known.values():
        cache.remove(state)
    assert not cache._roots
