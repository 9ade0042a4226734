"""The 32-bit words that travel to and from the device, in one copy each way for a step.

On the device, a step's outputs end at a border where its inputs start. So the next step's inputs
never overwrite the tokens that it still has to read there.
"""

import ctypes
from typing import Any

import numpy as np

from ortgdn.arrays import Array
from ortgdn.engine.execution.device import Backend

Words = Any
"""A list, an `array` or a NumPy array. Floats are given by their bits."""
WORD = 4
_FIRST_SIZE = 1 << 15


class Mailbox:
    """The host's words for one step. Two take turns: one is free while the other travels."""

    def __init__(self, device: Backend, size: int) -> None:
        self.memory, self.arrived = device.host_memory(size * WORD), device.event()
        words = (ctypes.c_int32 * size).from_address(self.memory.address)
        self.words: Array = np.ctypeslib.as_array(words)


class WordBuffer:
    def __init__(self, device: Backend) -> None:
        self._device = device
        self._allocate(_FIRST_SIZE, 2 * _FIRST_SIZE)

    def reserve(self, outputs: int, inputs: int) -> bool:
        """Make room for so many words. True if they have moved; the outputs move along."""
        if outputs <= self.border and inputs <= self.size - self.border:
            return False
        memory, border, mailboxes = self._memory, self.border, self._mailboxes
        room = max(border, 2 * outputs)
        self._allocate(room, room + max(self.size - border, 2 * inputs))
        self._device.copy(self.address(room - border), memory.address, border * WORD)
        self._device.wait()
        del memory, mailboxes  # only now is the device done with them
        return True

    def address(self, word: int) -> int:
        return self._memory.address + word * WORD

    def next_mailbox(self) -> Mailbox:
        self._mailboxes.reverse()
        self._mailboxes[0].arrived.wait()  # as a rule it has, unless its step was given up
        return self._mailboxes[0]

    def upload(self, mailbox: Mailbox, end: int) -> None:
        source = mailbox.memory.address + self.border * WORD
        self._device.copy(self.address(self.border), source, (end - self.border) * WORD)

    def download(self, mailbox: Mailbox, start: int) -> None:
        target = mailbox.memory.address + start * WORD
        self._device.copy(target, self.address(start), (self.border - start) * WORD)

    def _allocate(self, border: int, size: int) -> None:
        mailboxes = [Mailbox(self._device, size) for _ in range(2)]
        self._memory = self._device.zeros(size * WORD)
        self._mailboxes, self.border, self.size = mailboxes, border, size


def fill(values: list[int], size: int, filler: int) -> list[int]:
    """Lengthen `values`, in place, if they are fewer than `size`."""
    values += [filler] * (size - len(values))
    return values
