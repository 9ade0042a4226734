"""The memory of the KV blocks and the state slots."""

import itertools
from typing import NamedTuple

from ortgdn.engine.execution.device import Backend, Memory, Tensor
from ortgdn.fusions.packing.spec import StepSpec
from ortgdn.schemas.step import PoolKind


class _Group(NamedTuple):
    """Pools with equally long rows share an allocation, so that one call copies a row of all."""

    kind: PoolKind
    memory: Memory
    row_bytes: int
    pools: int
    pitch: int


class PoolMemory:
    def __init__(self, spec: StepSpec, device: Backend, **rows: int) -> None:
        """`rows` has the number of each kind. All start as zeros."""
        self._device = device
        self._groups: list[_Group] = []
        self.tensors: dict[str, Tensor] = {}
        order = sorted(spec.pools, key=lambda pool: (pool.kind, pool.row_bytes))
        for (kind, row_bytes), group in itertools.groupby(order, lambda p: (p.kind, p.row_bytes)):
            pools, pitch = list(group), rows[kind] * row_bytes
            pitch += -pitch % 256
            memory = device.zeros(len(pools) * pitch)
            self._groups.append(_Group(kind, memory, row_bytes, len(pools), pitch))
            for index, pool in enumerate(pools):
                tensor = Tensor(
                    pool.dtype, (rows[kind], *pool.row_shape), memory.address + index * pitch
                )
                self.tensors |= dict.fromkeys(pool.names, tensor)

    def copy(self, kind: PoolKind, source: int, target: int) -> None:
        """One block or slot, in every layer."""
        for own_kind, memory, size, pools, pitch in self._groups:
            if own_kind == kind and source != target:
                start = memory.address
                self._device.copy(start + target * size, start + source * size, size, pools, pitch)
