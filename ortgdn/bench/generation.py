"""Whole generations, by drafter and lanes."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ortgdn.generate.generator import Generator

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
    *,
    drafters: Sequence[str | Path | None] = (None, "ngram"),
    lanes: Sequence[int] = (1, 2, 4, 8),
    prompts: Sequence[str] = PROMPTS,
    new_tokens: int = 128,
    repeats: int = 3,
    draft_tokens: int | None = None,
    fixed_drafts: bool = False,
) -> list[Throughput]:
    """The median run's speed at generating from all `prompts`, prefill included.

    It samples, because greedy text soon loops, and any drafter can guess a loop.
    """
    rows = []
    for drafter in drafters:
        for count in lanes:
            generator = Generator(
                folder,
                draft=drafter,
                draft_tokens=draft_tokens,
                lanes=count,
                fixed_drafts=fixed_drafts,
                prefix_cache=False,
            )
            _, *runs = (  # the first allocates and records graphs
                generator.generate(
                    prompts,
                    max_new_tokens=new_tokens,
                    temperature=0.8,
                    top_k=20,
                    seed=0,
                    stop_tokens=(),
                )
                for _ in range(1 + repeats)
            )
            run = sorted(runs, key=lambda run: run.seconds)[repeats // 2]
            speed = run.tokens_per_second, run.target_calls, run.mean_accepted_length
            repetition = sum(_repetition(result.tokens) for result in run.results) / len(prompts)
            rows.append(Throughput(count, Path(drafter or "none").name, *speed, repetition))
    return rows


def _repetition(tokens: Sequence[int]) -> float:
    runs = [tuple(tokens[start : start + _RUN]) for start in range(len(tokens) - _RUN + 1)]
    return 1 - len(set(runs)) / len(runs) if runs else 0.0
