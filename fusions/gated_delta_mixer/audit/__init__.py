"""Accounting for every node of a region, to rule out what sampling cannot see.

Samples settle what a region computes only if it has no threshold that they might all miss.
`formula` allows the activations nothing but smooth operations, with constants that the identified
layer explains. `thresholds` requires each threshold on a size to lie among the sampled sizes.
"""

from collections.abc import Sequence

from ortgdn.fusions.base import DeclinedError
from ortgdn.fusions.gated_delta_mixer.audit.formula import Operands
from ortgdn.fusions.gated_delta_mixer.audit.thresholds import Thresholds
from ortgdn.fusions.gated_delta_mixer.audit.trace import Trace
from ortgdn.fusions.gated_delta_mixer.identify.cutout import Cutout
from ortgdn.fusions.gated_delta_mixer.identify.hypothesis import Hypothesis
from ortgdn.fusions.gated_delta_mixer.identify.probe import Probe
from ortgdn.fusions.gated_delta_mixer.identify.runner import Results, RunError
from ortgdn.fusions.gated_delta_mixer.identify.sizes import Size
from ortgdn.fusions.gated_delta_mixer.identify.trials import Trial


class Audit:
    """Watches the trials that it runs. Making one declines a node that no layer may hold."""

    def __init__(self, cutout: Cutout, probe: Probe) -> None:
        self._trace = trace = Trace(cutout)
        self._operands, self._thresholds = Operands(trace), Thresholds(trace)
        self._runner = trace.runner(probe.region.exits) if trace.outputs else probe.runner
        self._probe = probe
        self._watched: list[Size] = []

    def run_if_supported(self, each: Sequence[Trial]) -> list[Results | None]:
        """As `Probe.run_if_supported`."""
        probe = self._probe
        wanted = [*probe.region.exits, *self._trace.outputs]
        outcomes = self._runner.run(list(map(probe.feeds, each)), wanted)
        runs = list(zip(each, outcomes, strict=True))
        failed = [(trial, error) for trial, error in runs if isinstance(error, RunError)]
        unwatched = probe.run_if_supported([trial for trial, _ in failed])
        for (_, error), results in zip(failed, unwatched, strict=True):
            if results is not None:
                raise DeclinedError(f"its sizes cannot be followed: {error}")

        supported = [probe.supported(trial, outcome) for trial, outcome in runs]
        for trial, results in zip(each, supported, strict=True):
            if results is not None:
                self._trace.record(results)
                self._watched.append(trial.size)
        return supported

    def check(self, hypothesis: Hypothesis, attempted: Sequence[Size]) -> list[Size]:
        """Decline unless the trials speak for all inputs. Returns sizes that must pass too."""
        self._operands.check(hypothesis)
        return self._thresholds.check(self._watched, attempted)
