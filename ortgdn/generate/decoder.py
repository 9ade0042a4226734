"""A loaded decoder: its sessions and what its graph takes and gives."""

import dataclasses
import functools
from dataclasses import dataclass

import onnx_ir as ir

from ortgdn import modelfile
from ortgdn.errors import OrtgdnError
from ortgdn.folder import (
    GENAI_CONFIG,
    PAST_NAMES,
    PRESENT_NAMES,
    ROTARY_TABLES,
    SPARE_POSITIONS,
    UPDATE_NAMES,
    VERIFY_LOGITS,
    ModelFolder,
)
from ortgdn.fusions.builder import dims_of, dtype_of, typed
from ortgdn.generate.device import Execution, Session
from ortgdn.generate.side_graphs import argmax_model, commit_model
from ortgdn.library import STOCK_OPS_RUNTIME, require_runtime
from ortgdn.runtime import Device, require_cuda


@dataclass(frozen=True)
class State:
    """The names of one tensor that the decoder carries from step to step."""

    past: str
    present: str
    update: str | None


class Decoder:
    def __init__(self, folder: ModelFolder, device: Device, execution: Execution) -> None:
        require_runtime(STOCK_OPS_RUNTIME, "exported models")
        if device == "cuda":
            require_cuda()
        if folder.device not in (None, device):
            raise OrtgdnError(
                f"{folder.path} was exported for {folder.device}, not {device}: "
                f"export it again with --device {device}"
            )
        if folder.ops is not None and not (execution.library and folder.ops == "mixer"):
            # Without the mixer kernel, padding is masked by nodes that copy from the host.
            execution = dataclasses.replace(execution, cuda_graphs=False)
        self.folder, self.device, self._execution = folder, device, execution

        graph = modelfile.load(folder.model).graph  # refuses damaged files and escaping paths
        self._values = {str(value.name): value for value in (*graph.inputs, *graph.outputs)}
        self.caches = self._states("key", "value")
        self.recurrent = self._states("conv", "recurrent")
        self._check_interface(graph)
        self.logits = VERIFY_LOGITS if VERIFY_LOGITS in self._values else "logits"
        update = self.recurrent[0].update
        self.verify_tokens = self.row_shape(update)[0] if update else 1
        """The most tokens whose effect on the state can be committed afterwards."""

        self.session = Session(str(folder.model), device, execution)
        argmax = argmax_model(self.dtype("logits"))
        self.argmax = Session(
            argmax, device, Execution(library=False, cuda_graphs=False, threads=1)
        )

    @functools.cached_property
    def commit(self) -> Session:
        """Applies captured updates; its inputs and outputs are named like the decoder's."""

        def like(name: str | None) -> ir.Value:
            assert name is not None, "the decoder captures no updates"
            return typed(ir.Value(name=name), self.dtype(name), [None, *self.row_shape(name)])

        layers = zip(self.recurrent[::2], self.recurrent[1::2], strict=True)
        names = [name for c, r in layers for name in (c.past, r.past, c.update, r.update)]
        model = commit_model([*map(like, names)], [like(s.present) for s in self.recurrent])
        return Session(model, self.device, self._execution)

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def dtype(self, name: str) -> ir.DataType:
        return dtype_of(self._values[name])

    def row_shape(self, name: str, free: int = 0) -> tuple[int, ...]:
        """A tensor's shape after its first axis, with `free` for each size that is not fixed."""
        return tuple(
            dim if isinstance(dim, int) else free for dim in dims_of(self._values[name])[1:]
        )

    def _check_interface(self, graph: ir.Graph) -> None:
        folder = self.folder
        needed = {"input_ids", "attention_mask", *(s.past for s in self.caches + self.recurrent)}
        inputs = {value.name for value in graph.inputs} - {"position_ids"}
        table = graph.initializers.get(ROTARY_TABLES[0])
        positions = folder.context_length + SPARE_POSITIONS
        if not (
            self.recurrent
            and inputs == needed
            and "logits" in self
            and self.row_shape("logits")[-1] == folder.vocab_size
            and all(self.row_shape(c.past)[-1] in (0, folder.head_size) for c in self.caches)
            and (table is None or table.shape is None or positions <= table.shape.numpy()[0])
        ):
            raise OrtgdnError(
                f"{folder.model} is not a hybrid decoder, or disagrees with its {GENAI_CONFIG} in "
                "layers, head size, vocabulary or context length: export it again"
            )

    def _states(self, *kinds: str) -> list[State]:
        states = []
        for layer in range(self.folder.layers):
            for kind in kinds:
                update = UPDATE_NAMES[kind] % layer if kind in UPDATE_NAMES else ""
                past, present = PAST_NAMES[kind] % layer, PRESENT_NAMES[kind] % layer
                if past in self:
                    states.append(State(past, present, update if update in self else None))
        return states
