"""A short run, so that a model that works is never replaced by one that does not."""

from pathlib import Path
from typing import NamedTuple

import onnxruntime as ort

from ortgdn import modelfile
from ortgdn.errors import OrtgdnError
from ortgdn.runtime import Device, create_session, cuda_problem, failing_as
from ortgdn.verify.feeds import HEAD_SIZES, Driver
from ortgdn.verify.running import run, takes_library

_STEPS = (3, 1)
"""The tokens of a prompt, and of a step of decoding."""


class _Outcome(NamedTuple):
    stages: int
    """How many it passed, of loading and the steps."""
    problem: str = ""


def require_no_worse(new: Path, old: Path, device: Device) -> None:
    """Refuse unless `new` gets as far as `old`, which may need another device or other inputs."""
    device = "cuda" if device == "cuda" and not cuda_problem() else "cpu"
    ours = _try(new, device, library=True)
    if ours.problem and any(_try(old, device, each).stages > ours.stages for each in (False, True)):
        raise OrtgdnError(
            f"{old} works, but the fused model {ours.problem}\n"
            "Nothing was changed. Please report this; a new name as the target gives the file."
        )


def _try(model: Path, device: Device, library: bool) -> _Outcome:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_prepacking", "1")  # weights stay on disk
    try:
        graph = modelfile.load(model).graph
        with failing_as("does not load"):
            library &= takes_library(graph)
            session = create_session(model, device, library=library, options=options)
    except OrtgdnError as error:
        return _Outcome(0, str(error))
    failures = []
    for head_size in HEAD_SIZES:
        driver, step = Driver(graph, 1, head_size), 0
        try:
            with failing_as("does not run"):
                for step, length in enumerate(_STEPS):
                    driver.carry(run(session, driver.feed(step, length, {})))
        except OrtgdnError as error:
            failures.append(_Outcome(1 + step, str(error)))
        else:
            return _Outcome(1 + len(_STEPS))
    return max(failures, key=lambda outcome: outcome.stages)
