"""The library's GroupQueryAttention, and its fallback, against the reference."""

import numpy as np
import onnx_ir as ir
import pytest

from ortgdn.fusions.attention import write_attention
from ortgdn.graph.builder import Builder
from support.op_case import F32, Case
from support.op_inputs import ints
from support.op_runner import CPU, REFUSAL, Runner, needs_stock_ops

# Each row's past, the new tokens, the cache's length and the total length.
STEPS = {
    "prompt": ([0, 0], 70, 0, 70),
    "decode": ([130, 3, 0], 1, 130, 131),
    "one row goes on": ([9], 5, 9, 14),
    "a batch goes on": ([140, 0, 7], 5, 140, 145),
    "prompt in a fixed cache": ([0, 0], 6, 50, 6),
    "decode in a fixed cache": ([49, 2], 1, 50, 50),
    "a batch in a fixed cache": ([20, 2], 4, 50, 24),
}


def step_case(step, pairs=8, size=32):
    pasts, tokens, length, total = STEPS[step]
    random, rows = np.random.default_rng(0), len(pasts)

    def cache():
        held = np.arange(length)[:, None] < np.reshape(pasts, (rows, 1, 1, 1))
        return random.standard_normal((rows, 2, length, size), F32) * held

    def heads(count):
        return random.standard_normal((rows, tokens, count * size), F32)

    angles = random.uniform(0, 7, (150, pairs)).astype(F32)
    inputs = {"query": heads(6), "key": heads(2), "value": heads(2)}
    inputs |= {"past_key": cache(), "past_value": cache()}
    inputs["seqlens_k"] = ints([past + tokens - 1 for past in pasts])
    inputs["total_sequence_length"] = np.array(total, np.int32)
    inputs |= {"cos_cache": np.cos(angles), "sin_cache": np.sin(angles)} if pairs else {}
    attributes = {"num_heads": 6, "kv_num_heads": 2, "do_rotary": int(pairs > 0)}
    return Case("GroupQueryAttention", inputs, attributes)


def with_fallback(case):
    model = ir.from_proto(case.model())
    model.opset_imports["com.microsoft"] = 1
    made = write_attention(Builder("a"), model, model.graph.inputs, **case.attributes)
    model.graph.node(0).overload = made.overload
    return ir.to_proto(model).SerializeToString()


def check(runner, case, **options):
    """A cache that need not grow is its own output too."""
    execution = runner.bind(case, **options)
    if case.shapes["present_key"] == case.inputs["past_key"].shape:
        for kind in ("key", "value"):
            shared = execution.outputs[f"present_{kind}"] = execution.inputs[f"past_{kind}"]
            shared.bind(execution.binding.bind_output, f"present_{kind}")
    case.assert_matches(execution.run())


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(("pairs", "size"), [(8, 32), (0, 16), (32, 256)])
def test_steps(step, pairs, size):
    case = step_case(step, pairs, size)
    CPU.check(case)
    check(CPU, case)


@needs_stock_ops
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("pairs", [8, 0])
def test_the_fallback(step, pairs):
    case, stock = step_case(step, pairs), Runner("cpu", library=False)
    check(stock, case, session=stock.new_session(with_fallback(case)))


GOOD = step_case("decode")
REFUSED = [
    ("positions of row 0", GOOD.with_values(seqlens_k=[131, 3, 0])),
    ("positions of row 1", GOOD.with_values(seqlens_k=[5, -1, 0])),
    ("positions of row 0", GOOD.with_values(total_sequence_length=-4)),
    ("positions of row 2", GOOD.with_values(seqlens_k=[0, 0, 140], total_sequence_length=145)),
    (
        "cos_cache only 9",
        GOOD.with_inputs(**dict.fromkeys(["cos_cache", "sin_cache"], np.ones((9, 8), F32))),
    ),
    ("sin_cache must be given", GOOD.without_inputs("sin_cache")),
    ("multiple of kv_num_heads", GOOD.with_attributes(num_heads=5)),
    ("past_value must be", GOOD.with_inputs(past_value=GOOD.inputs["past_value"][:, :, 1:].copy())),
    ("key must be", GOOD.with_inputs(key=GOOD.inputs["query"])),
]


@pytest.mark.parametrize(("message", "case"), REFUSED, ids=[message for message, _ in REFUSED])
def test_refusals(message, case):
    with pytest.raises(REFUSAL, match=message):
        CPU.launch_unbound(case)
