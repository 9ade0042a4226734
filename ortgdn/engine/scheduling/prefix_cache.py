"""Checkpoints: the recurrent state after some tokens, with the KV blocks of those tokens.

Keys without a state are useless, since rebuilding the state recomputes them. So the cache holds
only checkpoints, in a trie whose edges are runs of tokens.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ortgdn.engine.keys import ENTRY, Key, shared_length
from ortgdn.engine.scheduling.pools import Pool


@dataclass(frozen=True, eq=False, slots=True)
class CachedState:
    """A checkpoint."""

    length: int
    slot: int
    blocks: Sequence[int]


class Match(NamedTuple):
    states: list[CachedState]
    """Those that a key starts with, shortest first."""
    shared: int
    """The most leading tokens that it has in common with any."""


@dataclass(eq=False, slots=True)
class _Node:
    parent: "_Node | None"
    label: bytes
    """Its key among its parent's children: its edge's first entry, or at a root the salt."""
    edge: Key = b""
    children: dict[bytes, "_Node"] = field(default_factory=dict)
    state: CachedState | None = None

    def adopt(self, child: "_Node", edge: Key) -> "_Node":
        child.parent, child.label, child.edge = self, edge[:ENTRY], edge
        self.children[child.label] = child
        return child


class PrefixCache:
    """It holds rows of the pools that requests draw on, and gives up the least recently used."""

    def __init__(self, blocks: Pool, slots: Pool) -> None:
        self._blocks, self._slots = blocks, slots
        self._roots: dict[bytes, _Node] = {}
        self.states: OrderedDict[CachedState, _Node] = OrderedDict()

    def match(self, salt: bytes, key: Key) -> Match:
        if not (root := self._roots.get(salt)):
            return Match([], 0)
        node, at, states = _descend(root, key)
        return Match(states, at // ENTRY + _shared_with_child(node, key, at))

    def touch(self, state: CachedState) -> None:
        self.states.move_to_end(state)

    def add(self, salt: bytes, key: Key, slot: int, blocks: Sequence[int]) -> CachedState:
        """`key` must not have a checkpoint yet."""
        node, at, _ = _descend(self._roots.setdefault(salt, _Node(None, salt)), key)
        if shared := _shared_with_child(node, key, at) * ENTRY:
            child = node.children[key[at : at + ENTRY]]
            node, at = node.adopt(_Node(None, b""), child.edge[:shared]), at + shared
            node.adopt(child, child.edge[shared:])
        if at < len(key):
            node = node.adopt(_Node(None, b""), key[at:])
        self._slots.share([slot])
        self._blocks.share(blocks)
        node.state = state = CachedState(len(key) // ENTRY, slot, blocks)
        self.states[state] = node
        return state

    def make_room(self, pool: Pool, count: int) -> bool:
        """Evict until `pool` has so many free rows. False if that was not enough."""
        while pool.free < count and self.states:
            self.evict()
        return pool.free >= count

    def evict(self) -> None:
        self.remove(next(iter(self.states)))

    def remove(self, state: CachedState) -> None:
        """Unless it has gone already."""
        if not (node := self.states.pop(state, None)):
            return
        self._slots.release([state.slot])
        self._blocks.release(state.blocks)
        node.state = None
        while node.parent and not node.state and len(node.children) < 2:
            del node.parent.children[node.label]
            for child in node.children.values():
                node.parent.adopt(child, node.edge + child.edge)
            node = node.parent
        if not (node.parent or node.children):
            del self._roots[node.label]


def _descend(node: _Node, key: Key) -> tuple[_Node, int, list[CachedState]]:
    """The deepest node that `key` starts with, its depth in bytes, and the states on the way."""
    at, states = 0, []
    while (child := node.children.get(key[at : at + ENTRY])) and key.startswith(child.edge, at):
        node, at = child, at + len(child.edge)
        if node.state:
            states.append(node.state)
    return node, at, states


def _shared_with_child(node: _Node, key: Key, at: int) -> int:
    child = node.children.get(key[at : at + ENTRY])
    return shared_length(memoryview(key)[at:], child.edge) if child else 0
