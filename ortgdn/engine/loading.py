"""From a folder to a session of its step graph, and pools that fit the device."""

import onnx_ir as ir

from ortgdn import modelfile
from ortgdn.engine.device import Cpu
from ortgdn.engine.packing import PackingPass, PackingResult
from ortgdn.engine.spec import ModelSpec
from ortgdn.errors import OrtgdnError
from ortgdn.folder import GENAI_CONFIG, ModelFolder
from ortgdn.runtime import Device

_SHARE_OF_FREE_MEMORY = 0.5
"""The rest is for activations, a drafting model and other programs."""
_CHECKPOINTS = {"cpu": 32, "cuda": 128}
"""State slots beyond one for each lane. A turn of a chat leaves two checkpoints."""


def choose_device(folder: ModelFolder, wanted: Device | None) -> Device:
    if wanted not in (None, "cpu", "cuda"):
        raise OrtgdnError(f"device is {wanted!r}, but must be cpu or cuda")
    return wanted or folder.device or folder.provider


def step_graph(
    folder: ModelFolder, device: Device, verify_tokens: int, block_size: int
) -> tuple[ir.Model, ModelSpec]:
    if folder.device not in (None, device):
        raise OrtgdnError(
            f"{folder.path} was exported for {folder.device}, not {device}: "
            f"export it again with --device {device}"
        )
    model = modelfile.load(folder.model)  # refuses damaged files and escaping paths
    packing = PackingPass(
        device=device,
        head_size=folder.head_size,
        verify_tokens=verify_tokens,
        block_size=block_size,
    )
    try:
        result = packing(model)
    except OrtgdnError as error:
        raise OrtgdnError(f"the engine cannot run {folder.model}: {error}") from error
    assert isinstance(result, PackingResult)
    spec = result.spec
    if (
        spec.vocab_size != folder.vocab_size
        or len(spec.pools) != 2 * folder.layers
        or (spec.positions or folder.context_length) < folder.context_length
    ):
        raise OrtgdnError(
            f"{folder.model} disagrees with its {GENAI_CONFIG} in layers, vocabulary or context "
            "length: export it again"
        )
    return model, spec


def pool_sizes(
    spec: ModelSpec,
    device: Cpu,
    *,
    lanes: int,
    context: int,
    prefix_cache: bool,
    kv_tokens: int | None,
    state_slots: int | None,
) -> tuple[int, int]:
    """The numbers of blocks and of slots. Call it when the weights are loaded."""
    room = int(device.free_bytes() * _SHARE_OF_FREE_MEMORY)
    slot_bytes, block_bytes = (max(spec.row_bytes(kind), 1) for kind in ("slots", "blocks"))
    wanted = lanes + (max(_CHECKPOINTS[device.name], 2 * lanes) if prefix_cache else 0)
    slots = state_slots or max(min(wanted, room // 2 // slot_bytes), 1)
    if kv_tokens:
        return -(-kv_tokens // spec.block_size), slots
    useful = min(slots * -(-context // spec.block_size), 2**22 // spec.block_size)
    return max(min(useful, (room - slots * slot_bytes) // block_bytes), 1), slots
