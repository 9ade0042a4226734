"""Steps that run outside ONNX Runtime: a plain copy, and the installed PyTorch libraries."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ortgdn.bench.timing import Step
from ortgdn.bench.workloads import FLOAT, HEAD_SIZE, KEY_HEADS, Size
from ortgdn.runtime import Device

Peer = Callable[..., Callable[[], Any]]
_LONGEST_RECURRENT = 8


def _torch(*also: str) -> Any:
    """torch, if it has a GPU and these packages are installed too."""
    if not all(importlib.util.find_spec(name) for name in ("torch", *also)):
        return None
    import torch

    return torch if torch.cuda.is_available() else None


def _graph_step(torch: Any, calls: Sequence[Callable[[], object]]) -> Step:
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        calls[0]()
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            outputs = [call() for call in calls]

    def step(_keep_tensors: object = (calls, outputs)) -> None:
        graph.replay()
        torch.cuda.synchronize()

    return step


def copy_step(moved_bytes: int, layers: int, device: Device) -> Step | None:
    """Reads half of the bytes and writes the other half; on the CPU, in one thread."""
    floats = moved_bytes // 8
    if device == "cpu":
        arrays = np.ones((layers, 2, floats), np.float32)

        def copy() -> None:
            for source, target in arrays:
                np.copyto(target, source)

        return copy
    if not (torch := _torch()):
        return None
    pairs = [[torch.randn(floats, device="cuda") for _ in range(2)] for _ in range(layers)]
    return _graph_step(torch, [partial(torch.neg, source, out=target) for source, target in pairs])


def _narrow(torch: Any, size: Size, tensors: Sequence[Any]) -> list[Any]:
    dtype = getattr(torch, size.dtype.numpy().name)
    return [*(x.to(dtype) for x in tensors[:3]), *tensors[3:]]


def _inputs(torch: Any, size: Size) -> list[Any]:
    """q, k, v, log decay, beta and state. The peers get unit keys and finished gates for free."""

    def normal(*shape: int) -> Any:
        return torch.randn(shape, device="cuda")

    functions, heads = torch.nn.functional, size.value_heads
    q, k = (functions.normalize(normal(*size.rows(KEY_HEADS, HEAD_SIZE)), dim=-1) for _ in range(2))
    v = normal(*size.rows(heads, HEAD_SIZE))
    decay = -(normal(heads) - 2).exp() * functions.softplus(normal(*size.rows(heads)) - 2)
    beta = normal(*size.rows(heads)).sigmoid()
    return _narrow(torch, size, [q, k, v, decay, beta, normal(*size.state_shape) / 10])


def fla(q: Any, k: Any, v: Any, decay: Any, beta: Any, state: Any) -> Callable[[], Any]:
    """A call that gives the output and the final state."""
    from fla.ops import gated_delta_rule as ops

    short = q.shape[1] <= _LONGEST_RECURRENT
    op = ops.fused_recurrent_gated_delta_rule if short else ops.chunk_gated_delta_rule
    return lambda: op(
        q,
        k,
        v,
        g=decay,
        beta=beta,
        initial_state=state,
        output_final_state=True,
        state_v_first=True,
    )


def flashinfer(
    q: Any, k: Any, v: Any, decay: Any, beta: Any, state: Any, split: bool = False
) -> Callable[[], Any]:
    """As `fla`, for prefill. With `split`, segments of a sequence run side by side."""
    import torch
    from flashinfer.gdn_prefill import chunk_gated_delta_rule

    batch, tokens = q.shape[:2]
    packed = [x.flatten(0, 1) for x in (q, k, v, decay.exp(), beta)]
    return partial(
        chunk_gated_delta_rule,
        *packed,
        initial_state=state,
        output_final_state=True,
        cu_seqlens=torch.arange(batch + 1, device=q.device) * tokens,
        max_seqlen=tokens,
        use_cp=split,
    )


def flashinfer_decode(
    q: Any, k: Any, v: Any, decay: Any, beta: Any, state: Any
) -> Callable[[], Any]:
    """As `fla`, for decode and verify. These kernels take raw gates, and overwrite the state."""
    import torch
    from flashinfer import gdn_decode

    a, b = (x.to(q.dtype) for x in ((-decay).expm1().clamp(min=1e-12).log(), beta.logit(1e-6)))
    zeros = torch.zeros_like(decay[0, 0])
    options = {"A_log": zeros, "dt_bias": zeros, "a": a, "b": b, "output": torch.empty_like(v)}
    if q.shape[1] == 1:
        return partial(gdn_decode.gated_delta_rule_decode_pretranspose, q, k, v, state, **options)
    slots = torch.arange(len(q), device=q.device, dtype=torch.int32)
    options["disable_state_update"] = False
    return partial(gdn_decode.gated_delta_rule_mtp, q, k, v, state, slots, **options)


def _installed(size: Size) -> dict[str, Peer]:
    """None takes floats. FlashInfer's own choice of whether to split is not always the faster."""
    found: dict[str, Peer] = {}
    if size.dtype != FLOAT and _torch("fla"):
        found["FLA"] = fla
    if size.dtype != FLOAT and _torch("flashinfer"):
        if size.tokens <= _LONGEST_RECURRENT:
            found["FlashInfer"] = flashinfer_decode
        else:
            found |= {
                "FlashInfer": flashinfer,
                "FlashInfer, split": partial(flashinfer, split=True),
            }
    return found


def recurrence_steps(size: Size, layers: int) -> dict[str, Step]:
    """A step for each installed peer."""
    torch = _torch()
    return {
        name: _graph_step(torch, [peer(*_inputs(torch, size)) for _ in range(layers)])
        for name, peer in _installed(size).items()
    }


def recurrence_results(size: Size, arrays: Sequence[Any]) -> dict[str, Sequence[Any]]:
    """Each installed peer's output and final state, given `_inputs` as float arrays."""
    torch = _torch()
    results: dict[str, Sequence[Any]] = {}
    for name, peer in _installed(size).items():
        tensors = _narrow(torch, size, [torch.from_numpy(x).cuda() for x in arrays])
        results[name] = [x.float().cpu().numpy() for x in peer(*tensors)()]
    return results
