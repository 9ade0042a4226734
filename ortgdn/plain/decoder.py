"""Any decoder, run step by step with each step's states fed to the next."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable, Container, Mapping
from pathlib import Path

import numpy as np
import numpy.typing as npt
import onnxruntime as ort

from ortgdn import modelfile
from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.folder import VERIFY_LOGITS, ModelFolder
from ortgdn.plain.interface import TOKEN_INPUTS, Interface, StepSizes
from ortgdn.plain.values import Feed, to_array, to_value
from ortgdn.runtime import Device, RuntimeFailure, create_session, failing_as
from ortgdn.schemas import CONTRIB_DOMAIN, DOMAIN

_HEAD_SIZES = (256, 128, 64, 32)
"""What to try for an attention cache whose head size nothing declares."""


class PlainDecoder:
    """The model in the file `path`. States stay on the device; no CUDA graph is replayed.

    `edit` gives that file's model with changed nodes, to run in its place.
    """

    def __init__(
        self,
        path: Path,
        device: Device = "cpu",
        *,
        library: bool = True,
        options: ort.SessionOptions | None = None,
        edit: Callable[[Path], bytes] | None = None,
    ) -> None:
        graph = modelfile.load(path).graph  # refuses damaged files and escaping paths
        self.interface, self._device = Interface(graph), device
        # A model that imports neither domain has no use for the library, and may not load with it.
        library &= not graph.opset_imports.keys().isdisjoint({CONTRIB_DOMAIN, DOMAIN})
        kernels = "the library's" if library else "stock"
        self._problem = f"{path} does not run on {kernels} {device} kernels"
        with failing_as(self._problem):
            model = edit(path) if edit else path
            self._session = create_session(model, device, library=library, options=options)
        self._names = [output.name for output in self._session.get_outputs()]
        self.context_length = sys.maxsize
        self._head_sizes = [*_HEAD_SIZES] if self.interface.has_open_head_size else [0]
        with contextlib.suppress(OrtgdnError):  # the file need not lie in a model folder
            folder = ModelFolder.open(path)
            self.context_length, self._head_sizes = folder.context_length, [folder.head_size]
        self.reset()

    def reset(self, batch: int = 1) -> None:
        self._batch, self._past = self.interface.fixed_batch or batch, 0
        self._states: dict[str, ort.OrtValue] = {}
        self._mask = np.zeros((self._batch, 0), np.int64)

    def step(self, ids: npt.ArrayLike, mask: npt.ArrayLike | None = None) -> Array:
        """Float logits `[B, S or fewer, vocabulary]` for the last of `ids [B, S]`.

        `mask [B, S]` tells which of them are real.
        """
        given = self.token_inputs(ids, mask)
        outputs = self.run(0, given, ("logits", VERIFY_LOGITS))
        return outputs.get(VERIFY_LOGITS, outputs["logits"]).astype(np.float32, copy=False)

    def token_inputs(self, ids: npt.ArrayLike, mask: npt.ArrayLike | None = None) -> Feed:
        """The next step's `input_ids`, and its `attention_mask` over all steps since `reset`."""
        if "input_ids" not in self.interface.inputs:
            raise OrtgdnError("the model takes no input_ids: give a text decoder")
        tokens = np.asarray(ids)
        new = np.ones_like(tokens) if mask is None else np.asarray(mask)
        self._mask = np.hstack([self._mask, new])
        return {"input_ids": tokens, "attention_mask": self._mask}

    def run(
        self, length: int, given: Mapping[str, Array], wanted: Container[str] | None = None
    ) -> Feed:
        """Take a step as `prepare` describes it. Gives the `wanted` outputs, or all."""
        wanted = self._names if wanted is None else wanted
        self.prepare(length, given, wanted)()
        return {name: to_array(value) for name, value in self.carry().items() if name in wanted}

    def made_up(self, length: int, given: Mapping[str, Array]) -> Feed:
        """The next step's inputs, apart from the states that are carried into it."""
        return self.interface.feed(self._sizes(length, given), given, without=self._states)

    def prepare(
        self, length: int, given: Mapping[str, Array] | None = None, on_host: Container[str] = ()
    ) -> Callable[[], None]:
        """The next step, which may run any number of times before `carry`.

        It has the `given` tokens, or else `length`. Inputs that are not given are made up.
        """
        given = given or {}
        self._length = self._sizes(length, given).length
        while len(self._head_sizes) > 1:
            try:
                self._bind(length, given, on_host)()
                del self._head_sizes[1:]
            except RuntimeFailure:
                del self._head_sizes[0]
        return self._bind(length, given, on_host)

    def carry(self) -> dict[str, ort.OrtValue]:
        """Keep the last step's states, unless they outgrew a static past. Gives all outputs."""
        outputs = dict(zip(self._names, self._binding.get_outputs(), strict=True))
        self._past += self._length
        for name, present in self.interface.present_of.items():
            sizes = zip(self.interface.dims(name), outputs[present].shape(), strict=False)
            if all(dim == size for dim, size in sizes if isinstance(dim, int)):
                self._states[name] = outputs[present]
            else:
                self._past = 0
        return outputs

    def _sizes(self, length: int, given: Mapping[str, Array]) -> StepSizes:
        length = self.interface.fixed_length or length
        sizes = StepSizes(self._batch, length, self._past, self._head_sizes[0])
        for name in given.keys() & set(TOKEN_INPUTS):
            batch, length = (*given[name].shape, 1)[:2]
            sizes = dataclasses.replace(sizes, batch=batch, length=length)
        return sizes

    def _bind(
        self, length: int, given: Mapping[str, Array], on_host: Container[str]
    ) -> Callable[[], None]:
        arrays = self.made_up(length, given)
        inputs = self._states | {name: to_value(array) for name, array in arrays.items()}
        self._binding = binding = self._session.io_binding()
        with failing_as(self._problem):
            for name, value in inputs.items():
                binding.bind_ortvalue_input(name, value)
        for name in self._names:
            binding.bind_output(name, "cpu" if name in on_host else self._device)

        def step(_keep_alive: object = (arrays, inputs)) -> None:
            with failing_as(self._problem):
                self._session.run_with_iobinding(binding)

        return step
