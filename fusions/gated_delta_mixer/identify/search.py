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

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.identify import cutout, trials
from ortgdn.fusions.gated_delta_mixer.identify.candidates import Taps
from ortgdn.fusions.gated_delta_mixer.identify.hypothesis import Hypothesis
from ortgdn.fusions.gated_delta_mixer.identify.probe import Probe, Results
from ortgdn.fusions.gated_delta_mixer.identify.sizes import Size
from ortgdn.fusions.gated_delta_mixer.identify.trials import Regime, Trial
from ortgdn.fusions.gated_delta_mixer.region import Region
from ortgdn.fusions.layer import Formula
from ortgdn.fusions.layer.replace import Exit
from ortgdn.graph.flow import Flow

TOLERANCE = 2e-4
_NO_FIT = "it is not a gated delta net: no choice of its constants fits"
_ROUGH_TOLERANCE = 2e-2
_OPENING_TOKENS = 2
_EDGE_TOKENS = 16
"""Where a graph runs only at greater lengths, edge trials compare this many tokens."""


@dataclass(frozen=True)
class Identified:
    hypothesis: Hypothesis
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
        probe = Probe(proto, taps, self._flow, self._last_start)
        self._last_start = probe.start
        structure = cutout.fingerprint(proto)

        hypotheses = probe.candidates.hypotheses(probe.recurrent_shape, probe.history)
        options = {(structure, i, r.formula): r for i, r in enumerate(hypotheses)}
        for key in [key for key in options if key in self._proved]:
            formula, notes = self._proved[key]
            hypothesis = dataclasses.replace(options[key], formula=formula)
            runs = _runs(probe, hypothesis, trials.SPOT_CHECKS, probe.start)
            if all(_opening_error(probe, hypothesis, run) <= TOLERANCE for run in runs):
                return Identified(hypothesis, probe.exits, notes)

        refusals = []
        loud_runs: dict[bytes, _Run] = {}
        for key, rough in options.items():
            if not _fits_roughly(probe, rough, loud_runs):
                continue
            try:
                hypothesis = _choose_formula(probe, rough, probe.candidates.formulas(rough.formula))
                notes = _check_sizes(probe, hypothesis)
            except DeclinedError as error:
                refusals.append(str(error))
                continue
            if proto.functions:
                bodies = Probe(cutout.with_bodies(proto), taps, self._flow, probe.start)
                _check_bodies(bodies, hypothesis)
            self._proved[key] = hypothesis.formula, notes
            return Identified(hypothesis, probe.exits, notes)
        raise DeclinedError(next(iter(refusals), _NO_FIT))


def _runs(
    probe: Probe, hypothesis: Hypothesis, regimes: Iterable[Regime], size: Size
) -> list[_Run]:
    runs = []
    for regime in regimes:
        trial = trials.randomised(probe.template(size), hypothesis, regime)
        try:
            runs.append(_Run(regime, trial, probe.run(trial)))
        except cutout.RunError as error:
            raise DeclinedError(f"it fails on {regime.name} inputs of {size}: {error}") from error
    return runs


def _opening_error(probe: Probe, hypothesis: Hypothesis, run: _Run) -> float:
    return probe.opening_error(hypothesis, run.trial, run.results, _OPENING_TOKENS)


def _fits_roughly(probe: Probe, hypothesis: Hypothesis, runs: dict[bytes, _Run]) -> bool:
    """`runs` keeps one run for each order of the two gates."""
    if (order := hypothesis.channels.a.tobytes()) not in runs:
        (runs[order],) = _runs(probe, hypothesis, [trials.LOUD], probe.start)
    return _opening_error(probe, hypothesis, runs[order]) <= _ROUGH_TOLERANCE


def _choose_formula(probe: Probe, rough: Hypothesis, formulas: Iterable[Formula]) -> Hypothesis:
    """The first that fits every edge trial. Else the refusal tells of the one that got furthest."""
    size = probe.sized(*probe.sizes.around(probe.start)[0], past=probe.start.past)
    usual = trials.randomised(probe.template(size), rough, trials.ORDINARY)
    if probe.run_if_supported(usual) is None:
        size = probe.start
    runs, mismatches = _runs(probe, rough, trials.EDGES, size), []
    for formula in formulas:
        hypothesis = dataclasses.replace(rough, formula=formula)
        if (mismatch := _first_mismatch(probe, hypothesis, runs)) is None:
            return hypothesis
        mismatches.append(mismatch)
    raise DeclinedError(max(mismatches, key=lambda mismatch: mismatch[0])[1])


def _check_sizes(probe: Probe, hypothesis: Hypothesis) -> list[str]:
    """Returns notes on where the replacement and the source accept different inputs."""
    unsupported = []
    for index, (batch, length) in enumerate(probe.sizes.around(probe.start)):
        size = probe.sized(batch, length, past=(5, 0, 70)[index % 3])
        trial = trials.randomised(probe.template(size), hypothesis, trials.LONG_MEMORY)
        if (results := probe.run_if_supported(trial)) is None:
            unsupported.append(size)
        elif problem := _problem(
            probe.errors(hypothesis, trial, results), trials.LONG_MEMORY, size
        ):
            raise DeclinedError(problem)
    notes = [f"the source breaks at {size}, where the fused layer works" for size in unsupported]
    return notes[:1] + probe.notes


def _check_bodies(probe: Probe, hypothesis: Hypothesis) -> None:
    """A built-in op overrides a local function of its name here, but may not in another runtime."""
    try:
        _check_sizes(probe, _choose_formula(probe, hypothesis, [hypothesis.formula]))
    except DeclinedError as error:
        raise DeclinedError(f"with the bodies of its local functions, {error}") from error


def _first_mismatch(
    probe: Probe, hypothesis: Hypothesis, runs: list[_Run]
) -> tuple[int, str] | None:
    for index, run in enumerate(runs):
        if run.trial.size.length <= _EDGE_TOKENS:
            errors = probe.errors(hypothesis, run.trial, run.results)
        else:
            error = probe.opening_error(hypothesis, run.trial, run.results, _EDGE_TOKENS)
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
