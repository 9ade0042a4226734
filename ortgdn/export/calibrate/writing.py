"""Calibration text that the model writes itself, with its weights in the searched int4."""

import collections
import datetime
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.export.calibrate.sections import WeightFile, cut
from ortgdn.export.graph import Graph
from ortgdn.export.turns import after_reply, around_question
from ortgdn.fusions.pipeline import before_packing, product_passes
from ortgdn.plain.interface import Interface, StepSizes
from ortgdn.tokenizer import Tokenizer

Progress = Callable[[str, int, int], None]

_SECTION_BYTES = 2**25
_STATE_BYTES = 2**30
"""The states of the rows that are written together may take this, or else one layer's size."""
_LONGEST_QUESTION, _LONGEST_OPENING = 40, 64
_ANY_DAY = datetime.date(2025, 1, 1)


@dataclass(frozen=True)
class _Chat:
    """The tokens that a chat template puts around the turns."""

    opening: Sequence[int]
    after_question: Sequence[int]
    after_reply: Sequence[int]
    ends: frozenset[int]
    """Those with which the model may end a turn."""


class _Row:
    """A chat in which the model takes both parts or, without one, a text from a random token on."""

    def __init__(self, seed: int, vocab_size: int, chat: _Chat | None) -> None:
        self._random, self._chat = np.random.default_rng(seed), chat
        # A tokenizer's ids run from common to rare, and topics come from the rarer.
        first = int(vocab_size * self._random.random() ** 2)
        self._due = collections.deque(chat.opening if chat else [first])
        self._asking, self._turn_length = True, 0

    def next_token(self, logits: Array | None) -> int:
        if self._due:
            return self._due.popleft()
        assert logits is not None
        sums = np.cumsum(np.exp(logits - logits.max()), dtype=np.float64)
        if not np.isfinite(sums[-1]):
            raise OrtgdnError(
                "the model gives logits that are not finite: the checkpoint is damaged"
            )
        token = int(np.searchsorted(sums, self._random.random() * sums[-1]))
        self._turn_length += 1
        is_long = self._asking and self._turn_length > _LONGEST_QUESTION
        if self._chat and (token in self._chat.ends or is_long):
            self._due += self._chat.after_question if self._asking else self._chat.after_reply
            self._asking, self._turn_length = not self._asking, 0
        return self._due.popleft() if self._due else token


def write_rows(
    graph: Graph,
    tokenizer: Tokenizer | None,
    shape: tuple[int, int],
    folder: Path,
    progress: Progress,
) -> Array:
    """Tokens of that `shape`, sampled at temperature 1. Every other row is a chat, if possible."""
    model, (count, length), vocab_size = graph.model, shape, graph.config.vocab_size
    for each in (before_packing("cpu"), *product_passes("cpu")):
        each(model)
    file, interface = WeightFile(folder / "searched"), Interface(model.graph)
    sections = cut(model, list(_goals(model.graph)), file)
    file.write(lambda done, total: progress("Preparing to write text", done, total))

    def empty_states(rows: int) -> dict[str, Array]:
        sizes = StepSizes(rows, 1, cache=length)
        return interface.feed(sizes, {}, without=interface.inputs.keys() - interface.present_of)

    room = max(_STATE_BYTES, 4 * graph.weight_count // graph.config.layers)
    row_bytes = sum(state.nbytes for state in empty_states(1).values())
    chats = [_chat(tokenizer, vocab_size, thinking) for thinking in (False, True)]
    kinds = itertools.cycle([chats[0], None, chats[1], None])
    rows = [_Row(seed, vocab_size, next(kinds)) for seed in range(count)]
    tokens, written = np.zeros(shape, np.int64), 0
    for batch in np.array_split(np.arange(count), math.ceil(count / max(room // row_bytes, 1))):
        states = empty_states(len(batch))
        in_place = {present: states[past] for past, present in interface.present_of.items()}
        tokens[batch, 0] = [rows[row].next_token(None) for row in batch]
        for past in range(1, length):
            values = states | {
                "input_ids": np.ascontiguousarray(tokens[batch, past - 1 : past]),
                "attention_mask": np.ones((len(batch), past), np.int64),
            }
            for section in sections:
                values |= section.run(values, in_place)
            pairs = zip(batch, values["logits"][:, 0], strict=True)
            tokens[batch, past] = [rows[row].next_token(logits) for row, logits in pairs]
            written += len(batch)
            progress("Writing calibration text", written, count * (length - 1))
        del states, in_place, values
    file.path.unlink()
    return tokens


def _goals(graph: ir.Graph) -> Iterator[list[ir.Value]]:
    """Cuts between which few weights lie."""
    size = 0
    for node in graph:
        size += sum(v.const_value.nbytes for v in node.inputs if v and v.const_value is not None)
        if size >= _SECTION_BYTES:
            yield [node.outputs[0]]
            size = 0
    yield list(graph.outputs)


def _chat(tokenizer: Tokenizer | None, vocab_size: int, thinking: bool) -> _Chat | None:
    """None without a template that spells a plain chat in the model's tokens."""
    if tokenizer is None or tokenizer.template is None:
        return None
    variables = {"enable_thinking": thinking, "strftime_now": _ANY_DAY.strftime}
    try:
        texts = *around_question(tokenizer, **variables), after_reply(tokenizer, **variables)
    except OrtgdnError:  # the export has a note on that
        return None
    parts = [tokenizer.encode(text)[-_LONGEST_OPENING:] for text in texts]
    if not all(parts) or max(map(max, parts)) >= vocab_size:
        return None
    added = tokenizer.backend.get_added_tokens_decoder()
    return _Chat(parts[0], parts[1], parts[2], frozenset(t for t in added if added[t].special))
