"""Running two models through the same steps and measuring each output's difference."""

import ctypes
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ortgdn import modelfile
from ortgdn.errors import OrtgdnError
from ortgdn.reference.elementwise import Array
from ortgdn.runtime import Device, create_session
from ortgdn.schemas import CONTRIB_DOMAIN, DOMAIN, ops
from ortgdn.verify.feeds import HEAD_SIZES, Driver, Feed, read_feeds

Library = Literal["second", "both", "none"]
FLOAT_TOLERANCE, REDUCED_TOLERANCE = 1e-4, 3e-2


@dataclass(frozen=True)
class OutputError:
    name: str
    error: float | None
    """The largest difference over the first model's largest element, in the worst step.

    None if the shapes differ, or if only one model gives NaN or infinity somewhere.
    """
    step: int


@dataclass(frozen=True)
class Comparison:
    passed: bool
    tolerance: float
    steps: int
    outputs: list[OutputError]
    unmatched: list[str]
    """Outputs that only one of the models has."""
    skipped: list[str]
    """Captured updates, whose entries past a step's last token are unspecified."""


def compare(
    first: str | os.PathLike[str],
    second: str | os.PathLike[str],
    *,
    feeds: Path | None = None,
    batch: int = 1,
    tokens: int = 7,
    decode_steps: int = 3,
    device: Device = "cpu",
    library: Library = "second",
    tolerance: float | None = None,
) -> Comparison:
    """Run a prefill of `tokens` and then decode steps, each model on its own states.

    With `feeds`, its steps are run instead, and only inputs that it lacks are made up. The default
    tolerance is looser if either model is quantised or in half precision.
    """
    paths = [modelfile.locate(first), modelfile.locate(second)]
    graphs = [modelfile.load(path).graph for path in paths]
    if tolerance is None:
        tolerance = REDUCED_TOLERANCE if any(map(_is_reduced, graphs)) else FLOAT_TOLERANCE
    steps: list[tuple[int, Feed]]
    if feeds is not None:
        steps = [(tokens, given) for given in read_feeds(feeds)]
        known = {value.name for graph in graphs for value in graph.inputs}
        if unknown := [name for _, given in steps for name in given if name not in known]:
            raise OrtgdnError(
                f"{feeds} holds {unknown[0]}, which is no input of either model: "
                "name its arrays step<i>/in/<input>"
            )
    else:
        stateful = all(Driver(graph, batch, 0).has_state for graph in graphs)
        steps = [(length, {}) for length in [tokens] + [1] * decode_steps * stateful]
    expected, actual = (
        _drive(path, graph, steps, batch, device, registered)
        for path, graph, registered in zip(
            paths, graphs, (library == "both", library != "none"), strict=True
        )
    )
    in_both = [name for name in expected[0] if name in actual[0]]
    skipped = [name for name in in_both if name.startswith("state_update.")]
    shared = [name for name in in_both if name not in skipped]
    if not shared:
        raise OrtgdnError(
            "the models have no output name in common: compare a model with its source"
        )
    outputs = []
    for name in shared:
        errors = [relative_error(a[name], e[name]) for a, e in zip(actual, expected, strict=True)]
        worst = max(errors)
        outputs.append(OutputError(name, worst if worst < math.inf else None, errors.index(worst)))
    passed = all(output.error is not None and output.error <= tolerance for output in outputs)
    unmatched = sorted(expected[0].keys() ^ actual[0].keys())
    return Comparison(passed, tolerance, len(steps), outputs, unmatched, skipped)


def relative_error(actual: Array, expected: Array) -> float:
    """The largest difference over the largest expected element. NaN must be in the same places."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or (np.isfinite(actual) != finite).any():
        return math.inf
    difference = np.abs(actual[finite] - expected[finite]).max(initial=0)
    return float(difference / (np.abs(expected[finite]).max(initial=0) or 1))


def run(session: ort.InferenceSession, feed: Feed) -> Feed:
    """`session.run` for every output, also where tensors are bfloat16."""
    inputs = {
        name: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
            array, int(ir.DataType.from_numpy(array.dtype))
        )
        for name, array in feed.items()
    }
    names = [output.name for output in session.get_outputs()]
    outputs = {}
    for name, value in zip(names, session.run_with_ort_values(names, inputs), strict=True):
        outputs[name] = array = np.empty(value.shape(), ir.DataType(value.element_type()).numpy())
        if array.size:
            ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return outputs


def _is_reduced(graph: ir.Graph) -> bool:
    halves = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
    return any(value.dtype in halves for value in graph.initializers.values()) or any(
        node.op_type in ("MatMulNBits", "MatMulInteger", "QMoE") for node in graph.all_nodes()
    )


def _drive(
    path: Path,
    graph: ir.Graph,
    steps: list[tuple[int, Feed]],
    batch: int,
    device: Device,
    library: bool,
) -> list[Feed]:
    # A model that imports neither domain has no use for the library, and may not load beside it.
    library &= not graph.opset_imports.keys().isdisjoint({CONTRIB_DOMAIN, DOMAIN})
    session, failures = None, []
    for head_size in HEAD_SIZES:
        driver, results = Driver(graph, batch, head_size), []
        try:
            session = session or create_session(path, device, library=library)
            for step, (length, given) in enumerate(steps):
                results.append(run(session, driver.feed(step, length, given)))
                driver.carry(results[-1])
        except OrtgdnError:
            raise
        except Exception as error:  # the runtime's exceptions have no common base
            failures.append(error)
            if session is None or results:
                break
        else:
            return results
    kernels = "the library's" if library else "stock"
    cause = " ".join(str(failures[-1]).split())
    remedies = ["If its inputs follow other conventions, give them with --feeds."] * bool(session)
    if not library and any(op in cause for op in ops()):
        remedies.append("If it needs the library, add --library both.")
    problem = f"{path} does not run on {kernels} {device} kernels: {cause}"
    raise OrtgdnError(f"{problem}\n{' '.join(remedies)}".rstrip())
