"""Accounting for every node of a region, to rule out what sampling cannot see.

Samples settle what a region computes only if it has no threshold that they might all miss.
`formula` allows the activations nothing but smooth operations, with constants that the identified
layer explains. `thresholds` requires each threshold on a size to lie among the sampled sizes.
"""

from collections.abc import Sequence

import onnx

from ortgdn.fusions.gated_delta_mixer.audit.formula import Operands
from ortgdn.fusions.gated_delta_mixer.audit.thresholds import Thresholds
from ortgdn.fusions.gated_delta_mixer.audit.trace import Trace
from ortgdn.fusions.gated_delta_mixer.identify.hypothesis import Hypothesis
from ortgdn.fusions.gated_delta_mixer.identify.probe import Probe
from ortgdn.fusions.gated_delta_mixer.identify.sizes import Size
from ortgdn.fusions.gated_delta_mixer.identify.trials import Trial


def audit(
    cutout: onnx.ModelProto,
    probe: Probe,
    hypothesis: Hypothesis,
    passed: Sequence[Trial],
    attempted: Sequence[Size],
) -> list[Size]:
    """Decline unless the `passed` trials speak for all inputs. Returns sizes that must pass too."""
    trace = Trace(cutout)
    operands, thresholds = Operands(trace), Thresholds(trace)
    trace.run([probe.feeds(trial) for trial in passed])
    operands.check(hypothesis)
    return thresholds.check([trial.size for trial in passed], attempted)
