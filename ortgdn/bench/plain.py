"""Any decoder's own graph, run step by step without the engine, so it needs no library."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

from ortgdn import modelfile
from ortgdn.bench.timing import Step
from ortgdn.engine.execution.session import options_for_turns
from ortgdn.errors import OrtgdnError
from ortgdn.folder import GENAI_CONFIG, ModelFolder
from ortgdn.fusions.folders import find_decoder
from ortgdn.graph.flow import static_dims
from ortgdn.reference.elementwise import Array
from ortgdn.runtime import Device, create_session, failing_as
from ortgdn.verify.feeds import HEAD_SIZES, Driver, Feed
from ortgdn.verify.running import takes_library, to_array, to_value


class DeviceDecoder:
    """One sequence, whose states stay on the device. Nothing is replayed as a CUDA graph.

    `source` is a model file or its folder.
    """

    def __init__(
        self, source: Path, device: Device, *, library: bool, threads: int | None = None
    ) -> None:
        self._path, self._device = find_decoder(source), device
        self._graph = modelfile.load(self._path).graph
        library &= takes_library(self._graph)
        with failing_as(f"{self._path} does not load"):
            self._session = create_session(
                self._path, device, library=library, options=options_for_turns(threads)
            )
        self._outputs = [output.name for output in self._session.get_outputs()]
        self.context_length = sys.maxsize
        if self._path.with_name(GENAI_CONFIG).exists():
            folder = ModelFolder.open(self._path)
            self.context_length, self._head_size = folder.context_length, folder.head_size
        else:
            self._find_head_size()
        self.restart()

    @property
    def has_state(self) -> bool:
        return self._driver.has_state

    @property
    def fixed_length(self) -> int | None:
        """The tokens of every step, if the graph's shapes are static."""
        inputs = (v for v in self._graph.inputs if v.name in ("input_ids", "inputs_embeds"))
        lengths = (dim for value in inputs for dim in (static_dims(value) or [])[1:2])
        return next((dim for dim in lengths if isinstance(dim, int)), None)

    def restart(self) -> None:
        self._driver = Driver(self._graph, 1, self._head_size)
        self._states: dict[str, ort.OrtValue] = {}

    def prepare(self, length: int, given: Feed | None = None) -> Step:
        """The next step, which may run any number of times. Inputs not `given` are made up."""
        carried = {name: np.empty(0) for name in self._states}
        feed = self._driver.feed(0, length, carried | (given or {}))
        inputs = {name: self._states.get(name) or to_value(array) for name, array in feed.items()}
        self._binding = binding = self._session.io_binding()
        for name, value in inputs.items():
            binding.bind_ortvalue_input(name, value)
        for name in self._outputs:
            binding.bind_output(name, "cpu" if given and name == "logits" else self._device)

        def step(_keep_inputs: object = inputs) -> None:
            with failing_as(f"{self._path} does not run"):
                self._session.run_with_iobinding(binding)

        return step

    def carry(self) -> dict[str, ort.OrtValue]:
        """Keep the states of the step that was prepared last and has run. Gives all its outputs."""
        outputs = dict(zip(self._outputs, self._binding.get_outputs(), strict=True))
        self._states = {past: outputs[name] for past, name in self._driver.present_of.items()}
        return outputs

    def advance(self, tokens: Sequence[int]) -> Array:
        """Float logits `[tokens or fewer, vocabulary]`."""
        self.prepare(len(tokens), {"input_ids": np.array([tokens])})()
        logits: Array = to_array(self.carry()["logits"])[0]
        return logits.astype(np.float32)

    def _find_head_size(self) -> None:
        """A graph may leave that of its attention cache open."""
        for size in HEAD_SIZES:
            self._head_size = size
            self.restart()
            try:
                self.prepare(2)()
                return
            except OrtgdnError as error:
                failure = error
        raise failure
