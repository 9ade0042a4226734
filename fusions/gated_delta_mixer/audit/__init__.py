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
        trace = Trace(cutout)
        self._probe, self._trace = probe, trace
        self._operands, self._thresholds = Operands(trace), Thresholds(trace)
        self._runner = trace.runner(probe.region.exits) if trace.outputs else probe.runner
        self._watched: list[Size] = []

    def run_if_supported(self, trial: Trial) -> Results | None:
        """As `Probe.run_if_supported`."""
        probe, trace = self._probe, self._trace
        try:
            wanted = [*probe.region.exits, *trace.outputs]
            results = self._runner.run(probe.feeds(trial), wanted)
        except RunError as error:
            if probe.run_if_supported(trial) is None:
                return None
            raise DeclinedError(f"its sizes cannot be followed: {error}") from error
        if not probe.fits(trial, results):
            return None
        trace.record(results)
        self._watched.append(trial.size)
        return results

    def check(self, hypothesis: Hypothesis, attempted: Sequence[Size]) -> list[Size]:
        """Decline unless the trials speak for all inputs. Returns sizes that must pass too."""
        self._operands.check(hypothesis)
        return self._thresholds.check(self._watched, attempted)
