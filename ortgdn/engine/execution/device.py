"""The engine's memory, and the order of work on it: at once on the CPU, a stream on CUDA."""

import ctypes
import functools
import mmap
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Protocol

import onnx_ir as ir

from ortgdn.engine.execution import cudart
from ortgdn.errors import OrtgdnError
from ortgdn.library import is_replayable
from ortgdn.modelfile.in_use import room_beside_weights
from ortgdn.runtime import Device, require_cuda

Work = Callable[[], None]


@dataclass(frozen=True)
class Tensor:
    """A contiguous tensor somewhere in a device's memory."""

    dtype: ir.DataType
    shape: Sequence[int]
    address: int

    def part(self, start: int, count: int) -> "Tensor":
        """A run of elements, which may lie past its end."""
        return Tensor(self.dtype, (count,), self.address + start * int(self.dtype.itemsize))


class Memory:
    """Bytes that are freed with this object."""

    def __init__(self, address: int, free: Callable[[], object]) -> None:
        self.address = address
        weakref.finalize(self, free).atexit = False


class Event:
    """A point in a device's work. The CPU has passed it as soon as it is set."""

    def set(self) -> None:
        """After all that is queued now."""

    def wait(self) -> None:
        """Until the work before it is done."""


class _CudaEvent(Event):
    _WITHOUT_TIMING = 2

    def __init__(self, stream: c_void_p) -> None:
        self._stream, self._event = stream, c_void_p()
        cudart.call("cudaEventCreateWithFlags", byref(self._event), self._WITHOUT_TIMING)
        weakref.finalize(self, cudart.library().cudaEventDestroy, self._event).atexit = False

    def set(self) -> None:
        cudart.call("cudaEventRecord", self._event, self._stream)

    def wait(self) -> None:
        cudart.call("cudaEventSynchronize", self._event)


class Backend(Protocol):
    name: Device
    queues: bool
    """Whether work runs beside the host, so that overlapping steps and `record` pay."""
    quiet: threading.Lock
    """Held to `record`, and by a session that loads or runs on another thread. The runtime may
    then wait for the whole device, which would break a recording and that session too."""

    def provider_options(self) -> dict[str, str]: ...

    def free_bytes(self) -> int: ...

    def zeros(self, size: int) -> Memory: ...

    def host_memory(self, size: int) -> Memory:
        """Memory that the host can use, and that `copy` reaches without waiting."""

    def event(self) -> Event: ...

    def copy(self, to: int, source: int, size: int, count: int = 1, pitch: int = 0) -> None:
        """`count` runs of `size` bytes that lie `pitch` apart."""

    def wait(self) -> None:
        """Until all that was queued is done."""

    def record(self, work: Work) -> Work | None:
        """A quick way to queue the same work again, on the same addresses, if there is one."""


class Cpu(Backend):
    name = "cpu"
    queues = False

    def __init__(self) -> None:
        self.quiet = threading.Lock()

    def provider_options(self) -> dict[str, str]:
        return {}

    def free_bytes(self) -> int:
        return room_beside_weights()

    def zeros(self, size: int) -> Memory:
        """Pages that are never written take no memory."""
        # Windows shares none unasked, and would charge twice for pages that it may have to copy.
        private = mmap.ACCESS_WRITE if sys.platform == "win32" else mmap.ACCESS_COPY
        try:
            pages = mmap.mmap(-1, size, access=private)
        except OSError as error:
            raise _no_room(self.name, size) from error
        return Memory(ctypes.addressof(ctypes.c_char.from_buffer(pages)), pages.close)

    def host_memory(self, size: int) -> Memory:
        return self.zeros(size)

    def event(self) -> Event:
        return Event()

    def copy(self, to: int, source: int, size: int, count: int = 1, pitch: int = 0) -> None:
        for run in range(count if to != source else 0):
            ctypes.memmove(to + run * pitch, source + run * pitch, size)

    def wait(self) -> None:
        """Nothing is queued."""

    def record(self, work: Work) -> Work | None:
        return None


class Cuda(Backend):
    """The sessions run on this object's stream, so one CUDA graph can hold several, and any thread
    can replay it. The provider's own graphs allow neither."""

    name = "cuda"
    queues = True
    _BY_ADDRESS, _NON_BLOCKING, _RELAXED = 4, 1, 2
    _CALLBACK_NODE = 3
    _LARGEST_PITCH = 2**31 - 1
    _QUIET = threading.Lock()  # all engines have the one GPU

    def __init__(self) -> None:
        require_cuda()
        self.quiet = self._QUIET
        self._stream = stream = c_void_p()
        cudart.call("cudaStreamCreateWithFlags", byref(stream), self._NON_BLOCKING)
        weakref.finalize(self, cudart.library().cudaStreamDestroy, stream).atexit = False

    def provider_options(self) -> dict[str, str]:
        return {"has_user_compute_stream": "1", "user_compute_stream": str(self._stream.value)}

    def free_bytes(self) -> int:
        free, total = c_size_t(), c_size_t()
        cudart.call("cudaMemGetInfo", byref(free), byref(total))
        return free.value

    def zeros(self, size: int) -> Memory:
        memory = self._allocate("cudaMalloc", "cudaFree", size)
        cudart.call("cudaMemsetAsync", c_void_p(memory.address), 0, c_size_t(size), self._stream)
        return memory

    def host_memory(self, size: int) -> Memory:
        return self._allocate("cudaMallocHost", "cudaFreeHost", size)

    def event(self) -> Event:
        return _CudaEvent(self._stream)

    def copy(self, to: int, source: int, size: int, count: int = 1, pitch: int = 0) -> None:
        way = self._BY_ADDRESS, self._stream
        if count > 1 and pitch <= self._LARGEST_PITCH:
            ends = c_void_p(to), c_size_t(pitch), c_void_p(source), c_size_t(pitch)
            cudart.call("cudaMemcpy2DAsync", *ends, c_size_t(size), c_size_t(count), *way)
            return
        for run in range(count):
            start = run * pitch
            cudart.call(
                "cudaMemcpyAsync",
                c_void_p(to + start),
                c_void_p(source + start),
                c_size_t(size),
                *way,
            )

    def wait(self) -> None:
        cudart.call("cudaStreamSynchronize", self._stream)

    def record(self, work: Work) -> Work | None:
        graph, program, runtime = c_void_p(), c_void_p(), cudart.library()
        cudart.call("cudaStreamBeginCapture", self._stream, self._RELAXED)
        try:
            work()
        finally:
            ended = runtime.cudaStreamEndCapture(self._stream, byref(graph))
        cudart.check("cudaStreamEndCapture", ended)
        try:
            if not self._can_replay(graph):
                return None
            cudart.call(
                "cudaGraphInstantiateWithFlags", byref(program), graph, ctypes.c_ulonglong(0)
            )
        finally:
            runtime.cudaGraphDestroy(graph)
        replay = functools.partial(cudart.call, "cudaGraphLaunch", program, self._stream)
        weakref.finalize(replay, runtime.cudaGraphExecDestroy, program).atexit = False
        return replay

    def _can_replay(self, graph: c_void_p) -> bool:
        """Some stock kernels upload their arguments from a buffer that a callback then frees."""
        count, kind, callback = c_size_t(), c_int(), (c_void_p * 2)()  # a function and its data
        cudart.call("cudaGraphGetNodes", graph, None, byref(count))
        nodes = (c_void_p * count.value)()
        cudart.call("cudaGraphGetNodes", graph, nodes, byref(count))
        for node in nodes:
            cudart.call("cudaGraphNodeGetType", c_void_p(node), byref(kind))
            if kind.value == self._CALLBACK_NODE:
                cudart.call("cudaGraphHostNodeGetParams", c_void_p(node), callback)
                if not is_replayable(callback[0] or 0):
                    return False
        return True

    def _allocate(self, allocate: str, free: str, size: int) -> Memory:
        address, runtime = c_void_p(), cudart.library()
        if getattr(runtime, allocate)(byref(address), c_size_t(size)):
            runtime.cudaGetLastError()
            raise _no_room(self.name, size)
        return Memory(address.value or 0, functools.partial(getattr(runtime, free), address))


def open_device(name: Device) -> Backend:
    return Cuda() if name == "cuda" else Cpu()


def _no_room(device: Device, size: int) -> OrtgdnError:
    return OrtgdnError(
        f"no room on {device} for {size / 1e9:.1f} GB more: lower kv_tokens, state_slots or lanes"
    )
