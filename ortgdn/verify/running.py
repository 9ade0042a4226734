"""Running one model through its steps."""

import ctypes
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ortgdn.errors import OrtgdnError
from ortgdn.reference.elementwise import Array
from ortgdn.runtime import Device, RuntimeFailure, create_session, failing_as
from ortgdn.schemas import CONTRIB_DOMAIN, DOMAIN, ops
from ortgdn.verify.feeds import HEAD_SIZES, Driver, Feed


def to_value(array: Array) -> ort.OrtValue:
    """Unlike ONNX Runtime's plain conversions, this and `to_array` take bfloat16."""
    element = int(ir.DataType.from_numpy(array.dtype))
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element)


def to_array(value: ort.OrtValue) -> Array:
    """A copy of a value that is on the CPU."""
    array = np.empty(value.shape(), ir.DataType(value.element_type()).numpy())
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def takes_library(graph: ir.Graph) -> bool:
    """A model that imports neither domain has no use for the library, and may not load with it."""
    return not graph.opset_imports.keys().isdisjoint({CONTRIB_DOMAIN, DOMAIN})


def run(session: ort.InferenceSession, feed: Feed) -> Feed:
    """`session.run` for every output, also where tensors are bfloat16."""
    inputs = {name: to_value(array) for name, array in feed.items()}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, map(to_array, session.run_with_ort_values(names, inputs)), strict=True))


def drive(
    path: Path,
    graph: ir.Graph,
    steps: list[tuple[int, Feed]],
    batch: int,
    device: Device,
    library: bool,
) -> list[Feed]:
    """The outputs of each step, which is a length and the inputs that are given for it."""
    library &= takes_library(graph)
    kernels = "the library's" if library else "stock"
    session, failures = None, []
    for head_size in HEAD_SIZES:
        driver, results = Driver(graph, batch, head_size), []
        try:
            with failing_as(f"{path} does not run on {kernels} {device} kernels"):
                session = session or create_session(path, device, library=library)
                for step, (length, given) in enumerate(steps):
                    results.append(run(session, driver.feed(step, length, given)))
                    driver.carry(results[-1])
        except RuntimeFailure as error:
            failures.append(error)
            if session is None or results:
                break
        else:
            return results
    remedies = ["If its inputs follow other conventions, give them with --feeds."] * bool(session)
    if not library and any(op in str(failures[-1].__cause__) for op in ops()):
        remedies.append("If it needs the library, add --library both.")
    raise OrtgdnError(f"{failures[-1]}\n{' '.join(remedies)}".rstrip())
