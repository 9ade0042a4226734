"""Whole-model timings of a decoder folder in onnxruntime-genai's layout."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ortgdn.bench.generation import PROMPTS, Throughput, time_lanes
from ortgdn.bench.plain import PlainDecoder
from ortgdn.bench.traffic import Traffic, bandwidth
from ortgdn.engine.engine import Engine
from ortgdn.engine.request import Request
from ortgdn.engine.sampling import Draft
from ortgdn.errors import OrtgdnError
from ortgdn.export import export
from ortgdn.export.options import Dtype, Quantize
from ortgdn.export.synthetic import GEOMETRIES, write_random_checkpoint
from ortgdn.export.synthetic_drafters import write_random_dflash
from ortgdn.folder import MOST_DRAFT_TOKENS, ModelFolder
from ortgdn.runtime import Device

__all__ = [
    "PROMPTS",
    "StepTime",
    "Throughput",
    "export_random_model",
    "time_lanes",
    "time_rounds",
    "time_steps",
]

_PREFILLS: dict[Device, tuple[int, ...]] = {"cuda": (2048, 8192), "cpu": (512,)}
_PAST_OF_A_BATCH = 128
_WARM_UPS = 3


@dataclass(frozen=True)
class StepTime:
    step: str
    """`prefill`, `decode`, `verify and commit`, or `round` and its drafter."""
    tokens: int
    past: int
    milliseconds: float
    lanes: int = 1
    bandwidth_share: float | None = None
    """How long a copy would take over the step's weights, states and cache, over its own time."""


def export_random_model(
    folder: Path,
    device: Device,
    dtype: Dtype | None = None,
    quantize: Quantize | None = None,
    *,
    geometry: str = "0.8b",
    layers: int | None = None,
    heads: Collection[str | None] = (),
) -> Path:
    """Export random weights of a published geometry, able to verify 8 tokens, under `folder`.

    Quantised weights are symmetric blocks of 32, which have the bytes of llama.cpp's Q4_0 and Q8_0.
    `heads` may name mtp and dflash.
    """
    name = geometry + (f"-{layers}-layers" if layers else "")
    checkpoint = folder / f"checkpoint-{name}"
    if not checkpoint.exists():
        changes = GEOMETRIES[geometry] | ({"num_hidden_layers": layers} if layers else {})
        write_random_checkpoint(checkpoint, mtp=True, **changes)
    return export(
        checkpoint,
        folder / "-".join(filter(None, (name, device, dtype, quantize))),
        mtp="mtp" in heads,
        drafter=write_random_dflash(folder / "dflash", checkpoint) if "dflash" in heads else None,
        device=device,
        dtype=dtype,
        quantize=quantize,
        recipe="plain" if quantize else None,
        draft_tokens=MOST_DRAFT_TOKENS,
        check=False,
    ).folder


def time_steps(
    folder: Path,
    device: Device,
    *,
    library: bool = True,
    prompts: Sequence[int] = (),
    lanes: Sequence[int] = (1,),
    prefills: int = 5,
    steps: int = 50,
) -> list[StepTime]:
    """Median times of the engine's steps, the host's work and greedy sampling included.

    Each prompt runs in one piece, cut to the context length. One lane decodes after the shortest,
    and several after 128 tokens each. Verifying is timed if the export names its draft tokens.
    Without `library` there is no engine, so the folder's own graph runs, for one lane.
    """
    model = ModelFolder.open(folder)
    context, width = model.context_length, model.draft_tokens + 1
    prompts = sorted({min(length, context - 1) for length in prompts or _PREFILLS[device]})
    past = min(prompts[0], context - _growth(steps, width))
    if past < 1:
        raise OrtgdnError(f"a context of {context} tokens is too short to time {steps} steps")
    if not library:
        if set(lanes) != {1}:
            raise OrtgdnError("several lanes need the engine, and so the library")
        return _time_plain(model, device, prompts, past, prefills, steps)
    rows = [*_time_engine(model, device, prompts, past, lanes, prefills, steps)]
    if width > 1:
        rows.append(_time_verifying(model, device, past, steps))
    traffic = Traffic.of(model, device)
    floors = (traffic.step(r.lanes, r.tokens, r.past) / bandwidth(device) * 1e3 for r in rows)
    return [
        dataclasses.replace(row, bandwidth_share=floor / row.milliseconds)
        for row, floor in zip(rows, floors, strict=True)
    ]


def _growth(steps: int, width: int) -> int:
    """More tokens than a request gains while its steps are timed."""
    return (_WARM_UPS + steps + 2) * width


def _tokens(model: ModelFolder, count: int, seed: int = 0) -> list[int]:
    return [*map(int, np.random.default_rng(seed).integers(model.vocab_size, size=count))]


def _median_ms(run: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(_WARM_UPS + repeats):
        began = time.perf_counter()
        run()
        times.append((time.perf_counter() - began) * 1e3)
    return statistics.median(times[_WARM_UPS:])


def _time_decoding(engine: Engine, lanes: int, past: int, steps: int) -> float:
    requests = [
        engine.add(
            _tokens(engine.folder, past, lane),
            max_new_tokens=engine.context_length - past,
            stop_tokens=(),
        )
        for lane in range(lanes)
    ]
    while not all(request.new_tokens or request.finish_reason for request in requests):
        engine.step()
    milliseconds = _median_ms(engine.step, steps)
    for request in requests:
        if request.finish_reason:
            reason = request.error or "it ran out of room"
            raise OrtgdnError(f"a request ended while its steps were timed: {reason}")
        engine.abort(request)
    while engine.busy:
        engine.step()
    return milliseconds


def _time_engine(
    model: ModelFolder,
    device: Device,
    prompts: Sequence[int],
    past: int,
    lanes: Sequence[int],
    prefills: int,
    steps: int,
) -> Iterator[StepTime]:
    engine = Engine(
        model.path,
        device=device,
        lanes=max(lanes),
        prefill_chunk=max(*prompts, max(lanes) * _PAST_OF_A_BATCH),
        prefix_cache=False,
    )

    def prefill(tokens: list[int]) -> None:
        engine.add(tokens, max_new_tokens=1)
        while engine.busy:
            engine.step()

    for length in prompts:
        run = functools.partial(prefill, _tokens(model, length))
        yield StepTime("prefill", length, 0, _median_ms(run, prefills))
    for count in lanes:
        start = past if count == 1 else min(past, _PAST_OF_A_BATCH)
        yield StepTime("decode", 1, start, _time_decoding(engine, count, start, steps), count)


class _BlindDrafter:
    """Guesses at no cost. A step takes as long however many guesses stand, but for their commit."""

    def prepare(self, lanes: int, capacity: int) -> None:
        """There is nothing to allocate."""

    def propose(
        self, requests: Mapping[int, Request], counts: Mapping[int, int]
    ) -> dict[int, Draft]:
        return {lane: Draft([*range(counts[lane])]) for lane in requests}


def _time_verifying(model: ModelFolder, device: Device, past: int, steps: int) -> StepTime:
    engine = Engine(model.path, device=device, draft=_BlindDrafter(), lanes=1, prefix_cache=False)
    milliseconds = _time_decoding(engine, 1, past, steps)
    return StepTime("verify and commit", model.draft_tokens + 1, past, milliseconds)


def time_rounds(
    folder: Path,
    device: Device,
    drafter: str | None,
    draft_tokens: int | None = None,
    *,
    lanes: Sequence[int] = (1,),
    steps: int = 20,
) -> list[StepTime]:
    """Median times of a round of `draft_tokens`: drafting, verifying and committing."""
    options: dict[str, Any] = {"draft": drafter, "draft_tokens": draft_tokens, "fixed_drafts": True}
    engine = Engine(folder, device=device, lanes=max(lanes), prefix_cache=False, **options)
    width, rows = engine.drafting.most + 1, []
    for count in lanes:
        past = _PREFILLS[device][0] if count == 1 else _PAST_OF_A_BATCH
        past = min(past, engine.context_length - _growth(steps, width))
        milliseconds = _time_decoding(engine, count, past, steps)
        rows.append(StepTime(f"round, {drafter}", width, past, milliseconds, count))
    return rows


def _time_plain(
    model: ModelFolder,
    device: Device,
    prompts: Sequence[int],
    past: int,
    prefills: int,
    steps: int,
) -> list[StepTime]:
    decoder = PlainDecoder(model, device, library=False)

    def prefill(tokens: list[int]) -> None:
        decoder.restart()
        decoder.advance(tokens)

    runs = {length: functools.partial(prefill, _tokens(model, length)) for length in prompts}
    rows = [StepTime("prefill", n, 0, _median_ms(run, prefills)) for n, run in runs.items()]
    prefill(_tokens(model, past))
    return [*rows, StepTime("decode", 1, past, _median_ms(lambda: decoder.advance([0]), steps))]
