"""A short run of a fresh export."""

import os
from pathlib import Path

import numpy as np

from ortgdn.errors import OrtgdnError
from ortgdn.export.options import ExportOptions
from ortgdn.folder import ModelFolder
from ortgdn.generate.decoder import Decoder
from ortgdn.generate.device import Execution
from ortgdn.generate.lanes import Lanes
from ortgdn.runtime import cuda_problem

_TOKENS = 8
_CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


def reason_to_skip(options: ExportOptions, weight_bytes: int) -> str | None:
    if options.device == "cuda" and (problem := cuda_problem()):
        return f"CUDA cannot run here ({problem})"
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if _CGROUP_LIMIT.exists() and (limit := _CGROUP_LIMIT.read_text().strip()).isdigit():
        memory = min(memory, int(limit))
    # Loading holds the weights as stored and as packed, and on the CPU packs them as float32.
    widened = options.device == "cpu" and options.dtype != "fp32" and not options.quantize
    if weight_bytes * (5 if widened else 3) > memory:
        return "the model may not fit in this machine's memory"
    return None


def self_check(folder: Path, options: ExportOptions) -> float:
    """Run a prompt whole, and in pieces beside padding. Returns the logits' relative difference."""
    # Quantised products have no quick form without packing.
    execution = Execution(cuda_graphs=False, pack_weights=options.quantize is not None)
    decoder = Decoder(ModelFolder.open(folder), options.device, execution)
    prompt = np.random.default_rng(0).integers(decoder.folder.vocab_size, size=_TOKENS).tolist()
    lanes = Lanes(decoder, 2, _TOKENS + 4)
    whole = lanes.prefill(0, prompt).values()[0][-1]
    lanes.prefill(1, prompt[:-2])
    pieces = lanes.advance({0: prompt[:4], 1: prompt[-2:]}).values()[1][-1]

    error = float(np.linalg.norm(pieces - whole) / (np.linalg.norm(whole) + 1e-30))
    if not np.isfinite(error):
        raise OrtgdnError(
            "the exported model gives logits that are not finite: the checkpoint is damaged, or "
            "overflows this --dtype (--no-check keeps the export anyway)"
        )
    # Rounding differs between the two runs, and can change which expert a token goes to.
    exact = options.device == "cpu" and not options.quantize
    if error > (0.01 if exact else 0.25):
        raise OrtgdnError(
            f"the exported model's logits differ by {error:.0%} between a whole prompt and its "
            "pieces: please report this (--no-check keeps the export anyway)"
        )
    return error
