"""A folder's model, made to give logits for every token."""

from pathlib import Path

import onnx

from ortgdn.folder import VERIFY_LOGITS, ModelFolder
from ortgdn.plain.decoder import PlainDecoder
from ortgdn.runtime import Device, quiet_options


class ScoringDecoder(PlainDecoder):
    """Our own exports then give logits for all tokens of a step that has no padding."""

    def __init__(self, folder: ModelFolder, device: Device) -> None:
        self.folder, options = folder, quiet_options()
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(folder.model.parent.absolute()))
        edit = _without_selection if folder.device else None
        super().__init__(folder.model, device, options=options, edit=edit)


def _without_selection(path: Path) -> bytes:
    """The graph, with the gathers that choose which tokens get logits turned into identities."""
    model = onnx.load(path, load_external_data=False)
    before_logits = {"logits"}  # other gathers move an n-gram block's states on
    for node in reversed(model.graph.node):
        if before_logits.isdisjoint(node.output):
            continue
        if node.op_type == "GatherElements":
            node.op_type = "Identity"
            del node.input[1:], node.attribute[:]
        before_logits.update(filter(None, node.input))
    for value in (*model.graph.output, *model.graph.value_info):
        dims = value.type.tensor_type.shape.dim
        if len(dims) == 3 and value.name in ("logits", VERIFY_LOGITS):
            dims[1].Clear()
    return bytes(model.SerializeToString())
