"""Reading the inputs that a user has saved."""

import re
import zipfile
from pathlib import Path

import numpy as np

from ortgdn.errors import OrtgdnError
from ortgdn.plain.values import Feed

_STEP_KEY = re.compile(r"step(\d+)/(in|out|hf)/(.+)")


def read_feeds(file: Path) -> list[Feed]:
    """The steps in an `.npz` file, whose keys are `step<i>/in/<input>`, or names for one step."""
    steps: dict[int, Feed] = {}
    try:
        with np.load(file, allow_pickle=False) as archive:
            for key in archive:
                match = _STEP_KEY.fullmatch(key)
                step, side, name = match.groups() if match else ("0", "in", key)
                if side == "in":
                    steps.setdefault(int(step), {})[name] = archive[key]
    except (ValueError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise OrtgdnError(f"{file} is not an .npz file: write it with numpy.savez") from error
    except OSError as error:
        raise OrtgdnError(f"cannot read {file} ({error.strerror})") from error
    for name, array in (item for step in steps.values() for item in step.items()):
        if not isinstance(array, np.ndarray) or array.dtype.kind not in "biuf":
            raise OrtgdnError(f"{file} holds {name}, which is not numbers of a NumPy type")
    if not steps:
        raise OrtgdnError(f"{file} holds no inputs: name its arrays step<i>/in/<input>")
    return [steps[step] for step in sorted(steps)]
