"""Deciding, by evaluation, which layer a region computes, if any.

1. On large inputs every epsilon vanishes, which singles out the heads and the weights.
2. The remaining constants must then fit on tiny, zero, huge and saturating inputs.
3. The result must hold, states included, at every size that the source supports.

A layer that differs from a proved one only in its weights is spot-checked with its own weights.
"""

import dataclasses
from collections.abc import Iterable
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
_NO_FIT = "it is not a gated delta net: no choice of its constants fits"
_ROUGH_TOLERANCE = 2e-2
_OPENING_TOKENS = 2
_EDGE_TOKENS = 16
"""Where a graph runs only at greater lengths, edge trials compare this many tokens."""


@dataclass(frozen=True)
class Identified:
    reading: Reading
    exits: list[Exit]
    notes: list[str]


@dataclass(frozen=True)
class _Run:
    regime: Regime
    trial: Trial
    results: Results


class Identifier:
    """Identifies the regions of one model, and remembers what it has proved."""

    def __init__(self, model: ir.Model, flow: Flow) -> None:
        self._model, self._flow = model, flow
        self._proved: dict[object, tuple[Formula, list[str]]] = {}
        self._last_start: Size | None = None

    def identify(self, region: Region) -> Identified:
        """Raises `DeclinedError` unless the region computes a gated delta net layer."""
        taps = Taps(region, self._flow)
        proto = cutout.cut_out(region, self._model, taps.values())
        specimen = Specimen(proto, taps, self._flow, self._last_start)
        self._last_start = specimen.start
        structure = cutout.fingerprint(proto)

        readings = specimen.clues.readings(specimen.recurrent_shape, specimen.history)
        candidates = {(structure, i, r.formula): r for i, r in enumerate(readings)}
        for key in [key for key in candidates if key in self._proved]:
            formula, notes = self._proved[key]
            reading = dataclasses.replace(candidates[key], formula=formula)
            runs = _runs(specimen, reading, trials.SPOT_CHECKS, specimen.start)
            if all(_opening_error(specimen, reading, run) <= TOLERANCE for run in runs):
                return Identified(reading, specimen.exits, notes)

        refusals = []
        loud_runs: dict[bytes, _Run] = {}
        for key, rough in candidates.items():
            if not _fits_roughly(specimen, rough, loud_runs):
                continue
            try:
                reading = _choose_formula(specimen, rough, specimen.clues.formulas(rough.formula))
                notes = _check_sizes(specimen, reading)
            except DeclinedError as error:
                refusals.append(str(error))
                continue
            if proto.functions:
                bodies = Specimen(cutout.with_bodies(proto), taps, self._flow, specimen.start)
                _check_bodies(bodies, reading)
            self._proved[key] = reading.formula, notes
            return Identified(reading, specimen.exits, notes)
        raise DeclinedError(next(iter(refusals), _NO_FIT))


def _runs(
    specimen: Specimen, reading: Reading, regimes: Iterable[Regime], size: Size
) -> list[_Run]:
    runs = []
    for regime in regimes:
        trial = trials.randomised(specimen.template(size), reading, regime)
        try:
            runs.append(_Run(regime, trial, specimen.run(trial)))
        except cutout.RunError as error:
            raise DeclinedError(f"it fails on {regime.name} inputs of {size}: {error}") from error
    return runs


def _opening_error(specimen: Specimen, reading: Reading, run: _Run) -> float:
    return specimen.opening_error(reading, run.trial, run.results, _OPENING_TOKENS)


def _fits_roughly(specimen: Specimen, reading: Reading, runs: dict[bytes, _Run]) -> bool:
    """`runs` keeps one run for each order of the two gates."""
    if (order := reading.channels.a.tobytes()) not in runs:
        (runs[order],) = _runs(specimen, reading, [trials.LOUD], specimen.start)
    return _opening_error(specimen, reading, runs[order]) <= _ROUGH_TOLERANCE


def _choose_formula(specimen: Specimen, rough: Reading, formulas: Iterable[Formula]) -> Reading:
    """The first that fits every edge trial. Else the refusal tells of the one that got furthest."""
    size = specimen.sized(*specimen.sizes.around(specimen.start)[0], past=specimen.start.past)
    usual = trials.randomised(specimen.template(size), rough, trials.ORDINARY)
    if specimen.run_if_supported(usual) is None:
        size = specimen.start
    runs, mismatches = _runs(specimen, rough, trials.EDGES, size), []
    for formula in formulas:
        reading = dataclasses.replace(rough, formula=formula)
        if (mismatch := _first_mismatch(specimen, reading, runs)) is None:
            return reading
        mismatches.append(mismatch)
    raise DeclinedError(max(mismatches, key=lambda mismatch: mismatch[0])[1])


def _check_sizes(specimen: Specimen, reading: Reading) -> list[str]:
    """Returns notes on where the replacement and the source accept different inputs."""
    unsupported = []
    for index, (batch, length) in enumerate(specimen.sizes.around(specimen.start)):
        size = specimen.sized(batch, length, past=(5, 0, 70)[index % 3])
        trial = trials.randomised(specimen.template(size), reading, trials.LONG_MEMORY)
        if (results := specimen.run_if_supported(trial)) is None:
            unsupported.append(size)
        elif problem := _problem(
            specimen.errors(reading, trial, results), trials.LONG_MEMORY, size
        ):
            raise DeclinedError(problem)
    notes = [f"the source breaks at {size}, where the fused layer works" for size in unsupported]
    return notes[:1] + specimen.notes


def _check_bodies(specimen: Specimen, reading: Reading) -> None:
    """A built-in op overrides a local function of its name here, but may not in another runtime."""
    try:
        _check_sizes(specimen, _choose_formula(specimen, reading, [reading.formula]))
    except DeclinedError as error:
        raise DeclinedError(f"with the bodies of its local functions, {error}") from error


def _first_mismatch(
    specimen: Specimen, reading: Reading, runs: list[_Run]
) -> tuple[int, str] | None:
    for index, run in enumerate(runs):
        if run.trial.size.length <= _EDGE_TOKENS:
            errors = specimen.errors(reading, run.trial, run.results)
        else:
            error = specimen.opening_error(reading, run.trial, run.results, _EDGE_TOKENS)
            errors = {"output": error}
        if problem := _problem(errors, run.regime, run.trial.size):
            return index, problem
    return None


def _problem(errors: dict[str, float], regime: Regime, size: Size) -> str | None:
    role = max(errors, key=errors.__getitem__)
    if errors[role] <= TOLERANCE:
        return None
    return (
        f"its {role} differs from a gated delta net's by {errors[role]:.1e} "
        f"on {regime.name} inputs of {size}"
    )
