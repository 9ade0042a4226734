"""One calibration from start to end."""

import contextlib
import dataclasses
import itertools
import os
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.export.calibrate import budget
from ortgdn.export.calibrate.candidates import Candidates, Seen, round_all
from ortgdn.export.calibrate.flow import Flow, Taps, start
from ortgdn.export.calibrate.head import Divergence
from ortgdn.export.calibrate.products import blas_threads, gram_of, multiplier
from ortgdn.export.calibrate.text import Text
from ortgdn.export.calibrate.units import Embedding, Mixture, Products, Unit, find_units
from ortgdn.export.calibrate.writing import Progress, write_rows
from ortgdn.export.checkpoint import Checkpoint
from ortgdn.export.decoder import write_graph, write_with_spent_bits
from ortgdn.export.families.family import Family
from ortgdn.export.graph import Graph
from ortgdn.export.matrix import LazyMatrix, computed
from ortgdn.export.options import ExportOptions
from ortgdn.export.quantize.recipe import Calibrated
from ortgdn.export.quantize.rounding import Scheme, dequantise, quantise
from ortgdn.fusions.attention.fusion import AttentionPass
from ortgdn.fusions.indexer.fusion import IndexerPass
from ortgdn.fusions.ngram.fusion import NGramPass
from ortgdn.fusions.stream_mix.fusion import StreamMixPass
from ortgdn.plain.values import Feed
from ortgdn.tokenizer import Tokenizer

_ROW_LENGTH, _PROBE_LENGTH = 256, 128
_TOKENS, _TOKENS_A_COLUMN = 16384, 128
_SMALL_MODEL = 2**25
"""Up to so many weights, twice the tokens take seconds. Experts get those too, to share out."""
_HELD_SHARE = 8
_ROWS_A_BATCH = 4


class Calibration:
    """On the text in `file`, or else on the model's own."""

    ROOM = 4
    """The disk space that it takes, in sizes of the export."""

    def __init__(self, file: str | os.PathLike[str] | None, progress: Progress | None) -> None:
        self._text = None if file is None else Text(Path(file))
        self._progress = progress or (lambda *_: None)

    @contextlib.contextmanager
    def run(
        self,
        family: Family,
        checkpoint: Checkpoint,
        options: ExportOptions,
        tokenizer: Tokenizer | None,
        place: Path,
    ) -> Iterator[Calibrated]:
        """The result's weights lie in a folder in `place`, until the block ends."""
        (folder := place / "calibration").mkdir()
        # Numbers that are not finite are looked for where they matter.
        with blas_threads(1), np.errstate(all="ignore"):
            run = _Run(family, checkpoint, options, folder, self._progress)
            run.measure(run.tokens(self._text, tokenizer))
        yield run.settle()
        shutil.rmtree(folder)


class _Run:
    """Each matrix is rounded for its inputs in the float model, so no error builds on another.

    To price a unit's error, a *probe* of a few held tokens passes the unit as it was rounded, and
    the rest of the model in float.
    """

    def __init__(
        self,
        family: Family,
        checkpoint: Checkpoint,
        options: ExportOptions,
        folder: Path,
        progress: Progress,
    ) -> None:
        self._family, self._checkpoint, self._options = family, checkpoint, options
        self._folder, self._progress = folder, progress
        self._multiply = multiplier(options.device)
        self._tables = family.vocabulary(checkpoint)
        searched = write_with_spent_bits(family, checkpoint, self._tables, options)
        self._recipe, self._scale_type = searched.recipe, searched.stored_type
        self._graph = graph = self._graph_on_the_cpu()
        assert graph.head_input is not None
        graph.model.graph.outputs.append(graph.head_input)  # the passes keep an output
        for each in (NGramPass(), IndexerPass(), AttentionPass(for_packing=True), StreamMixPass()):
            each(graph.model)
        self._units, self._head = find_units(graph), Products([graph.model.graph.outputs[-1]])
        if self._units[-1].inputs == self._head.inputs:  # it is rounded last, and never run
            last = self._units.pop()
            self._head.requests, self._head.matrices = last.requests, last.matrices
        if not (self._head.matrices or any(unit.matrices for unit in self._units[1:])):
            raise OrtgdnError(
                "the release has quantised every matrix itself: leave --recipe calibrated out"
            )
        self._candidates: dict[Unit, list[Candidates]] = {}
        self._prices: dict[Unit, float] = {}
        """The KL divergence that a unit causes in its smallest scheme."""

    def tokens(self, text: Text | None, tokenizer: Tokenizer | None) -> Array:
        widest = max(m.columns for unit in self._units for m in unit.matrices.values())
        has_experts = any(isinstance(unit, Mixture) for unit in self._units)
        usual = _TOKENS * (2 if has_experts or self._graph.weight_count <= _SMALL_MODEL else 1)
        wanted = min(_TOKENS_A_COLUMN * widest, max(usual, 2 * widest))
        config = self._family.config
        length = min(_ROW_LENGTH, config.rotary.context_length)
        count = max(wanted // length, _HELD_SHARE)
        if text is None:
            graph = self._graph_on_the_cpu()
            return write_rows(graph, tokenizer, (count, length), self._folder, self._progress)
        rows = text.rows(tokenizer, config.vocab_size, count, length)
        if len(rows) < count:
            self._family.notes.append(
                f"{text.file.name} gave {rows.size:,} tokens, where calibration can use "
                f"{count * length:,}: a longer text would lose less"
            )
        return rows

    def measure(self, rows: Array) -> None:
        """Round every unit in each of its schemes, and price its error."""
        fitted, held = np.split(rows, [-max(len(rows) // _HELD_SHARE, 1)])
        batches = [start(rows[i : i + _ROWS_A_BATCH]) for i in range(0, len(rows), _ROWS_A_BATCH)]
        # A probe passes half the model on average, so together they cost as much as the text.
        probed = max(2 * rows.size // (len(self._units) * _PROBE_LENGTH), 2)
        exact = start(held[:probed, :_PROBE_LENGTH])
        probes: dict[Unit, Feed] = {}
        flow = Flow(self._graph, [*self._units, self._head], self._folder, self._multiply)
        total = sum(map(_weights, [*self._units[1:], self._head]))
        self._progress("Calibrating", done := 0, total)
        for block in flow.blocks:
            units = [s.unit for s in block if s.unit.matrices and s.unit is not self._head]
            taps: Taps = {unit: [] for unit in (*units, self._head)}
            flow.advance(block, batches, taps=taps)
            before = dict(exact)
            flow.advance(block, [exact, *probes.values()])
            for unit in units:
                if rounded := self._round(unit, taps.pop(unit), fitted.size):
                    probes[unit] = dict(before)
                    flow.advance(block, [probes[unit]], {unit: rounded})
                done += 0 if isinstance(unit, Embedding) else _weights(unit)
                self._progress("Calibrating", done, total)
            for step in block:
                step.section.close()
        name = self._head.inputs[0].name or ""
        hidden = {unit: _rows(probe[name]) for unit, probe in probes.items()}
        self._price(_rows(exact[name]), hidden, taps[self._head][0], fitted.size)
        self._progress("Calibrating", total, total)

    def settle(self) -> Calibrated:
        """Choose each unit's scheme, and drop the other candidates."""
        offers = list(map(self._offer, self._candidates))
        every = list(itertools.chain(*self._candidates.values()))
        compensated = [each.outcome(each.schemes[0]).compensated for each in every]
        share = sum(compensated) / sum(map(_weights, self._candidates))
        # A text that taught most matrices nothing is no guide to what their errors cost, either.
        is_guide = 2 * np.count_nonzero(compensated) > len(every)
        indices = budget.choose(offers) if is_guide else [offer.searched for offer in offers]
        if share < 0.9:
            self._family.notes.append(
                f"{1 - share:.0%} of the weights got the searched rounding: the calibration text "
                "showed too little of their inputs to do better"
            )
        schemes: dict[str, Scheme] = {}
        parts = {}
        for (unit, matrices), index in zip(self._candidates.items(), indices, strict=True):
            chosen = matrices[0].schemes[index]
            schemes |= dict.fromkeys(unit.requests, chosen)
            for name, candidates in zip(unit.matrices, matrices, strict=True):
                for scheme, stored in candidates.stored.items():
                    if scheme == chosen:
                        parts[name] = stored.parts
                    else:
                        stored.path.unlink()
        return Calibrated(schemes, parts)

    def _graph_on_the_cpu(self) -> Graph:
        """It has the matrices and the schemes of the export, whatever that is for."""
        options = dataclasses.replace(
            self._options, device="cpu", logits="all", draft_tokens=0, ops="mixer"
        )
        return write_graph(self._family, self._checkpoint, self._tables, options, self._recipe)

    def _round(self, unit: Unit, inputs: Sequence[Array], fitted: int) -> list[LazyMatrix]:
        """Gives the weights for the unit's probe, if it needs one."""
        if not isinstance(unit, Products | Mixture):
            return [] if self._tables[1] else [self._searched_head()]
        candidates = self._new_candidates(unit, inputs)
        unit.round(candidates, inputs, fitted, self._multiply)
        return [each.stored[each.schemes[0]].matrix() for each in candidates]

    def _new_candidates(self, unit: Unit, inputs: Sequence[Array]) -> list[Candidates]:
        if not all(np.isfinite(x).all() for x in inputs):
            raise OrtgdnError(
                f"the inputs of {unit.requests[0]} are not finite: the checkpoint is damaged"
            )
        schemes, number = self._recipe.choices(unit.requests[0]), len(self._candidates)
        self._candidates[unit] = [
            Candidates(matrix, schemes, self._scale_type.numpy(), self._folder / f"{number}-{i}")
            for i, matrix in enumerate(unit.matrices.values())
        ]
        return self._candidates[unit]

    def _searched_head(self) -> LazyMatrix:
        [matrix], scales = self._head.matrices.values(), self._scale_type.numpy()
        scheme = self._recipe.choices(self._head.requests[0])[0]

        def rounded(rows: Array) -> Array:
            return dequantise(*quantise(matrix.read(rows, np.float32), scheme, scales))

        return computed(matrix.rows, matrix.columns, rounded)

    def _price(self, exact: Array, probes: dict[Unit, Array], inputs: Array, fitted: int) -> None:
        """Price the probes, and then round the head, whose `inputs` these are."""
        divergence = Divergence(self._tables[1] or self._tables[0], exact)
        self._prices = {unit: divergence.of_hidden(hidden) for unit, hidden in probes.items()}
        if not self._head.matrices:
            return
        [candidates] = self._new_candidates(self._head, [inputs])
        as_head = divergence.of_head(self._searched_head())
        # A tied head is the embedding too, whose errors no other weight makes up for.
        as_embedding = self._prices.get(self._units[0], 0)
        x, held = np.split(inputs, [fitted])
        gram = gram_of(x, self._multiply)
        ridge = float(np.diagonal(gram).mean()) * as_embedding / as_head if as_head > 0 else 0
        gram[np.diag_indices_from(gram)] += ridge
        round_all([candidates], Seen(gram, fitted, held, ridge / fitted))
        error, searched_error, _ = candidates.outcome(candidates.schemes[0])
        self._prices[self._head] = (as_head + as_embedding) * _ratio(error, searched_error)

    def _offer(self, unit: Unit) -> budget.Offer:
        matrices, recipe = self._candidates[unit], self._recipe
        schemes, scale_bits = list(matrices[0].schemes), self._scale_type.bitwidth
        errors = [[each.outcome(scheme).error for scheme in schemes] for each in matrices]
        ratios = np.mean([[_ratio(error, each[0]) for error in each] for each in errors], axis=0)
        return budget.Offer(
            bits=[sum(recipe.size(name, s, scale_bits) for name in unit.requests) for s in schemes],
            losses=list(self._prices[unit] * ratios),
            searched=schemes.index(recipe.current(unit.requests[0])),
            share_read=unit.share_read,
        )


def _weights(unit: Unit) -> int:
    return sum(matrix.rows * matrix.columns for matrix in unit.matrices.values())


def _rows(values: Array) -> Array:
    return values.reshape(-1, values.shape[-1])


def _ratio(error: float, other: float) -> float:
    return error / other if other > 0 else 1
