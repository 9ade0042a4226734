"""The runs that two models are compared on. Each can show faults that the others hide."""

import dataclasses
import re
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.graph.flow import nested
from ortgdn.graph.matching import literal
from ortgdn.plain.decoder import PlainDecoder
from ortgdn.plain.interface import TOKEN_INPUTS, Interface
from ortgdn.plain.values import Feed
from ortgdn.runtime import RuntimeFailure

_ROWS = 3
_MOST_POSITIONS = 256
"""Enough to turn slow channels, and few enough that rounding an angle does not show."""
_STATE_SCALE = 0.3
_TABLE = re.compile("cos|sin|rotary|rope", re.IGNORECASE)


@dataclass(frozen=True)
class Trial:
    name: str
    batch: int
    lengths: Sequence[int]
    """Of each step."""
    given: Sequence[Mapping[str, Array]] = ()
    """Inputs for each step, with the states as the first model holds them."""
    positions: int = 0
    """If set, each axis of each token gets a position of its own below this."""
    random_states: bool = False
    padding: int | None = None
    """If set, rows are padded on the left, and this is added to the tokens there."""

    def with_other_padding(self) -> "Trial":
        return dataclasses.replace(self, padding=(self.padding or 0) + 1)

    def run(self, decoder: PlainDecoder, transposed: Container[str] = ()) -> list[Feed]:
        """Each step's outputs. `transposed` names the states that are unlike the first model's."""
        decoder.reset(self.batch)
        pasts, results = decoder.interface.pasts_of(transposed), []
        padded: Sequence[int] = ()
        for step, length in enumerate(self.lengths):
            feed = _transposed(self.given[step], pasts) if self.given else {}
            if self.positions or self.random_states or self.padding is not None:
                feed = decoder.made_up(length, {})
            if self.positions:
                shape = feed["position_ids"].shape
                feed["position_ids"] = np.random.default_rng(step).integers(
                    self.positions, size=shape
                )
            if self.random_states:
                states = {name: feed[name] for name in feed.keys() & decoder.interface.present_of}
                feed |= _transposed(_randomised(_transposed(states, pasts)), pasts)
            if self.padding is not None:
                padded = padded or _padded_columns(*feed["attention_mask"].shape)
                feed |= _padded(feed, padded, self.padding if step == 0 else 0)
            try:
                results.append(_transposed(decoder.run(length, feed), transposed))
            except RuntimeFailure as error:
                raise RuntimeFailure(f"with {self.name}, {error}") from error.__cause__
        return results


def made_up_trials(
    pair: Sequence[Interface], batch: int, tokens: int, decode_steps: int
) -> list[Trial]:
    """The first is a plain prompt. The others vary only inputs that both models take alike."""
    decodes = [1] * decode_steps * all(each.has_state for each in pair)
    trials = [Trial("one prompt", batch, [tokens, *decodes])]
    rows, lengths = max(batch, _ROWS), [tokens, *decodes[:1]]
    if decodes and not any(each.fixed_length for each in pair):
        trials.append(Trial("a prompt in pieces", 1, [tokens, max(tokens // 2, 2), 1]))
    if rows > batch and not any(each.fixed_batch for each in pair):
        trials.append(Trial("several rows", rows, lengths))
    first, second = pair
    states = bool(first.present_of) and first.present_of.keys() == second.present_of.keys()
    if states:
        trials.append(Trial("states that are not empty", batch, lengths, random_states=True))
    if len(first.dims("position_ids")) == len(second.dims("position_ids")) > 0:
        limit = min(_positions(each.graph) for each in pair)
        # A static cache is never carried, and positions would not show against keys of zero.
        filled = states and first.fixed_length is not None
        trials.append(
            Trial("scattered positions", batch, lengths, positions=limit, random_states=filled)
        )
    if len(first.dims("attention_mask")) == len(second.dims("attention_mask")) == 2:
        trials.append(Trial("padding", rows, lengths, padding=0))
    return trials


def _positions(graph: ir.Graph) -> int:
    """How many positions the graph's rotary tables surely have."""
    tables = [
        literal(value)
        for node in nested(graph)
        for value in node.inputs
        if value
        and (_TABLE.search(value.name or "") or re.search("Rotary|Attention", node.op_type))
    ]
    shapes = [table.shape.numpy() for table in tables if table is not None]
    return min([_MOST_POSITIONS, *(s[0] for s in shapes if len(s) == 2 and min(s) > 1)])


def _transposed(arrays: Mapping[str, Array], names: Container[str]) -> Feed:
    return {
        name: array.swapaxes(2, 3) if name in names and array.ndim == 4 else array
        for name, array in arrays.items()
    }


def _randomised(states: Feed) -> Feed:
    """Counts of tokens stay as they are."""
    return {
        name: np.random.default_rng([*name.encode()]).normal(0, _STATE_SCALE, state.shape)
        for name, state in states.items()
        if ir.DataType.from_numpy(state.dtype).is_floating_point()
    }


def _padded_columns(rows: int, width: int) -> list[int]:
    """A third of the first row, two thirds of the second, none of the third, and so on."""
    return [width * ((row + 1) % 3) // 3 for row in range(rows)]


def _padded(feed: Feed, columns: Sequence[int], shift: int) -> Feed:
    mask = np.arange(feed["attention_mask"].shape[1]) >= np.array(columns)[:, None]
    changed: Feed = {"attention_mask": mask}
    for name in feed.keys() & set(TOKEN_INPUTS):
        changed[name] = tokens = feed[name].copy()
        is_padding = ~mask[:, -tokens.shape[1] :]
        if is_padding.shape == tokens.shape[:2]:
            # Towards zero, so that ids stay within the vocabulary.
            tokens[is_padding] = abs(tokens[is_padding] - shift)
    return changed
