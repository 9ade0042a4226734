"""Tensors that stay on a device, and runs of a session that are bound to them."""

import dataclasses
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt
import onnx_ir as ir
import onnxruntime as ort
from onnxruntime.capi import _pybind_state

from ortgdn.errors import OrtgdnError
from ortgdn.runtime import Device, create_session

Array = npt.NDArray[Any]
_ALIGNMENT = 64
_RUNTIME_ERRORS = (
    RuntimeError,
    _pybind_state.Fail,
    _pybind_state.InvalidArgument,
    _pybind_state.InvalidGraph,
    _pybind_state.NotImplemented,
    _pybind_state.RuntimeException,
)


@dataclass(frozen=True)
class Buffer:
    """A contiguous tensor. It is stored as bytes, because the runtime's NumPy bridge lacks bf16."""

    device: Device
    dtype: ir.DataType
    shape: tuple[int, ...]
    storage: ort.OrtValue
    offset: int = 0

    @classmethod
    def empty(cls, device: Device, dtype: ir.DataType, shape: Sequence[int]) -> "Buffer":
        size = math.prod(shape) * int(dtype.itemsize)
        storage = ort.OrtValue.ortvalue_from_shape_and_type([size], np.uint8, device, 0)
        return cls(device, dtype, tuple(shape), storage)

    @classmethod
    def zeros(cls, device: Device, dtype: ir.DataType, shape: Sequence[int]) -> "Buffer":
        """On the CPU, pages that are never written take no memory."""
        size = math.prod(shape) * int(dtype.itemsize)
        try:
            storage = ort.OrtValue.ortvalue_from_numpy(
                np.zeros(size + _ALIGNMENT, np.uint8), device, 0
            )
        except (MemoryError, *_RUNTIME_ERRORS) as error:
            raise OrtgdnError(
                f"no room on {device} for {size / 1e9:.1f} GB more of state: "
                "use fewer lanes or fewer new tokens"
            ) from error
        return cls(device, dtype, tuple(shape), storage, -storage.data_ptr() % _ALIGNMENT)

    def rows(self, start: int, stop: int) -> "Buffer":
        """A view of part of the first axis."""
        row_bytes = math.prod(self.shape[1:]) * int(self.dtype.itemsize)
        shape = (stop - start, *self.shape[1:])
        return dataclasses.replace(self, shape=shape, offset=self.offset + start * row_bytes)

    def description(self) -> tuple[str, int, int, tuple[int, ...], int]:
        """Device, device number, type, shape and address, as an IO binding takes them."""
        return self.device, 0, int(self.dtype), self.shape, self.storage.data_ptr() + self.offset

    def write(self, values: Array) -> None:
        """Overwrite a buffer that `empty` made, which keeps its address."""
        self.storage.update_inplace(values.astype(self.dtype.numpy()).ravel().view(np.uint8))

    def read(self) -> Array:
        data = self.storage.numpy()
        values = np.frombuffer(data, self.dtype.numpy(), math.prod(self.shape), self.offset)
        return values.reshape(self.shape).copy()


@dataclass(frozen=True, kw_only=True)
class Execution:
    """How a session runs."""

    library: bool = True
    cuda_graphs: bool = True
    threads: int = 0
    """0 is one for each core."""
    pack_weights: bool = True
    """Packing makes the CPU's products faster, and loading much slower."""


class Session:
    """An inference session that can replay calls as CUDA graphs."""

    def __init__(self, model: str | bytes, device: Device, execution: Execution) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = execution.threads
        options.add_session_config_entry(
            "session.disable_prepacking", str(int(not execution.pack_weights))
        )
        # Several sessions take turns, so one's idle threads must not spin on the next one's cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.replays = execution.cuda_graphs and device == "cuda"
        cuda_options = {"enable_cuda_graph": str(int(self.replays))}
        try:
            self.runtime = create_session(
                model, device, library=execution.library, options=options, cuda_options=cuda_options
            )
        except _RUNTIME_ERRORS as error:
            raise OrtgdnError(f"ONNX Runtime cannot load the model: {error}") from error
        self.graph_ids = itertools.count(1)


class Call:
    """A session bound to fixed buffers.

    If `repeated` and the session replays, the first run records a CUDA graph. Recording runs the
    model several times, so that run must be given inputs that change no state.
    """

    def __init__(
        self,
        session: Session,
        inputs: Mapping[str, Buffer],
        outputs: Mapping[str, Buffer],
        *,
        repeated: bool,
    ) -> None:
        self.inputs, self.outputs = dict(inputs), outputs
        self.replays = repeated and session.replays
        self._session = session.runtime
        self._binding = session.runtime.io_binding()
        for name, buffer in inputs.items():
            self.rebind(name, buffer)
        for name, buffer in outputs.items():
            self._binding.bind_output(name, *buffer.description())
        self._options = ort.RunOptions()
        graph_id = next(session.graph_ids) if self.replays else -1
        self._options.add_run_config_entry("gpu_graph_id", str(graph_id))

    def rebind(self, name: str, buffer: Buffer) -> None:
        """Replace an input. A recorded graph would not notice."""
        self.inputs[name] = buffer
        self._binding.bind_input(name, *buffer.description())

    def run(self) -> None:
        try:
            self._session.run_with_iobinding(self._binding, self._options)
        except _RUNTIME_ERRORS as error:
            raise OrtgdnError(f"ONNX Runtime cannot run the model: {error}") from error
