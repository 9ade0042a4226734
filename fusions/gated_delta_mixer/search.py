"""Deciding, by evaluation, which layer a region computes, if any.

1. On large inputs every epsilon vanishes, which singles out the heads and the weights.
2. The remaining constants must then fit on tiny, zero, huge and saturating inputs.
3. The result must hold, states included, at every size that the source supports.
4. The audit must find no node that could act otherwise beyond these trials.

A twin is a layer with the nodes, exits and constants of a checked one, apart from the mixer's own
weights. It skips to a short check of every exit.
"""

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import onnx
import onnx_ir as ir

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.audit import Audit
from ortgdn.fusions.gated_delta_mixer.identify import trials
from ortgdn.fusions.gated_delta_mixer.identify.candidates import Taps
from ortgdn.fusions.gated_delta_mixer.identify.cutout import Cutout, cut_out, with_bodies
from ortgdn.fusions.gated_delta_mixer.identify.errors import errors
from ortgdn.fusions.gated_delta_mixer.identify.fingerprint import fingerprint
from ortgdn.fusions.gated_delta_mixer.identify.hypothesis import Hypothesis
from ortgdn.fusions.gated_delta_mixer.identify.probe import Probe
from ortgdn.fusions.gated_delta_mixer.identify.runner import Results, RunError
from ortgdn.fusions.gated_delta_mixer.identify.sizes import LONGEST_PAST, Size
from ortgdn.fusions.gated_delta_mixer.identify.trials import Regime, Trial
from ortgdn.fusions.gated_delta_mixer.region import CAPTURE_SWITCH, Region
from ortgdn.fusions.layer import Formula
from ortgdn.fusions.layer.replace import Exit
from ortgdn.graph.flow import Flow

TOLERANCE = 2e-4
_NO_FIT = "it is not a gated delta net: no choice of its constants fits"
_ROUGH_TOLERANCE = 2e-2
_OPENING_TOKENS = 2
_EDGE_TOKENS = 16
"""Where a graph runs only at greater lengths, edge trials compare this many tokens."""
_ROUNDING = 100 * 2.0**-23
"""What float32 can get wrong in a normalised `q` or `k`, where SiLU saw inputs of 100 and 1."""
_MOST_DRAWS = 8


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


@dataclass
class _Layer:
    proto: onnx.ModelProto
    hypothesis: Hypothesis
    notes: list[str] = field(default_factory=list)

    @functools.cached_property
    def essence(self) -> tuple[bytes, list[str | bytes]]:
        """Equal for twins: the nodes, and each vector as the weight that it holds or as itself."""
        structure, vectors = fingerprint(self.proto)
        return structure, [self.hypothesis.name_of(x) or x.tobytes() for x in vectors]


class Identifier:
    """Identifies the regions of one model, and remembers what it has checked."""

    def __init__(self, model: ir.Model, flow: Flow) -> None:
        self._model, self._flow = model, flow
        self._checked: dict[object, list[_Layer]] = defaultdict(list)
        self._last_start: Size | None = None

    def identify(self, region: Region) -> Identified:
        """Raises `DeclinedError` unless the region computes a gated delta net layer."""
        taps = Taps(region, self._flow)
        cutout = cut_out(region, self._model, self._flow, taps.values())
        proto = cutout.proto
        probe = Probe(proto, taps, self._flow, self._last_start)
        self._last_start = probe.start
        exits = tuple((exit.role, exit.reshape) for exit in probe.exits)
        outline = len(region.nodes), exits, probe.start, probe.sizes.key()

        hypotheses = probe.candidates.hypotheses(probe.recurrent_shape, probe.history)
        options = {(outline, i, rough.formula): rough for i, rough in enumerate(hypotheses)}
        for key, rough in options.items():
            for checked in self._checked.get(key, ()):
                hypothesis = dataclasses.replace(rough, formula=checked.hypothesis.formula)
                twin = _Layer(proto, hypothesis)
                if twin.essence == checked.essence and _holds_at_every_exit(probe, hypothesis):
                    return Identified(hypothesis, probe.exits, checked.notes)

        with ThreadPoolExecutor(1) as aside:
            audit = aside.submit(Audit, cutout, probe)  # which loads during the first trials
            refusals = []
            loud_runs: dict[bytes, _Run] = {}
            for key, rough in options.items():
                if not _fits_roughly(probe, rough, loud_runs):
                    continue
                try:
                    formulas = probe.candidates.formulas(rough.formula)
                    hypothesis = _choose_formula(probe, rough, formulas)
                    notes = _check_sizes(audit.result(), probe, hypothesis)
                except DeclinedError as error:
                    refusals.append(str(error))
                    continue
                if proto.functions:
                    self._check_bodies(with_bodies(cutout), taps, probe.start, hypothesis)
                self._checked[key].append(_Layer(proto, hypothesis, notes))
                return Identified(hypothesis, probe.exits, notes)
        raise DeclinedError(next(iter(refusals), _NO_FIT))

    def _check_bodies(
        self, inlined: Cutout, taps: Taps, start: Size, hypothesis: Hypothesis
    ) -> None:
        """A built-in op overrides a local function of its name here, but may not elsewhere."""
        try:
            probe = Probe(inlined.proto, taps, self._flow, start)
            hypothesis = _choose_formula(probe, hypothesis, [hypothesis.formula])
            _check_sizes(Audit(inlined, probe), probe, hypothesis)
        except DeclinedError as error:
            raise DeclinedError(f"with the bodies of its local functions, {error}") from error


def _holds_at_every_exit(probe: Probe, hypothesis: Hypothesis) -> bool:
    (run,) = _runs(probe, hypothesis, [trials.ORDINARY], probe.start)
    return _mismatch(probe, hypothesis, run) is None


def _runs(
    probe: Probe, hypothesis: Hypothesis, regimes: Sequence[Regime], size: Size, draw: int = 0
) -> list[_Run]:
    runs, template = [], probe.template(size)
    each = [trials.randomised(template, hypothesis, regime, draw) for regime in regimes]
    for regime, trial, results in zip(regimes, each, probe.run(each), strict=True):
        if isinstance(results, RunError):
            raise DeclinedError(f"it fails on {regime.name} inputs of {size}: {results}")
        runs.append(_Run(regime, trial, results))
    return runs


def _fits_roughly(probe: Probe, hypothesis: Hypothesis, runs: dict[bytes, _Run]) -> bool:
    """`runs` keeps one run for each order of the two gates."""
    if (order := hypothesis.channels.a.tobytes()) not in runs:
        (runs[order],) = _runs(probe, hypothesis, [trials.LOUD], probe.start)
    return _mismatch(probe, hypothesis, runs[order], _OPENING_TOKENS, _ROUGH_TOLERANCE) is None


def _choose_formula(probe: Probe, rough: Hypothesis, formulas: Iterable[Formula]) -> Hypothesis:
    """The first that fits every edge trial. Else the refusal tells of the one that got furthest."""
    size = probe.sized(*probe.sizes.around(probe.start)[0], past=probe.start.past)
    usual = trials.randomised(probe.template(size), rough, trials.ORDINARY)
    if (results := probe.run_if_supported([usual])[0]) is None:
        runs = _runs(probe, rough, [trials.ORDINARY, *trials.EDGES], probe.start)
    else:
        runs = [_Run(trials.ORDINARY, usual, results), *_runs(probe, rough, trials.EDGES, size)]
    mismatches = []
    for formula in formulas:
        hypothesis = dataclasses.replace(rough, formula=formula)
        if (mismatch := _first_mismatch(probe, hypothesis, runs)) is None:
            return hypothesis
        mismatches.append(mismatch)
    raise DeclinedError(max(mismatches, key=lambda mismatch: mismatch[0])[1])


def _check_sizes(audit: Audit, probe: Probe, hypothesis: Hypothesis) -> list[str]:
    """Returns notes on where the replacement and the source accept different inputs."""

    def check(
        sizes: Iterable[Size], run: Callable[[list[Trial]], list[Results | None]]
    ) -> list[Size]:
        """Returns the sizes that the source does not support."""
        regime, unsupported = trials.MIXED, []
        each = [trials.randomised(probe.template(size), hypothesis, regime) for size in sizes]
        for trial, results in zip(each, run(each), strict=True):
            if results is None:
                unsupported.append(trial.size)
            elif problem := _mismatch(probe, hypothesis, _Run(regime, trial, results)):
                raise DeclinedError(problem)
        return unsupported

    pasts = itertools.cycle((5, 0))
    sizes = [probe.sized(*size, past=next(pasts)) for size in probe.sizes.around(probe.start)]
    if probe.region.outer_shapes:
        smallest = min(sizes, key=Size.order)
        sizes += [dataclasses.replace(smallest, past=past) for past in (0, LONGEST_PAST)]
    if CAPTURE_SWITCH in probe.region.inputs:
        sizes.append(dataclasses.replace(min(sizes, key=Size.order), captures=False))
    unsupported = check(dict.fromkeys(sizes), audit.run_if_supported)
    check(audit.check(hypothesis, sizes), probe.run_if_supported)
    notes = [f"the source breaks at {size}, where the fused layer works" for size in unsupported]
    return notes[:1] + probe.notes


def _first_mismatch(
    probe: Probe, hypothesis: Hypothesis, runs: list[_Run]
) -> tuple[int, str] | None:
    for index, run in enumerate(runs):
        opening = _EDGE_TOKENS if run.trial.size.length > _EDGE_TOKENS else None
        if problem := _mismatch(probe, hypothesis, run, opening):
            return index, problem
    return None


def _mismatch(
    probe: Probe,
    hypothesis: Hypothesis,
    run: _Run,
    opening: int | None = None,
    tolerance: float = TOLERANCE,
) -> str | None:
    """How the region differs from `hypothesis` on the trial of `run`, if it does.

    Now and then a head's values cancel so closely that float32 cannot meet the tolerance. A trial
    that fails only there, and by no more than rounding explains, shows nothing either way. Another
    is drawn, which must pass in full.
    """
    size = run.trial.size
    for draw in range(_MOST_DRAWS):
        if draw:
            (run,) = _runs(probe, hypothesis, [run.regime], size, draw)
        found = errors(hypothesis, probe.exits, run.trial, run.results, opening)
        failed = {role: error.max() for role, error in found.items() if error.max() > tolerance}
        if not failed:
            return None
        if failed.keys() != {"output"} or (found["output"] > tolerance).mean() > 0.5:
            break
        trial = run.trial.opening(opening) if opening else run.trial
        rounding = _ROUNDING * hypothesis.magnification(trial.tokens, trial.inputs)
        if (found["output"] - rounding > tolerance).any():
            break
    role, error = max(failed.items(), key=lambda item: item[1])
    return (
        f"its {role} differs from a gated delta net's by {error:.1e} "
        f"on {run.regime.name} inputs of {size}"
    )
