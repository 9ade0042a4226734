"""Steps that run outside ONNX Runtime: a plain copy, and the PyTorch libraries that are installed."""

import importlib.util
from collections.abc import Callable
from typing import Any

import numpy as np

from ortgdn.bench.timing import Step
from ortgdn.bench.workloads import HEAD_SIZE, KEY_HEADS, Size
from ortgdn.runtime import Device

_LONGEST_RECURRENT = 8


def _torch(*also: str) -> Any:
    """torch, if it has a GPU and these packages are installed too."""
    if not all(importlib.util.find_spec(name) for name in ("torch", *also)):
        return None
    import torch

    return torch if torch.cuda.is_available() else None


def _graph_step(torch: Any, body: Callable[[], object]) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        body()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            body()

    def step(_keep_tensors: object = body) -> None:
        graph.replay()
        torch.cuda.synchronize()

    return step


def copy_step(moved_bytes: int, layers: int, device: Device) -> Step | None:
    """Reads half of the bytes and writes the other half; on the CPU, in one thread."""
    floats = moved_bytes // 8
    if device == "cpu":
        arrays = np.ones((layers, 2, floats), np.float32)
        return lambda: [np.copyto(target, source) for source, target in arrays]
    if not (torch := _torch()):
        return None
    pairs = [[torch.randn(floats, device="cuda") for _ in range(2)] for _ in range(layers)]
    return _graph_step(torch, lambda: [torch.neg(source, out=target) for source, target in pairs])


def _inputs(torch: Any, size: Size) -> list[Any]:
    """q, k, v, log decay, beta and state. The peers get unit keys and finished gates for free."""

    def normal(*shape: int) -> Any:
        return torch.randn(shape, device="cuda")

    dtype = getattr(torch, size.dtype.numpy().name)
    functions, heads = torch.nn.functional, size.value_heads
    q, k = (functions.normalize(normal(*size.rows(KEY_HEADS, HEAD_SIZE)), dim=-1) for _ in range(2))
    v = normal(*size.rows(heads, HEAD_SIZE))
    decay = -(normal(heads) - 2).exp() * functions.softplus(normal(*size.rows(heads)) - 2)
    beta = normal(*size.rows(heads)).sigmoid()
    return [q.to(dtype), k.to(dtype), v.to(dtype), decay, beta, normal(*size.state_shape) / 10]


def fla(q: Any, k: Any, v: Any, decay: Any, beta: Any, state: Any) -> Callable[[], Any]:
    """A call that gives the output and the final state."""
    from fla.ops import gated_delta_rule as ops

    short = q.shape[1] <= _LONGEST_RECURRENT
    op = ops.fused_recurrent_gated_delta_rule if short else ops.chunk_gated_delta_rule
    return lambda: op(
        q, k, v, g=decay, beta=beta, initial_state=state, output_final_state=True, state_v_first=True
    )


def flashinfer(q: Any, k: Any, v: Any, decay: Any, beta: Any, state: Any) -> Callable[[], Any]:
    """As `fla`."""
    import torch
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    offsets = torch.arange(q.shape[0] + 1, device="cuda") * q.shape[1]
    packed = [x.flatten(0, 1) for x in (q, k, v, decay.exp(), beta)]
    return lambda: chunk_gated_delta_rule(
        *packed, initial_state=state, output_final_state=True, cu_seqlens=offsets
    )


def recurrence_steps(size: Size, layers: int) -> dict[str, Step]:
    """A step for each installed peer. FlashInfer's kernel is for prefill."""
    peers = {"FLA": fla} | ({"FlashInfer": flashinfer} if size.tokens > _LONGEST_RECURRENT else {})
    steps = {}
    for name, prepare in peers.items():
        if torch := _torch(prepare.__name__):
            calls = [prepare(*_inputs(torch, size)) for _ in range(layers)]
            steps[name] = _graph_step(torch, lambda calls=calls: [call() for call in calls])
    return steps
