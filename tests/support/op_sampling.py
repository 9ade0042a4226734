"""Seeded, valid cases for `Sample`, and their check."""

import numpy as np

from support.op_case import F32, Case
from support.op_inputs import ints

SETTINGS = {
    "temperature": 0,
    "top_p": 1,
    "min_p": 0,
    "presence": 0,
    "frequency": 0,
    "repetition": 1,
}


def logits(rows, size, dtype=F32):
    return (3 * np.random.default_rng(size).standard_normal((rows, size))).astype(dtype)


def sample_case(logits, rows=None, **inputs):
    """`rows` are dicts of `SETTINGS`, `top_k`, `seed`, `position`, `alternatives`, `adjustments`
    (from token to count and bias), `allowed` (tokens) and `proposal`."""
    size = logits.shape[-1]
    inputs = {"logits": logits, **{name: ints(values) for name, values in inputs.items()}}
    if rows is None:
        return Case("Sample", inputs)
    options, adjustments, masks, proposals = [], [], [], []
    for index, row in enumerate(rows):
        own = [(token, *entry) for token, entry in row.get("adjustments", {}).items()]
        seed = np.array([row.get("seed", index)], np.uint64).view(np.int32)
        options.append([row.get("top_k", 0), *seed, row.get("alternatives", -1)])
        options[-1] += len(adjustments), len(own)
        options[-1].append(len(masks) if "allowed" in row else -1)
        options[-1].append(len(proposals) if "proposal" in row else -1)
        adjustments += own
        if "allowed" in row:
            bits = np.isin(np.arange(size + -size % 32), row["allowed"])
            masks.append(np.packbits(bits, bitorder="little").view(np.int32))
        proposals += [row["proposal"]] if "proposal" in row else []
    inputs |= {
        "settings": np.array([[row.get(k, v) for k, v in SETTINGS.items()] for row in rows], F32),
        "options": ints(options),
        "positions": ints([row.get("position", 7) for row in rows]),
        "adjustments": ints([entry[:2] for entry in adjustments]).reshape(-1, 2),
        "biases": np.array([entry[2] for entry in adjustments], F32),
        "masks": ints(masks).reshape(-1, -(-size // 32)),
        "proposals": np.array(proposals, F32).reshape(-1, size),
    }
    return Case("Sample", inputs)


def check_sample(runner, case):
    outputs, expected = runner.run(case), case.expected
    for name in ("tokens", "accepted"):
        assert outputs[name].tolist() == expected[name].tolist()
    for row, wanted in enumerate(case.inputs.get("options", np.zeros((0, 8), int))[:, 3]):
        if wanted >= 0 and expected["tokens"][row] >= 0:
            ours, theirs = (each["logprobs"][row, : 1 + wanted] for each in (outputs, expected))
            np.testing.assert_allclose(ours, theirs, atol=2e-5)
            ours, theirs = (each["alternatives"][row, :wanted] for each in (outputs, expected))
            assert ours.tolist() == theirs.tolist()
    return outputs
