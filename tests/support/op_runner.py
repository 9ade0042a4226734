"""Running a case in ONNX Runtime, on buffers that expose stray and missing writes."""

import functools
import os
from dataclasses import dataclass
from unittest import mock

import numpy as np
import onnxruntime as ort
import pytest
from onnx import helper
from onnxruntime.capi import onnxruntime_pybind11_state as errors

from ortgdn import runtime, schemas
from ortgdn.library import STOCK_OPS_RUNTIME, runtime_version

REFUSAL = (
    errors.Fail,
    errors.InvalidArgument,
    errors.InvalidGraph,
    errors.RuntimeException,
    RuntimeError,
)
needs_stock_ops = pytest.mark.skipif(
    runtime_version() < STOCK_OPS_RUNTIME,
    reason="the stock ops need ONNX Runtime 1.32",
)
POISON = 0xFF  # a NaN in every float type


class Buffer:
    """A tensor in a device's memory, between two bands of `guard` poisoned bytes."""

    def __init__(self, array, device, guard=0):
        self.shape, self.dtype, self.device, self._guard = array.shape, array.dtype, device, guard
        self._host = self._image(array)  # on the CPU, the very memory
        self._value = ort.OrtValue.ortvalue_from_numpy(self._host, device, 0)
        self.pointer = self._value.data_ptr() + guard

    def write(self, array):
        self._value.update_inplace(self._image(array))

    def read(self):
        size = int(np.prod(self.shape)) * self.dtype.itemsize
        before, data, after = np.split(self._value.numpy(), [self._guard, self._guard + size])
        assert (before == POISON).all(), "a kernel wrote before the start of a tensor"
        assert (after == POISON).all(), "a kernel wrote past the end of a tensor"
        return data.copy().view(self.dtype).reshape(self.shape)

    def bind(self, method, name, byte_offset=0):
        element = helper.np_dtype_to_tensor_dtype(self.dtype)
        method(name, self.device, 0, element, self.shape, self.pointer + byte_offset)

    def _image(self, array):
        image = np.full(max(array.nbytes + 2 * self._guard, 1), POISON, np.uint8)
        image[self._guard :][: array.nbytes] = np.frombuffer(array.tobytes(), np.uint8)
        return image


class Execution:
    """A case bound to buffers, which can run again and again.

    Only written tensors have guard bands, so that a sanitizer sees reads outside the others.
    """

    GUARD = 512

    def __init__(self, session, device, case):
        self.session, self.device, self.case = session, device, case
        self.binding = session.io_binding()
        self.inputs, self.outputs = {}, {}
        on_host = {port.name for port in schemas.ops()[case.op].inputs if port.on_host}
        for name, array in case.inputs.items():
            guard = self.GUARD if name in case.past_of.values() else 0
            self.inputs[name] = Buffer(array, "cpu" if name in on_host else device, guard)
            self.inputs[name].bind(self.binding.bind_input, name)

    def bind_outputs(self, shapes, in_place=False):
        for name, dtype in self.case.output_types.items():
            if in_place and name in self.case.past_of:
                self.outputs[name] = self.inputs[self.case.past_of[name]]
            else:
                unwritten = np.full(shapes[name], -7 if dtype == np.int32 else np.nan, dtype)
                self.outputs[name] = Buffer(unwritten, self.device, self.GUARD)
            self.outputs[name].bind(self.binding.bind_output, name)
        return self

    def launch(self):
        self.binding.synchronize_inputs()
        self.session.run_with_iobinding(self.binding)
        self.binding.synchronize_outputs()

    def run(self):
        self.launch()
        return {name: buffer.read() for name, buffer in self.outputs.items()}


@dataclass(frozen=True)
class Runner:
    """Where and how cases run. The last two fields are tuples of name and value pairs."""

    device: str
    library: bool = True
    threads: int = 2
    environment: tuple[tuple[str, str], ...] = ()
    cuda_options: tuple[tuple[str, str], ...] = ()

    def new_session(self, model):
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = self.threads
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if self.device == "cuda":
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        with mock.patch.dict(os.environ, self.environment):
            return runtime.create_session(
                model,
                self.device,
                library=self.library,
                options=options,
                cuda_options=dict(self.cuda_options),
            )

    def session(self, case):
        """A session for the case, shared with recent ones that differ only in shapes or values."""
        return _shared_session(self, case.model().SerializeToString())

    def bind(self, case, *, in_place=False, shapes=None, session=None):
        """`shapes` gives those of the outputs, for a case that the reference cannot compute."""
        execution = Execution(session or self.session(case), self.device, case)
        return execution.bind_outputs(shapes or case.shapes, in_place)

    def run(self, case, **options):
        return self.bind(case, **options).run()

    def check(self, case, **options):
        """Run the case, compare it with the reference, and return its outputs."""
        outputs = self.run(case, **options)
        case.assert_matches(outputs)
        return outputs

    def check_all(self, cases, **options):
        """As `check`, going on past a mismatch so that the failure lists them all."""
        report = "".join(case.report(self.run(case, **options)) for case in cases)
        assert not report, report

    def launch_unbound(self, case):
        """Run a case that may be invalid, on outputs that ONNX Runtime allocates."""
        execution = Execution(self.session(case), self.device, case)
        for name in case.output_types:
            execution.binding.bind_output(name, self.device)
        execution.launch()

    def check_wild(self, case, message, **options):
        """Indices out of range are refused on the CPU. CUDA must keep off the guard bands."""
        if self.device == "cuda":
            self.run(case, **options)
            return
        with pytest.raises(REFUSAL, match=message):
            self.launch_unbound(case)


_shared_session = functools.lru_cache(maxsize=4)(Runner.new_session)

CPU, CUDA = Runner("cpu"), Runner("cuda")
PORTABLE_CUDA = Runner("cuda", environment=(("ORTGDN_CUDA_PATH", "sm80"),))


def capturing(case, **options):
    """An execution in a session of its own, whose runs replay a CUDA graph."""
    runner = Runner("cuda", cuda_options=(("enable_cuda_graph", "1"),))
    session = runner.new_session(case.model().SerializeToString())
    return CUDA.bind(case, session=session, **options)
