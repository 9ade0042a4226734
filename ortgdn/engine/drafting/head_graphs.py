"""Loading a head's graphs beside the target's, with the weights that they share held once."""

import re
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx_ir as ir

from ortgdn import modelfile
from ortgdn.engine.drafting.heads import DFlash, Head, Mtp
from ortgdn.engine.execution.device import Backend, Memory, Tensor
from ortgdn.engine.execution.session import Session
from ortgdn.errors import OrtgdnError
from ortgdn.folder import BLOCK_TOKENS, CACHE_NAME, HEAD_FILES, LAYER_OUTPUT, ModelFolder
from ortgdn.fusions.packing.spec import Form, PoolSpec
from ortgdn.fusions.pipeline import product_passes
from ortgdn.graph.builder import dims_of, dtype_of
from ortgdn.graph.editing import weight_to_input

_REMEDIES = {
    "mtp": "export a checkpoint that has an MTP head, without --no-mtp",
    "dflash": "export the model again with --drafter",
}


class HeadGraphs:
    def __init__(self, folder: ModelFolder, kind: str, target: ir.Model, device: Backend) -> None:
        """`target` is the decoder as its file has it."""
        self._kind, self._device, self._models = kind, device, []
        held = {name: value.const_value for name, value in target.graph.initializers.items()}
        self._borrowed: set[str] = set()
        for name in HEAD_FILES[kind]:
            if not (folder.path / name).exists():
                raise OrtgdnError(f"{folder.path} has no {name}: {_REMEDIES[kind]}")
            model = modelfile.load(folder.path / name)
            for value in [value for value in model.graph.inputs if value.name in held]:
                tensor = held[str(value.name)]
                if tensor is None or (tensor.dtype, tensor.shape) != (value.dtype, value.shape):
                    raise OrtgdnError(
                        f"{name} belongs to another {folder.model.name}: {_REMEDIES[kind]}"
                    )
                model.graph.inputs.remove(value)
                value.const_value = tensor
                model.graph.register_initializer(value)
                self._borrowed.add(str(value.name))
            held |= {name: value.const_value for name, value in model.graph.initializers.items()}
            for step in product_passes(device.name):
                step(model)
            self._models.append(model)
        self.taps = [str(value.name) for value in self._inputs(LAYER_OUTPUT)]
        self._weights: dict[str, Tensor] = {}
        self._memory: list[Memory] = []

    def pools(self, block_size: int) -> Iterator[PoolSpec]:
        for value in self._inputs(CACHE_NAME):
            _, heads, _, size = dims_of(value)
            assert isinstance(heads, int) and isinstance(size, int)  # noqa: PT018
            names = [str(value.name), f"{value.name}'"]
            yield PoolSpec("blocks", names, dtype_of(value), (heads, block_size, size))

    def session(
        self, model: ir.Model, threads: int | None, on_host: Collection[str] = ()
    ) -> Session:
        """On the CPU, sessions share the pages of a file. Elsewhere the weights become inputs."""
        graph = model.graph
        for name in (
            self._borrowed & graph.initializers.keys() if self._device.name != "cpu" else ()
        ):
            tensor = graph.initializers[name].const_value
            if isinstance(tensor, ir.ExternalTensor):
                self._weights[name] = self._weights.get(name) or self._upload(tensor)
                weight_to_input(graph, name)
        session = Session(model, self._device, threads, on_host)
        session.bind(self._weights, keep=self._memory)
        return session

    def head(self, taps: Mapping[str, Form], threads: int | None) -> Head:
        sessions = [self.session(model, threads) for model in self._models]
        if self._kind == "mtp":
            return Mtp(sessions, taps)
        return DFlash(sessions, taps, int(self._models[-1].metadata_props[BLOCK_TOKENS]))

    def _inputs(self, name: str) -> Iterator[ir.Value]:
        pattern = re.compile(re.escape(name).replace("%d", r"\d+"))
        return (
            value for value in self._models[0].graph.inputs if pattern.fullmatch(str(value.name))
        )

    def _upload(self, tensor: ir.ExternalTensor) -> Tensor:
        data = np.memmap(tensor.path, np.uint8, "r", tensor.offset or 0, (tensor.nbytes,))
        self._memory.append(memory := self._device.zeros(tensor.nbytes))
        self._device.copy(memory.address, data.ctypes.data, tensor.nbytes)
        self._device.wait()
        return Tensor(tensor.dtype, tensor.shape.numpy(), memory.address)
