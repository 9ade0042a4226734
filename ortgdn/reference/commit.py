"""Committing accepted draft tokens to the states of every layer."""

from ortgdn.arrays import Array
from ortgdn.reference.batch import state_row
from ortgdn.reference.conv import replay_conv_update
from ortgdn.reference.delta import replay_capsule
from ortgdn.reference.elementwise import Float64, widen
from ortgdn.reference.mixer import value_major


def state_commit(
    accepted: Array, state_slots: Array | None, *layers: Array, state_layout: str = "vk"
) -> tuple[Float64, ...]:
    """Returns the conv and the recurrent state of each layer, given four `layers` for each."""
    states: list[Float64] = []
    for first in range(0, len(layers), 4):
        past_conv, past_recurrent, conv_update, capsule = layers[first : first + 4]
        conv, recurrent = widen(past_conv), value_major(widen(past_recurrent), state_layout)
        for i, count in enumerate(accepted.tolist()):
            row = state_row(state_slots, i, len(conv))
            if row is not None:
                conv[row] = replay_conv_update(conv[row], conv_update[i], count)
                recurrent[row] = replay_capsule(
                    recurrent[row], capsule[i], count, capacity=conv_update.shape[1]
                )
        states += [conv, value_major(recurrent, state_layout)]
    return tuple(states)
