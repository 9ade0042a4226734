"""A folder's own graph, run step by step without the engine, so it needs no library."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ortgdn import modelfile
from ortgdn.folder import ModelFolder
from ortgdn.runtime import Device, create_session
from ortgdn.verify.feeds import Driver


class PlainDecoder:
    """One sequence, whose states stay on the device. Nothing is replayed as a CUDA graph."""

    def __init__(self, folder: ModelFolder, device: Device, *, library: bool) -> None:
        self._graph, self._head_size = modelfile.load(folder.model).graph, folder.head_size
        self._session = create_session(folder.model, device, library=library)
        self._device = device
        self.restart()

    def restart(self) -> None:
        self._driver = Driver(self._graph, 1, self._head_size)
        self._states: dict[str, ort.OrtValue] = {}

    def advance(self, tokens: Sequence[int]) -> ort.OrtValue:
        """Returns the logits, which stay on the device."""
        given = {name: np.empty(0) for name in self._states} | {"input_ids": np.array([tokens])}
        feed = self._driver.feed(0, len(tokens), given)
        binding = self._session.io_binding()
        for name, array in feed.items():
            binding.bind_ortvalue_input(
                name,
                self._states.get(name)
                or ort.OrtValue.ortvalue_from_numpy_with_onnx_type(
                    array, int(ir.DataType.from_numpy(array.dtype))
                ),
            )
        names = ["logits", *self._driver.present_of.values()]
        for name in names:
            binding.bind_output(name, self._device)
        self._session.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        self._states = dict(zip(self._driver.present_of, presents, strict=True))
        return logits
