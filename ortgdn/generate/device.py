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

from ortgdn.runtime import Device, create_session

Array = npt.NDArray[Any]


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
        data = np.zeros(math.prod(shape) * int(dtype.itemsize), np.uint8)
        return cls(device, dtype, tuple(shape), ort.OrtValue.ortvalue_from_numpy(data, device, 0))

    def rows(self, start: int, stop: int) -> "Buffer":
        """A view of part of the first axis."""
        row_bytes = math.prod(self.shape[1:]) * int(self.dtype.itemsize)
        shape = (stop - start, *self.shape[1:])
        return dataclasses.replace(self, shape=shape, offset=self.offset + start * row_bytes)

    def description(self) -> tuple[str, int, int, tuple[int, ...], int]:
        """Device, device number, type, shape and address, as an IO binding takes them."""
        return self.device, 0, int(self.dtype), self.shape, self.storage.data_ptr() + self.offset

    def write(self, values: Array) -> None:
        """Overwrite the whole storage, which keeps its address."""
        self.storage.update_inplace(values.astype(self.dtype.numpy()).ravel().view(np.uint8))

    def read(self) -> Array:
        data = self.storage.numpy()
        values = np.frombuffer(data, self.dtype.numpy(), math.prod(self.shape), self.offset)
        return values.reshape(self.shape).copy()


class Session:
    """An inference session that can replay calls as CUDA graphs."""

    def __init__(
        self,
        model: str | bytes,
        device: Device,
        *,
        library: bool,
        cuda_graphs: bool,
        threads: int = 0,
    ) -> None:
        options = ort.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        # Several sessions take turns, so one's idle threads must not spin on the next one's cores.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        self.replays = cuda_graphs and device == "cuda"
        cuda_options = {"enable_cuda_graph": str(int(self.replays))}
        self.runtime = create_session(
            model, device, library=library, options=options, cuda_options=cuda_options
        )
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
        self._session.run_with_iobinding(self._binding, self._options)
