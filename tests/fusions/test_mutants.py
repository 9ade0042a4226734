"""Each mutant of a model is declined or keeps its meaning.

`ORTGDN_MUTANTS=500 pytest tests/fusions/test_mutants.py -s` runs the whole set.
"""

import contextlib
import itertools
import os
from collections import Counter

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ortgdn.plain.interface import Interface, StepSizes
from ortgdn.runtime import create_session
from ortgdn.verify.outputs import relative_error
from support.decoders import run
from support.fusing import fused, statuses
from support.mutants import Mutant
from support.source_graphs import Source

COUNT = int(os.environ.get("ORTGDN_MUTANTS", "30"))
EXPORTS = [
    *("dynamo_next_decode", "dynamo_q35_decode", "dynamo_q35_prefill_2l", "legacy_q35_decode"),
    *("genai0132_cpu_fp32", "genai018_cpu_fp32", "genai018_cuda_fp16_gdn"),
    *("hf_q35_gen_decode", "hf_q35_multi_decode"),
    *("mobius_default", "mobius_standard", "opset27_k2v2_expanded", "opset27_k2v2_ops"),
]
SOURCES = [
    Source(layers=2),
    Source("loop", layers=2, qk_norm="clamp"),
    Source("linear_attention", conv="op", layers=2),
]


def feed(graph, batch, length):
    interface = Interface(graph)
    sizes = interface.fixed_batch or batch, interface.fixed_length or length
    made = interface.feed(StepSizes(*sizes, head_size=64), {})
    random = np.random.default_rng(0)
    for name, array in made.items():
        if "conv" in name or "recurrent" in name:
            made[name] = random.normal(0, 0.3, array.shape).astype(array.dtype)
    return made


def source_results(mutant, proto):
    """Feeds and outputs at the sizes that the mutant supports."""
    results = []
    with contextlib.suppress(Exception):
        session = create_session(proto.SerializeToString(), library=False)
        for size in mutant.sizes:
            inputs = feed(mutant.model.graph, *size)
            results.append((inputs, run(session, inputs)))
    return results


def difference(actual, expected):
    """NaN spreads further in some algorithms than in others, so only its presence must agree."""
    return max(
        relative_error(actual[name], array)
        if np.isfinite(array).all()
        else float(np.isfinite(actual[name]).all())
        for name, array in expected.items()
    )


def check(models, count):
    outcomes, wrong = Counter(), []
    for seed in itertools.count():
        if outcomes.total() == count:
            break
        name, original, tolerance = models[seed // 2 % len(models)]
        try:
            mutant = Mutant(ir.from_proto(original), seed)
        except ValueError:  # the layer has no node for this change
            continue
        proto = ir.to_proto(mutant.model)
        if not (expected := source_results(mutant, proto)):
            continue
        result, report = fused(proto)
        outcomes[mutant.name, "declined" if "declined" in statuses(report) else "fused"] += 1
        left = {node.name for node in ir.from_proto(result).graph.all_nodes()}
        session = create_session(result.SerializeToString(), library="fused" in statuses(report))
        error = max(difference(run(session, inputs), outputs) for inputs, outputs in expected)
        if error > tolerance or (mutant.marker and mutant.marker not in left):
            wrong.append((name, seed, mutant.name, error, statuses(report)))
    print(*sorted(outcomes.items()), sep="\n")
    assert not wrong
    assert {outcome for _, outcome in outcomes} == {"declined", "fused"}


@pytest.mark.timeout(600 + 3 * COUNT)
def test_mutants_of_real_exports(test_data):
    def read(name):
        return onnx.load(test_data / "exports" / name / "model.onnx")

    check([(name, read(name), 3e-2 if "fp16" in name else 1e-3) for name in EXPORTS], COUNT)


@pytest.mark.timeout(600 + 3 * COUNT)
def test_mutants_of_generated_models():
    check([(source, source.proto(), 1e-3) for source in SOURCES], COUNT)
