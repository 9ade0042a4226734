"""Turning workloads into steps that can be repeated."""

import functools
from collections.abc import Callable
from math import prod

import numpy as np
import onnx
from onnx import helper

from ortgdn.arrays import Array
from ortgdn.bench.timing import Step
from ortgdn.bench.workloads import Tensor, Workload
from ortgdn.engine.execution.device import Memory as DeviceMemory
from ortgdn.engine.execution.device import open_device
from ortgdn.runtime import Device, create_session, options_for_turns
from ortgdn.schemas import CONTRIB_DOMAIN, DOMAIN


@functools.cache
def _noise(like: Tensor) -> Array:
    values = np.random.default_rng(0).normal(like.mean, like.spread, 1_000_003)
    return values.astype(like.dtype.numpy())


def _values(tensor: Tensor, seed: int) -> Array:
    """The tensor's first values. Those of a large one repeat."""
    noise = _noise(Tensor((), tensor.dtype, tensor.mean, tensor.spread))
    return noise[seed * 7919 % (len(noise) // 2) :][: prod(tensor.shape)]


class Memory:
    """Tensors on one device. Workloads timed together share those of equal name and form."""

    def __init__(self, device: Device) -> None:
        self.device, self._device = device, open_device(device)
        self._buffers: dict[tuple[str, Tensor], DeviceMemory] = {}

    def bind(self, method: Callable[..., None], name: str, buffer: str, tensor: Tensor) -> None:
        if (buffer, tensor) not in self._buffers:
            self._buffers[buffer, tensor] = self._filled(tensor)
        address = self._buffers[buffer, tensor].address
        method(name, self.device, 0, int(tensor.dtype), tensor.shape, address)

    def _filled(self, tensor: Tensor) -> DeviceMemory:
        """A run of noise is uploaded, and then doubled on the device."""
        memory, noise = self._device.zeros(tensor.bytes), _values(tensor, len(self._buffers))
        self._device.copy(memory.address, noise.ctypes.data, done := noise.nbytes)
        while done < tensor.bytes:
            self._device.copy(memory.address + done, memory.address, min(done, tensor.bytes - done))
            done *= 2
        self._device.wait()
        return memory


def layered_model(work: Workload, layers: int) -> bytes:
    """Each name gets the suffix `.<layer>`."""
    graph = helper.make_graph([], "bench", [], [])
    for layer in range(layers):
        for node in work.nodes:
            if layer and node.output[0] in work.shared:
                continue
            copy = graph.node.add()
            copy.CopyFrom(node)
            for names in (copy.input, copy.output):
                names[:] = [work.name_in(layer, name) for name in names]
        for ports, tensors in ((graph.input, work.inputs), (graph.output, work.outputs)):
            ports.extend(
                helper.make_tensor_value_info(f"{name}.{layer}", tensor.dtype, tensor.shape)
                for name, tensor in tensors.items()
                if not (layer and name in work.shared)
            )
        for name, tensor in work.weights.items():
            data = np.resize(_values(tensor, len(graph.initializer)), tensor.shape).tobytes()
            graph.initializer.append(
                helper.make_tensor(f"{name}.{layer}", tensor.dtype, tensor.shape, data, raw=True)
            )
    versions = {"": 21, CONTRIB_DOMAIN: 1} | ({DOMAIN: 1} if work.library else {})
    opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
    model: onnx.ModelProto = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return bytes(model.SerializeToString())


def session_step(work: Workload, layers: int, memory: Memory, threads: int = 0) -> Step:
    """Independent copies of the workload, so that none finds its tensors in a cache.

    On CUDA they replay as one graph. The step runs them `work.period` times.
    """
    session = create_session(
        layered_model(work, layers),
        memory.device,
        library=work.library,
        options=options_for_turns(threads),
        cuda_options={"enable_cuda_graph": "1"},
    )
    binding = session.io_binding()
    for layer in range(layers):
        for method, tensors in (
            (binding.bind_input, work.inputs),
            (binding.bind_output, work.outputs),
        ):
            for name, tensor in tensors.items():
                buffer = work.name_in(layer, work.in_place.get(name, name))
                memory.bind(method, work.name_in(layer, name), buffer, tensor)

    def step(_keep_tensors: object = memory) -> None:
        for _ in range(work.period):
            session.run_with_iobinding(binding)

    return step
