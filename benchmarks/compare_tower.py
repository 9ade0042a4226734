"""Times the 0.8B's vision tower on the CPU beside transformers', on the same random weights:
python benchmarks/compare_tower.py [SIDE [ROUNDS]]"""

import sys
import time
from collections.abc import Callable

import numpy as np
import safetensors.torch
import torch
import transformers

from ortgdn import machine
from ortgdn.bench.random_model import export_tower, write_random_tower
from ortgdn.scratch import temporary_folder
from ortgdn.vision.patches import Patches
from ortgdn.vision.tower import Tower


def seconds_of(step: Callable[[], object]) -> tuple[float, float]:
    wall, processor = time.perf_counter(), time.process_time()
    step()
    return time.perf_counter() - wall, time.process_time() - processor


def main(side: int = 1024, rounds: int = 3) -> None:
    torch.set_num_threads(machine.cores())
    with temporary_folder() as scratch, torch.inference_mode():
        checkpoint = write_random_tower(scratch / "checkpoint", "0.8b")
        file, settings = export_tower(checkpoint, "cpu")
        config = transformers.Qwen3_5Config.from_pretrained(checkpoint).vision_config
        theirs = transformers.AutoModel.from_config(config, attn_implementation="sdpa").eval()
        weights = safetensors.torch.load_file(checkpoint / "model.safetensors")
        theirs.load_state_dict({n.removeprefix("model.visual."): x for n, x in weights.items()})
        pixels = np.random.default_rng(0).integers(256, size=(1, side, side, 3), dtype=np.uint8)
        ours, (values, grid) = Tower(file, settings, "cpu"), Patches(settings, "cpu")(pixels)
        inputs = values.numpy(), grid
        steps = {
            "ortgdn": lambda: ours(pixels),
            "transformers": lambda: theirs(*map(torch.from_numpy, inputs)).pooler_output.numpy(),
        }
        got, expected = (step() for step in steps.values())
        print(
            f"relative difference {np.linalg.norm(got - expected) / np.linalg.norm(expected):.1e}"
        )
        times = [[seconds_of(step) for step in steps.values()] for _ in range(rounds)]
    for name, runs in zip(steps, np.swapaxes(times, 0, 1), strict=True):
        wall, processor = np.median(runs, axis=0)
        print(f"{name}: {wall:.1f} s, and {processor:.1f} s of processor time")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
