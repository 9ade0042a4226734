"""Weights that stay in their files on every device, and that a step reads while it runs."""

import weakref
from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir

from ortgdn.engine.execution.device import Backend, Tensor
from ortgdn.graph.editing import weight_to_input
from ortgdn.modelfile.in_use import QueuedReads, open_weights


class HostWeights:
    """Makes them inputs of `model`, so that the runtime has no say in where they lie."""

    def __init__(self, model: ir.Model, names: Collection[str], device: Backend) -> None:
        graph = model.graph
        stored = {
            name: tensor
            for name in names
            if isinstance(tensor := graph.initializers[name].const_value, ir.ExternalTensor)
        }
        self.guard = QueuedReads({Path(tensor.path) for tensor in stored.values()}, device.wait)
        self.tensors: dict[str, Tensor] = {}
        maps = []
        for name, tensor in stored.items():
            with self.guard.queuing(), open_weights(tensor.path) as stream:
                data = np.memmap(stream, np.uint8, "r", tensor.offset or 0, (tensor.nbytes,))
            maps.append(data)
            self.tensors[name] = Tensor(tensor.dtype, tensor.shape.numpy(), data.ctypes.data)
            weight_to_input(graph, name)
        if maps:  # a step that was never collected may still be reading
            weakref.finalize(self, lambda _: device.wait(), maps)
