"""Deciding, by evaluation, which layer a region computes, if any.

1. On large inputs every epsilon vanishes, which singles out the heads and the weights.
2. The remaining constants must then fit on tiny, zero, huge and saturating inputs.
3. The result must hold, states included, at every size that the source supports.

Layers that differ only in their weights go through steps 2 and 3 once.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import onnx_ir as ir

from ortgdn.fusions import cutout, trials
from ortgdn.fusions.clues import Taps
from ortgdn.fusions.flow import Flow
from ortgdn.fusions.layer import DeclinedError, Formula
from ortgdn.fusions.reading import Reading
from ortgdn.fusions.region import Region
from ortgdn.fusions.sizes import Size
from ortgdn.fusions.specimen import Exit, Results, Specimen
from ortgdn.fusions.trials import Regime, Trial

TOLERANCE = 2e-4
_ROUGH_TOLERANCE = 2e-2
_OPENING = 3
_LONGEST_EDGE_TRIAL = 16


@dataclass(frozen=True)
class Identified:
    reading: Reading
    exits: list[Exit]
    notes: list[str]


@dataclass(frozen=True)
class _Proof:
    formula: Formula
    notes: list[str]


class Identifier:
    """Identifies the regions of one model, and remembers what it has proved."""

    def __init__(self, model: ir.Model, flow: Flow) -> None:
        self._model, self._flow = model, flow
        self._proofs: dict[tuple[bytes, int], _Proof] = {}
        self._last_start: Size | None = None

    def identify(self, region: Region) -> Identified:
        """Raises `DeclinedError` unless the region computes a gated delta net layer."""
        taps = Taps(region, self._flow)
        proto = cutout.cut_out(region, self._model, taps.values())
        specimen = Specimen(proto, taps, self._flow, self._last_start)
        self._last_start = specimen.start
        structure = cutout.fingerprint(proto)

        refusal = DeclinedError("it is not a gated delta net: no choice of its constants fits")
        for index, rough in _rough_fits(specimen):
            proof = self._proofs.get((structure, index))
            if proof is None or not _fits(specimen, _with(rough, proof.formula), trials.ORDINARY):
                try:
                    proof = _prove(specimen, rough)
                except DeclinedError as error:
                    refusal = error
                    continue
                if proto.functions:
                    bodies = Specimen(cutout.with_bodies(proto), taps, self._flow, specimen.start)
                    _prove_bodies(bodies, _with(rough, proof.formula))
                self._proofs[structure, index] = proof
            return Identified(_with(rough, proof.formula), specimen.exits, proof.notes)
        raise refusal


def _with(reading: Reading, formula: Formula) -> Reading:
    return dataclasses.replace(reading, formula=formula)


def _run(specimen: Specimen, reading: Reading, regime: Regime, size: Size) -> tuple[Trial, Results]:
    trial = trials.randomised(specimen.template(size), reading, regime)
    try:
        return trial, specimen.run(trial)
    except cutout.RunError as error:
        raise DeclinedError(f"it fails on {regime.name} inputs of {size}: {error}") from error


def _fits(specimen: Specimen, reading: Reading, regime: Regime) -> bool:
    trial, results = _run(specimen, reading, regime, specimen.start)
    return specimen.opening_error(reading, trial, results, _OPENING) <= TOLERANCE


def _rough_fits(specimen: Specimen) -> Iterator[tuple[int, Reading]]:
    loud = None
    for index, reading in enumerate(
        specimen.clues.readings(specimen.recurrent_shape, specimen.history)
    ):
        loud = loud or _run(specimen, reading, trials.LOUD, specimen.start)
        first_guess = _with(reading, next(specimen.clues.formulas(reading.formula)))
        if specimen.opening_error(first_guess, *loud, _OPENING) <= _ROUGH_TOLERANCE:
            yield index, reading


def _prove(specimen: Specimen, rough: Reading) -> _Proof:
    """Choose the formula, and check it at every size."""
    edges = _edge_runs(specimen, rough)
    refusals = []
    for formula in specimen.clues.formulas(rough.formula):
        reading = _with(rough, formula)
        for passed, (regime, trial, results) in enumerate(edges):
            if problem := _mismatch(specimen, reading, regime, trial, results, edge=True):
                refusals.append((passed, problem))
                break
        else:
            return _Proof(formula, _check_sizes(specimen, reading))
    raise DeclinedError(max(refusals, key=lambda refusal: refusal[0])[1])


def _prove_bodies(specimen: Specimen, reading: Reading) -> None:
    """A local function named like a built-in op is ignored here, but another runtime may run it."""
    try:
        for regime, trial, results in _edge_runs(specimen, reading):
            if problem := _mismatch(specimen, reading, regime, trial, results, edge=True):
                raise DeclinedError(problem)
        _check_sizes(specimen, reading)
    except DeclinedError as error:
        raise DeclinedError(f"with the bodies of its local functions, {error}") from error


def _edge_runs(specimen: Specimen, reading: Reading) -> list[tuple[Regime, Trial, Results]]:
    size = specimen.sized(*specimen.sizes.around(specimen.start)[0], past=specimen.start.past)
    usual = trials.randomised(specimen.template(size), reading, trials.ORDINARY)
    if specimen.run_if_supported(usual) is None:
        size = specimen.start
    return [(regime, *_run(specimen, reading, regime, size)) for regime in trials.EDGES]


def _check_sizes(specimen: Specimen, reading: Reading) -> list[str]:
    """Returns notes on the sizes that only the replacement supports."""
    unsupported = []
    for index, (batch, length) in enumerate(specimen.sizes.around(specimen.start)):
        size = specimen.sized(batch, length, past=(5, 0, 70)[index % 3])
        trial = trials.randomised(specimen.template(size), reading, trials.LONG_MEMORY)
        if (results := specimen.run_if_supported(trial)) is None:
            unsupported.append(size)
        elif problem := _mismatch(specimen, reading, trials.LONG_MEMORY, trial, results):
            raise DeclinedError(problem)
    if not unsupported:
        return []
    return [f"the source breaks at {unsupported[0]}; the fused layer has no such limit"]


def _mismatch(
    specimen: Specimen,
    reading: Reading,
    regime: Regime,
    trial: Trial,
    results: Results,
    edge: bool = False,
) -> str | None:
    if edge and trial.size.length > _LONGEST_EDGE_TRIAL:
        errors = {
            "the output": specimen.opening_error(reading, trial, results, _LONGEST_EDGE_TRIAL)
        }
    else:
        errors = specimen.errors(reading, trial, results)
    name = max(errors, key=errors.__getitem__)
    if errors[name] <= TOLERANCE:
        return None
    return (
        f"{name} differs from a gated delta net's by {errors[name]:.1e} "
        f"on {regime.name} inputs of {trial.size}"
    )
