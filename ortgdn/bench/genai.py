"""Folders timed in onnxruntime-genai's own runtime, with the providers that their configs name."""

import json
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ortgdn.bench.decoders import PREFILLS, StepTime
from ortgdn.errors import OrtgdnError
from ortgdn.folder import ModelFolder
from ortgdn.machine import cores
from ortgdn.runtime import require_cuda

_TURNS, _STEPS = 4, 32


def time_genai(
    paths: Sequence[Path], prompts: Sequence[int] = (), threads: int | None = None
) -> list[list[StepTime]]:
    """For each folder, the median time to each prompt's first token, and of a greedy step after
    the shortest. The folders take turns, and the first turn does not count."""
    folders = [ModelFolder.open(path) for path in paths]
    if any(folder.provider == "cuda" for folder in folders):
        require_cuda()
    try:
        import onnxruntime_genai as og
    except ImportError as error:
        raise OrtgdnError("--genai needs `pip install --no-deps onnxruntime-genai`") from error
    room = min(folder.context_length for folder in folders) - _STEPS - 1
    lengths = sorted({min(length, room) for length in prompts or PREFILLS[folders[0].provider]})
    vocabulary = min(folder.vocab_size for folder in folders)
    rows: list[list[StepTime]] = [[] for _ in folders]
    try:
        models = [_load(og, folder.path, threads) for folder in folders]
        for length in lengths:
            prompt = np.random.default_rng(0).integers(vocabulary, size=length).tolist()
            steps = _STEPS if length == lengths[0] else 0
            turns = [[_run(og, model, prompt, steps) for model in models] for _ in range(_TURNS)]
            for own, runs in zip(rows, zip(*turns[1:], strict=True), strict=True):
                own.append(StepTime("prefill", length, 0, statistics.median(r[0] for r in runs)))
                if steps:
                    step = statistics.median(each for run in runs for each in run[1:])
                    own.append(StepTime("decode", 1, length, step))
    except RuntimeError as error:
        raise OrtgdnError(f"onnxruntime-genai failed: {error}") from error
    return [sorted(own, key=lambda row: row.past) for own in rows]


def _load(og: Any, folder: Path, threads: int | None) -> Any:
    config = og.Config(str(folder))
    options = {"intra_op_num_threads": threads or cores()}
    config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
    return og.Model(config)


def _run(og: Any, model: Any, prompt: list[int], steps: int) -> list[float]:
    """The milliseconds until the first token is on the host, and then until each next one."""
    parameters, length = og.GeneratorParams(model), len(prompt) + 1 + steps
    parameters.set_search_options(min_length=length, max_length=length, do_sample=False)
    generator = og.Generator(model, parameters)
    times = [time.perf_counter()]
    generator.append_tokens(prompt)
    for _ in range(1 + steps):
        generator.generate_next_token()
        generator.get_next_tokens()
        times.append(time.perf_counter())
    return [float(seconds * 1e3) for seconds in np.diff(times)]
