"""Whole-model timings of a decoder folder in onnxruntime-genai's layout."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ortgdn.export import export
from ortgdn.export.options import Dtype, Quantize
from ortgdn.export.synthetic import write_random_checkpoint
from ortgdn.folder import MOST_DRAFT_TOKENS, ModelFolder
from ortgdn.generate.decoder import Decoder
from ortgdn.generate.device import Execution
from ortgdn.generate.generator import Generator
from ortgdn.generate.lanes import Lanes
from ortgdn.runtime import Device

PROMPTS = (
    "import os\n\ndef read_config(path):\n",
    "class Stack:\n    def __init__(self):\n",
    "def add(a, b):\n    return a + b\n\ndef sub(a, b):\n",
    "def parse(text):\n",
    "import sys\n\n\ndef main(argv):\n",
    "class Reader(Base):\n    def close(self):\n",
    "for index, line in enumerate(lines):\n",
    "def test_empty_input():\n",
)
_PREFILLS: dict[Device, tuple[int, ...]] = {"cuda": (2048, 8192), "cpu": (512,)}
_WARM_UPS = 2


@dataclass(frozen=True)
class StepTime:
    step: str
    """`prefill`, `decode` or `verify and commit`."""
    tokens: int
    past: int
    milliseconds: float


@dataclass(frozen=True)
class Throughput:
    lanes: int
    drafter: str
    tokens_per_second: float
    target_calls: int
    mean_accepted_length: float


def export_random_model(
    folder: Path, device: Device, dtype: Dtype | None = None, quantize: Quantize | None = None
) -> Path:
    """Export random weights of Qwen3.5-0.8B's geometry, able to verify 8 tokens, under `folder`."""
    checkpoint = folder / "checkpoint"
    if not checkpoint.exists():
        write_random_checkpoint(checkpoint)
    return export(
        checkpoint,
        folder / "-".join(filter(None, (device, dtype, quantize))),
        device=device,
        dtype=dtype,
        quantize=quantize,
        draft_tokens=MOST_DRAFT_TOKENS,
        check=False,
    ).folder


def time_steps(
    folder: Path,
    device: Device,
    *,
    library: bool = True,
    prompts: Sequence[int] = (),
    prefills: int = 5,
    steps: int = 50,
) -> list[StepTime]:
    """Median times of one sequence's steps, uploading their token ids and mask included.

    Each prompt runs in one piece, cut to the context length. The other steps follow the shortest,
    and on CUDA they replay graphs. Verifying is timed if the model captures updates and `library`
    is there to commit them.
    """
    decoder = Decoder(ModelFolder.open(folder), device, Execution(library=library))
    width, context = decoder.verify_tokens, decoder.folder.context_length
    growth = (_WARM_UPS + steps) * width
    prompts = sorted({min(length, context) for length in prompts or _PREFILLS[device]})
    past = min(prompts[0], max(context - growth, 1))
    lanes = Lanes(decoder, 1, max(*prompts, past + growth))
    ids = np.random.default_rng(0).integers(decoder.folder.vocab_size, size=lanes.capacity).tolist()

    def timed(step: str, tokens: int, start: int, run: Callable[[list[int]], object]) -> StepTime:
        if start:
            lanes.prefill(0, ids[:start])
        times = []
        for _ in range(_WARM_UPS + (steps if start else prefills)):
            began = time.perf_counter()
            run(ids[:tokens])
            times.append((time.perf_counter() - began) * 1e3)
        return StepTime(step, tokens, start, statistics.median(times[_WARM_UPS:]))

    def verify(tokens: list[int]) -> None:
        lanes.peek({0: tokens})
        lanes.commit({0: len(tokens)})

    rows = [timed("prefill", n, 0, lambda new: lanes.prefill(0, new, len(new))) for n in prompts]
    rows.append(timed("decode", 1, past, lambda new: lanes.advance({0: new})))
    if width > 1 and library:
        rows.append(timed("verify and commit", width, past, verify))
    return rows


def time_lanes(
    folder: Path,
    *,
    drafters: Sequence[str | Path | None] = (None, "ngram"),
    lanes: Sequence[int] = (1, 2, 4, 8),
    prompts: Sequence[str] = PROMPTS,
    new_tokens: int = 128,
    repeats: int = 3,
) -> list[Throughput]:
    """The median run's speed at greedy generation from all `prompts`, prefill included."""
    rows = []
    for drafter in drafters:
        for count in lanes:
            generator = Generator(folder, draft=drafter, lanes=count)
            _, *runs = (  # the first allocates and records graphs
                generator.generate(prompts, max_new_tokens=new_tokens, stop_tokens=())
                for _ in range(1 + repeats)
            )
            run = sorted(runs, key=lambda run: run.seconds)[repeats // 2]
            name = Path(drafter or "none").name
            rows.append(
                Throughput(
                    count, name, run.tokens_per_second, run.target_calls, run.mean_accepted_length
                )
            )
    return rows
