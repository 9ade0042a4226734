"""The op benchmark: what is timed against what, at which sizes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

import onnx_ir as ir

from ortgdn.bench import peers, workloads
from ortgdn.bench.sessions import Memory, session_step
from ortgdn.bench.timing import Step, median_seconds
from ortgdn.bench.workloads import Size, Workload
from ortgdn.runtime import Device
from ortgdn.schemas import MOST_CAPTURED

Work = Literal["conv", "recurrence", "norm", "layer", "logged", "commit"]
WORKS: tuple[Work, ...] = get_args(Work)
OURS = "ortgdn"
COMMITTED_LAYERS = 48

SHAPES: dict[Device, list[tuple[int, int, int]]] = {
    "cuda": [
        *[(1, 1, 0), (1, 4, 3), (1, 8, 7), (8, 1, 0), (8, 8, 7), (64, 1, 0)],
        *[(1, 512, 0), (1, 2048, 0), (1, 8192, 0), (1, 32768, 0), (4, 2048, 0)],
    ],
    "cpu": [(1, 1, 0), (1, 8, 0), (1, 512, 0), (1, 2048, 0), (1, 8192, 0)],
}
"""Batch, tokens and captured tokens."""

_LONGEST_FOR_STOCK_CPU_DELTA = 512  # it takes seconds beyond


@dataclass(frozen=True)
class Row:
    work: Work
    batch: int
    tokens: int
    capture: int
    value_heads: int
    dtype: str
    microseconds: dict[str, float]
    """For one layer, by contender; for `commit`, for all its layers; for `logged`, the mean of
    the steps that fill a log."""


def _layers(size: Size, device: Device) -> int:
    tokens = size.batch * size.tokens
    if device == "cpu":
        return 18 if tokens <= 64 else 1
    return 48 if tokens <= 72 and size.batch <= 8 else 12 if tokens <= 2048 else 4


def contenders(work: Work, size: Size, device: Device) -> dict[str, Workload]:
    """Those that run in ONNX Runtime. Its bf16 recurrence is slow, so fp16 is timed beside it."""
    found = _in_one_type(work, size, device)
    if size.dtype == ir.DataType.BFLOAT16 and work in ("recurrence", "layer"):
        halves = _in_one_type(work, replace(size, dtype=ir.DataType.FLOAT16), device)
        found |= {f"{name}, fp16": workload for name, workload in halves.items()}
    return found


def _in_one_type(work: Work, size: Size, device: Device) -> dict[str, Workload]:
    if work == "commit":
        return {OURS: workloads.commit(size, COMMITTED_LAYERS)}
    if work == "logged":
        return {OURS: workloads.logged_mixer(size), f"{OURS}, no log": workloads.mixer(size)}
    if work == "layer":
        stock_layer = workloads.contrib_layer if device == "cuda" else workloads.genai_layer
        return {"stock": stock_layer(size), OURS: workloads.mixer(size)}
    if work == "conv":
        stock = workloads.conv(size, "extended" if device == "cuda" else "last")
    else:
        stock = workloads.delta(size) if work == "recurrence" else workloads.norm(size)
    found = {"stock": stock, OURS: replace(stock, library=True)}
    if work == "conv":
        first = workloads.conv(size, "first")
        found |= {"stock, channels first": first}
        found |= {f"{OURS}, channels first": replace(first, library=True)}
    if work == "recurrence" and device == "cpu":
        found["stock LinearAttention"] = workloads.linear_attention(size)
        if size.batch * size.tokens > _LONGEST_FOR_STOCK_CPU_DELTA:
            del found["stock"]
    return found


def _time(work: Work, size: Size, memory: Memory, threads: int) -> Row:
    device = memory.device
    layers = 1 if work == "commit" else _layers(size, device)
    graphs = contenders(work, size, device)
    steps: dict[str, Step] = {
        name: session_step(workload, layers, memory, threads) for name, workload in graphs.items()
    }
    if work == "recurrence" and device == "cuda":
        steps |= peers.recurrence_steps(size, layers)
    ours = graphs[OURS]
    states_only = 2 * sum(tensor.bytes for tensor in ours.outputs.values())
    moved = states_only if work == "commit" else ours.moved_bytes
    if work != "logged" and (copy := peers.copy_step(moved, layers, device)):
        steps["copy"] = copy
    times = {name: 1e6 * seconds / layers for name, seconds in median_seconds(steps).items()}
    times[OURS] /= ours.period
    dtype = size.dtype.numpy().name
    return Row(work, size.batch, size.tokens, size.capture, size.value_heads, dtype, times)


def time_ops(
    device: Device,
    *,
    works: Sequence[Work],
    shapes: Sequence[tuple[int, int, int]],
    value_heads: int,
    dtype: ir.DataType,
    threads: int,
) -> Iterator[Row]:
    """Time each work at each shape; `commit` only where tokens are captured, and `logged` only
    where they are few enough to go into a log."""
    for shape in shapes or SHAPES[device]:
        size, memory = Size(*shape, value_heads, dtype), Memory(device)
        for work in works:
            if {"commit": size.capture, "logged": size.tokens <= MOST_CAPTURED}.get(work, True):
                yield _time(work, size, memory, threads)
