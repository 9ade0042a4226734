"""Running one model through its steps."""

import ctypes
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ortgdn.errors import OrtgdnError
from ortgdn.runtime import Device, create_session
from ortgdn.schemas import CONTRIB_DOMAIN, DOMAIN, ops
from ortgdn.verify.feeds import HEAD_SIZES, Driver, Feed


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


def drive(
    path: Path,
    graph: ir.Graph,
    steps: list[tuple[int, Feed]],
    batch: int,
    device: Device,
    library: bool,
) -> list[Feed]:
    """The outputs of each step, which is a length and the inputs that are given for it."""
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
