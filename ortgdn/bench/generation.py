"""Whole generations, by drafter and lanes."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ortgdn.bench.decoders import open_decoder
from ortgdn.folder import ModelFolder
from ortgdn.generator import Generator
from ortgdn.runtime import Device
from ortgdn.tokenizer import Tokenizer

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
_TEMPERATURE, _TOP_K = 0.8, 20
_RUN = 8


@dataclass(frozen=True)
class Throughput:
    lanes: int
    drafter: str
    tokens_per_second: float
    target_calls: int
    mean_accepted_length: float
    repetition: float = 0.0
    """The share of the runs of 8 new tokens that their reply holds earlier too."""


def time_lanes(
    folder: Path,
    device: Device,
    *,
    drafters: Sequence[str | None],
    lanes: Sequence[int],
    new_tokens: int,
    repeats: int = 3,
    draft_tokens: int | None = None,
    fixed_drafts: bool = False,
    threads: int | None = None,
) -> list[Throughput]:
    """The median run's speed at generating from all `PROMPTS`, prefill included.

    It samples, because greedy text soon loops, and any drafter can guess a loop.
    """
    rows = []
    for drafter in drafters:
        for count in lanes:
            generator = Generator(
                folder,
                device=device,
                draft=drafter,
                draft_tokens=draft_tokens,
                lanes=count,
                fixed_drafts=fixed_drafts,
                threads=threads,
                prefix_cache=False,
            )
            _, *runs = (  # the first allocates and records graphs
                generator.generate(
                    PROMPTS,
                    max_new_tokens=new_tokens,
                    temperature=_TEMPERATURE,
                    top_k=_TOP_K,
                    seed=0,
                    stop_tokens=(),
                )
                for _ in range(1 + repeats)
            )
            run = sorted(runs, key=lambda run: run.seconds)[repeats // 2]
            speed = run.tokens_per_second, run.target_calls, run.mean_accepted_length
            repetition = statistics.mean(_repetition(result.tokens) for result in run.results)
            rows.append(Throughput(count, Path(drafter or "none").name, *speed, repetition))
    return rows


def time_stock(
    folder: Path, device: Device, *, new_tokens: int, threads: int | None = None
) -> Throughput:
    """As `time_lanes` without the library: one run, in one lane, that samples on the host."""
    decoder = open_decoder(folder, device, library=False, threads=threads)
    tokenizer, random = Tokenizer(ModelFolder.open(folder).path), np.random.default_rng(0)

    def reply(prompt: str, length: int) -> list[int]:
        decoder.reset()
        tokens: list[int] = []
        while len(tokens) < length:
            logits = decoder.step([tokens[-1:] or tokenizer.encode(prompt)])[0, -1]
            top = np.argpartition(logits, -_TOP_K)[-_TOP_K:]
            weights = np.exp((logits[top] - logits[top].max()) / _TEMPERATURE)
            tokens.append(int(random.choice(top, p=weights / weights.sum())))
        return tokens

    reply(PROMPTS[0], 2)  # to warm up
    began = time.perf_counter()
    replies = [reply(prompt, new_tokens) for prompt in PROMPTS]
    calls, seconds = len(PROMPTS) * new_tokens, time.perf_counter() - began
    return Throughput(
        1, "none", calls / seconds, calls, 1.0, statistics.mean(map(_repetition, replies))
    )


def _repetition(tokens: Sequence[int]) -> float:
    runs = [tuple(tokens[start : start + _RUN]) for start in range(len(tokens) - _RUN + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0
