"""Batches of tokens on their way through the graph, one block of the model at a time."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortgdn.arrays import Array
from ortgdn.export.calibrate.products import Multiply
from ortgdn.export.calibrate.sections import Section, WeightFile, cut
from ortgdn.export.calibrate.units import Unit
from ortgdn.export.graph import Graph
from ortgdn.export.matrix import LazyMatrix
from ortgdn.plain.interface import Interface, StepSizes
from ortgdn.plain.values import Feed

_TOKENS_A_PRODUCT = 2048
_BLOCK_ENDS = ("embedding", "tied head", "output", "down", "experts")
"""After a matrix with one of these roles, little more than the residual is alive."""


@dataclass(frozen=True)
class Step:
    section: Section
    unit: Unit
    """It runs after the section, unless it has no nodes."""
    alive: frozenset[str]
    """The values that later steps read."""


Block = Sequence[Step]
Taps = dict[Unit, list[Array]]
"""The inputs of some units, with a row for each token. `advance` fills the empty lists."""


def start(tokens: Array) -> Feed:
    """The batch of `tokens [B, S]`. A batch is the values that are alive, by name."""
    return {
        "input_ids": np.array(tokens, np.int64),
        "attention_mask": np.ones(tokens.shape, np.int64),
    }


class Flow:
    def __init__(self, graph: Graph, units: Sequence[Unit], folder: Path, multiply: Multiply):
        self._interface, self._multiply = Interface(graph.model.graph), multiply
        file, skipped = WeightFile(folder / "fixed"), {n for unit in units for n in unit.nodes}
        sections = cut(graph.model, [unit.inputs for unit in units], file, skipped)
        file.write()
        alive = {"input_ids", *_names(units[-1].inputs)}
        self.blocks: list[list[Step]] = [[]]
        for section, unit in zip(sections[::-1], units[::-1], strict=True):
            if self.blocks[0] and any(graph.recipe.role(n) in _BLOCK_ENDS for n in unit.requests):
                self.blocks.insert(0, [])
            self.blocks[0].insert(0, Step(section, unit, frozenset(alive)))
            alive |= {*section.inputs, *_names(unit.inputs)}

    def advance(
        self,
        block: Block,
        batches: Sequence[Feed],
        swapped: Mapping[Unit, Sequence[LazyMatrix]] | None = None,
        taps: Taps | None = None,
    ) -> None:
        """Move the `batches` past a block, in which some units may have `swapped` weights."""
        total, done = sum(batch["input_ids"].size for batch in batches), 0
        for group in _groups(batches):
            sizes = [batch["input_ids"].size for batch in group]
            for step in block:
                for batch in group:
                    batch |= step.section.run(batch | self._empty_states(step.section, batch))
                unit = step.unit
                inputs = [
                    np.vstack([b[name].reshape(n, -1) for b, n in zip(group, sizes, strict=True)])
                    for name in _names(unit.inputs)
                ]
                if taps and unit in taps:
                    if not taps[unit]:
                        taps[unit] = [np.empty((total, x.shape[1]), x.dtype) for x in inputs]
                    for tap, x in zip(taps[unit], inputs, strict=True):
                        tap[done : done + len(x)] = x
                if unit.nodes:
                    weights = (swapped or {}).get(unit) or list(unit.matrices.values())
                    results = unit.apply(inputs, weights, self._multiply)
                    for node, result in zip(unit.nodes, results, strict=True):
                        parts = np.split(result, np.cumsum(sizes[:-1]))
                        for batch, part in zip(group, parts, strict=True):
                            shape = *batch["input_ids"].shape, -1
                            batch[node.outputs[0].name or ""] = part.reshape(shape)
                for batch in group:
                    for name in batch.keys() - step.alive:
                        del batch[name]
            done += sum(sizes)

    def _empty_states(self, section: Section, batch: Feed) -> Feed:
        states = self._interface.present_of.keys() & set(section.inputs)
        sizes = StepSizes(*batch["input_ids"].shape)
        return self._interface.feed(sizes, {}, without=self._interface.inputs.keys() - states)


def _groups(batches: Sequence[Feed]) -> Iterator[list[Feed]]:
    """Runs of batches with enough tokens for a product to be worth reading its weights."""
    before = itertools.accumulate((batch["input_ids"].size for batch in batches), initial=0)
    pairs = zip(before, batches, strict=False)
    for _, group in itertools.groupby(pairs, lambda pair: pair[0] // _TOKENS_A_PRODUCT):
        yield [batch for _, batch in group]


def _names(values: Sequence[ir.Value]) -> list[str]:
    return [value.name or "" for value in values]
