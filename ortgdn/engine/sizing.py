"""How many lanes, state slots and KV blocks fit in a device's memory."""

from ortgdn.engine.execution.device import Backend
from ortgdn.fusions.packing.spec import StepSpec

_SHARE_OF_FREE_MEMORY = 0.5
"""The rest is for activations, a drafting model and other programs."""
_CHECKPOINTS = {"cpu": 32, "cuda": 128}
"""State slots beyond one for each lane. A turn of a chat leaves two checkpoints."""
_MOST_CHOSEN_LANES = {"cpu": 32, "cuda": 256}
"""By then arithmetic sets the pace, so more would only slow each request."""
_TOKENS_A_LANE = 2048


def lanes_that_fit(spec: StepSpec, device: Backend) -> int:
    """As many as can have a state and `_TOKENS_A_LANE` of the KV cache from `pool_sizes`. A third
    of the states is left for checkpoints."""
    room, slot_bytes, block_bytes = _room(spec, device)
    slots, tokens = room // 2 // slot_bytes, room // 2 // block_bytes * spec.block_size
    fit = min(slots - slots // 3, tokens // _TOKENS_A_LANE)
    return min(max(fit, 1), _MOST_CHOSEN_LANES[device.name])


def pool_sizes(
    spec: StepSpec,
    device: Backend,
    *,
    lanes: int,
    context: int,
    prefix_cache: bool,
    kv_tokens: int | None,
    state_slots: int | None,
) -> tuple[int, int]:
    """The numbers of blocks and of slots. Call it when the weights are loaded."""
    room, slot_bytes, block_bytes = _room(spec, device)
    wanted = lanes + (max(_CHECKPOINTS[device.name], 2 * lanes) if prefix_cache else 0)
    slots = state_slots or max(min(wanted, room // 2 // slot_bytes), 1)
    if kv_tokens:
        return -(-kv_tokens // spec.block_size), slots
    useful = min(slots * -(-context // spec.block_size), 2**22 // spec.block_size)
    return max(min(useful, (room - slots * slot_bytes) // block_bytes), 1), slots


def _room(spec: StepSpec, device: Backend) -> tuple[int, int, int]:
    """The bytes for all pools, of a slot and of a block."""
    slot_bytes, block_bytes = (max(spec.row_bytes(kind), 1) for kind in ("slots", "blocks"))
    return int(device.free_bytes() * _SHARE_OF_FREE_MEMORY), slot_bytes, block_bytes
