"""An inference session on a graph that exists only in memory, bound to the engine's tensors."""

import ctypes
import sys
from collections.abc import Collection, Mapping

import onnx_ir as ir
import onnxruntime as ort

from ortgdn.engine.execution.device import Backend, Tensor
from ortgdn.engine.execution.host_weights import HostWeights
from ortgdn.engine.execution.weight_files import lend_rewritten, place_weights
from ortgdn.modelfile.in_use import WeightsInUse
from ortgdn.runtime import create_session, failing_as, options_for_turns, spare_memory
from ortgdn.scratch import temporary_folder


class Session:
    """`run` only queues work: the device's `wait` finishes it."""

    def __init__(
        self, model: ir.Model, device: Backend, threads: int | None, on_host: Collection[str] = ()
    ) -> None:
        """The weights that `on_host` names stay in their files. See `host_weights.guard`."""
        options = options_for_turns(threads)
        spare_memory(options, device.name)
        if device.name == "cuda":
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        self._weights = WeightsInUse()
        with (
            self._weights.loading(model, mapped=device.name == "cpu"),
            temporary_folder() as scratch,
        ):
            self.host_weights = HostWeights(model, on_host, device)
            lent = lend_rewritten(model, options) if sys.platform == "win32" else {}
            options.add_session_config_entry(
                "session.model_external_initializers_file_folder_path",
                place_weights(model, scratch, lent),
            )
            serialized = ir.to_proto(model).SerializeToString()
            with failing_as("ONNX Runtime cannot load the model"):
                self._session = create_session(
                    serialized, device.name, options=options, cuda_options=device.provider_options()
                )
        self._binding = self._session.io_binding()
        self._binders = {
            **{value.name: self._binding.bind_input for value in model.graph.inputs},
            **{value.name: self._binding.bind_output for value in model.graph.outputs},
        }
        for name, tensor in self.host_weights.tensors.items():
            self._binders.pop(name)(name, "cpu", 0, int(tensor.dtype), tensor.shape, tensor.address)
        self._bound: dict[str, Tensor] = {}
        self._options = ort.RunOptions()
        self._options.add_run_config_entry("disable_synchronize_execution_providers", "1")
        self._hints = {
            "max_length": (ctypes.c_int32 * 1)(),
            "short_requests": (ctypes.c_int32 * 2)(),
        }
        for name, hint in self._hints.items():
            if bind := self._binders.get(name):
                bind(name, "cpu", 0, int(ir.DataType.INT32), [len(hint)], ctypes.addressof(hint))
        self._device = device  # set last, so that its stream outlives the session
        self._kept: list[object] = []

    def bind(self, tensors: Mapping[str, Tensor], *, keep: object = None) -> None:
        """A binding lasts until it is replaced, and `keep` as long as the session. Names that the
        graph lacks are passed over."""
        place = self._device.name
        if keep is not None:
            self._kept.append(keep)
        for name, tensor in tensors.items():
            if name in self._binders and self._bound.get(name) != tensor:
                self._bound.pop(name, None)
                self._binders[name](name, place, 0, int(tensor.dtype), tensor.shape, tensor.address)
                self._bound[name] = tensor

    def takes(self, name: str) -> bool:
        return name in self._binders

    def run(self, max_length: int, short_requests: tuple[int, int] = (0, 0)) -> None:
        self._hints["max_length"][0] = max_length
        self._hints["short_requests"][:] = [*short_requests]
        with self._weights.unchanged(), failing_as("ONNX Runtime cannot run the model"):
            self._session.run_with_iobinding(self._binding, self._options)
