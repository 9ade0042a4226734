"""A small random hybrid, run unfused on stock ONNX Runtime and fused on the library."""

import shutil
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import ortgdn
from ortgdn import modelfile
from ortgdn.bench.decoders import open_decoder
from ortgdn.errors import OrtgdnError
from ortgdn.export.decoder import count_operations
from ortgdn.export.options import ExportOptions
from ortgdn.export.synthetic import write_random_checkpoint
from ortgdn.export.unfused import export_unfused
from ortgdn.plain.decoder import PlainDecoder
from ortgdn.runtime import Device
from ortgdn.scratch import temporary_folder

_SMALL = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 1024,
}
_PROMPT_TOKENS, _PREFILL_RUNS, _DECODE_RUNS = 512, 7, 40


@dataclass(frozen=True)
class Timing:
    step: str
    unfused_ms: float
    fused_ms: float
    speedup: float


@dataclass(frozen=True)
class DemoReport:
    device: Device
    dtype: str
    nodes_before: int
    nodes_after: int
    nodes_removed: int
    largest_logit_difference: float
    largest_logit: float
    timings: list[Timing]


def run_demo(device: Device, keep: Path | None = None) -> DemoReport:
    """`keep` is a new folder for the unfused model."""
    if keep and keep.exists():
        raise OrtgdnError(f"{keep} exists already: name a new folder")
    options = ExportOptions(device=device, dtype="fp16" if device == "cuda" else "fp32")
    with temporary_folder() as scratch:
        source = write_random_checkpoint(scratch / "checkpoint", mtp=False, **_SMALL)
        plain = scratch / "unfused"
        before = export_unfused(source, plain, options)
        if keep:
            shutil.copytree(plain, keep)
        model = ortgdn.fuse(modelfile.load(plain), device=device)
        modelfile.save(model, copy := shutil.copytree(plain, scratch / "fused"))
        after = count_operations(model)
        unfused = open_decoder(plain, device, library=False)
        fused = open_decoder(copy, device, library=True)

        prompt = (
            np.random.default_rng(0).integers(_SMALL["vocab_size"], size=_PROMPT_TOKENS).tolist()
        )

        def start(decoder: PlainDecoder) -> np.ndarray:
            decoder.reset()
            return decoder.step([prompt]).squeeze(0)

        pair = unfused, fused
        prefill, first = _compare(f"prefill, {_PROMPT_TOKENS} tokens", pair, _PREFILL_RUNS, start)
        step, later = _compare("decode, 1 token", pair, _DECODE_RUNS, lambda m: m.step([[1]])[0])
    expected, actual = np.concatenate([first, later], axis=1)
    return DemoReport(
        device=device,
        dtype=options.dtype,
        nodes_before=before,
        nodes_after=after,
        nodes_removed=before - after,
        largest_logit_difference=float(np.abs(actual - expected).max()),
        largest_logit=float(np.abs(expected).max()),
        timings=[prefill, step],
    )


def _compare(
    step: str, pair: Sequence[PlainDecoder], runs: int, run: Callable[[PlainDecoder], np.ndarray]
) -> tuple[Timing, list[list[np.ndarray]]]:
    """Median times of the two models, taking turns, and the logits of all their runs."""
    times: list[list[float]] = [[], []]
    logits: list[list[np.ndarray]] = [[], []]
    for _ in range(runs):
        for which, decoder in enumerate(pair):
            start = time.perf_counter()
            result = run(decoder)
            times[which].append((time.perf_counter() - start) * 1e3)
            logits[which].append(result)
    unfused, fused = map(statistics.median, times)
    return Timing(step, unfused, fused, unfused / fused), logits
