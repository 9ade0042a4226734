"""A folder's model in a plain session, with each step's states fed to the next."""

import numpy as np
import onnx
import onnxruntime as ort

from ortgdn import modelfile
from ortgdn.errors import OrtgdnError
from ortgdn.folder import VERIFY_LOGITS, ModelFolder
from ortgdn.reference.elementwise import Array
from ortgdn.runtime import Device, create_session, failing_as
from ortgdn.verify.feeds import Driver
from ortgdn.verify.running import run


class PlainDecoder:
    """With `every_token`, our own exports give logits for all tokens of a step that has no padding.

    Without `pack_weights`, dense weights stay mapped from disk, and products are slower.
    """

    def __init__(
        self,
        folder: ModelFolder,
        device: Device,
        *,
        every_token: bool = False,
        pack_weights: bool = True,
    ) -> None:
        self.folder = folder
        self._graph = modelfile.load(folder.model).graph  # refuses damaged files and escaping paths
        if not any(value.name == "input_ids" for value in self._graph.inputs):
            raise OrtgdnError(f"{folder.model} takes no input_ids: give a text decoder")
        options = ort.SessionOptions()
        options.log_severity_level = 4  # errors reach the caller as exceptions
        options.add_session_config_entry("session.disable_prepacking", str(int(not pack_weights)))
        model: str | bytes = str(folder.model)
        if every_token and folder.device is not None:
            model, key = _without_selection(folder), "model_external_initializers_file_folder_path"
            options.add_session_config_entry(f"session.{key}", str(folder.path.absolute()))
        with failing_as(f"{folder.model} does not load"):
            self._session = create_session(model, device, options=options)
        self.reset()

    def reset(self, batch: int = 1) -> None:
        self._driver = Driver(self._graph, batch, self.folder.head_size)
        self._mask = np.zeros((batch, 0), np.int64)

    def step(self, ids: Array, mask: Array | None = None) -> Array:
        """Float logits `[B, S or fewer, vocabulary]` for the last of `ids [B, S]`."""
        self._mask = np.hstack([self._mask, np.ones_like(ids) if mask is None else mask])
        feed = self._driver.feed(0, ids.shape[1], {"input_ids": ids, "attention_mask": self._mask})
        with failing_as(f"{self.folder.model} does not run"):
            outputs = run(self._session, feed)
        self._driver.carry(outputs)
        return outputs.get(VERIFY_LOGITS, outputs["logits"]).astype(np.float32, copy=False)


def _without_selection(folder: ModelFolder) -> bytes:
    """The graph, with the gathers that choose which tokens get logits turned into identities."""
    model = onnx.load(folder.model, load_external_data=False)
    for node in model.graph.node:
        if node.op_type == "GatherElements":
            node.op_type = "Identity"
            del node.input[1:], node.attribute[:]
    for value in (*model.graph.output, *model.graph.value_info):
        dims = value.type.tensor_type.shape.dim
        if len(dims) == 3 and value.name in ("logits", VERIFY_LOGITS):
            dims[1].Clear()
    return bytes(model.SerializeToString())
