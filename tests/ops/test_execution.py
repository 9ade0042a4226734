"""How the kernels behave inside a runtime: streams, graphs, threads and memory."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

from support.memory import needs_proc, resident_bytes
from support.op_case import BF16, F16, F32, assert_same_bits
from support.op_inputs import (
    MIXED,
    SMALL,
    TUNED,
    Heads,
    commit_case,
    conv_case,
    ints,
    mixer_case,
    norm_case,
    offsets,
    qwen_case,
    varlen_case,
)
from support.op_runner import CUDA, Runner, capturing


def one_of_each(dtype, steps, heads=TUNED):
    return [
        conv_case(dtype, (2, steps), 1100, activation="silu", channels_last=1),
        varlen_case(dtype, [steps, 0, 2], 256),
        norm_case(dtype, (steps, heads.value_width), heads.value_size),
        qwen_case(dtype, (2, steps), heads),
        mixer_case(dtype, (2, steps), heads),
        commit_case(dtype, [1, 4], heads),
    ]


@pytest.mark.parametrize("steps", [1, 8, 300])
def test_runs_are_bit_identical(each_path, steps):
    for case in one_of_each(BF16, steps):
        execution = each_path.bind(case)
        first = execution.run()
        for _ in range(4):
            assert_same_bits(first, execution.run())
        assert_same_bits(first, each_path.run(case, in_place=True))


@pytest.mark.parametrize("steps", [1, 500])
def test_the_thread_count_changes_no_bit(steps):
    for case in one_of_each(F32, steps, Heads(19, 38, 16, 24)):
        alone = Runner("cpu", threads=1).check(case)
        for threads in (3, 16):
            assert_same_bits(alone, Runner("cpu", threads=threads).run(case))


def test_the_callers_floating_point_mode_is_restored():
    Runner("cpu", threads=1).check(mixer_case(F32, (1, 20)))
    assert np.float32(1e-38) * np.float32(0.01) > 0


def test_concurrent_runs_on_one_session(runner):
    cases = [mixer_case(F16, (2, steps), TUNED, seed=steps) for steps in (1, 8, 70, 130)]
    session = runner.session(cases[0])
    expected = [runner.check(case) for case in cases]

    def repeat(case, first):
        for _ in range(25):
            outputs = dict(zip(first, session.run(None, case.inputs), strict=True))
            assert_same_bits(first, outputs)

    with ThreadPoolExecutor(len(cases)) as pool:
        list(pool.map(repeat, cases, expected))


@needs_proc
def test_memory_stays_flat_over_10000_runs(runner):
    """On a GPU, leaked scratch would exhaust the arena's limit."""
    limited = replace(runner, threads=1, cuda_options=(("gpu_mem_limit", str(256 << 20)),))
    cases = [mixer_case(F16, (1, steps), Heads(1, 2, 128, 128)) for steps in (1, 65)]
    executions = [limited.bind(case) for case in cases]

    def run(times):
        for i in range(times):
            executions[i % 2].session.run_with_iobinding(executions[i % 2].binding)

    run(500)
    before = resident_bytes()
    run(10_000)
    assert resident_bytes() - before < 1 << 20
    for case, execution in zip(cases, executions, strict=True):
        case.assert_matches(execution.run())


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [1, 8, 200])
def test_dependent_launch_changes_no_bit(steps):
    without = Runner("cuda", environment=(("ORTGDN_CUDA_PDL", "0"),))
    for case in [*one_of_each(BF16, steps), mixer_case(BF16, MIXED, TUNED)]:
        assert_same_bits(CUDA.run(case, in_place=True), without.run(case, in_place=True))


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [1, 8, 200])
@pytest.mark.parametrize("index", range(6))
def test_graph_replay_advances_state_in_place_once_a_step(steps, index):
    """ONNX Runtime's first run executes the model several times, to warm up and to capture. So the
    caller sets the states after it, and from then on every step must count exactly once."""
    case = one_of_each(BF16, steps)[index]
    plain, graph = CUDA.bind(case, in_place=True), capturing(case, in_place=True)
    graph.launch()
    for name in case.past_of.values():
        graph.inputs[name].write(case.inputs[name])
    for _ in range(4):
        assert_same_bits(plain.run(), graph.run())


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [SMALL, TUNED])
@pytest.mark.parametrize(
    "batches",
    [[[1, 1, 1], [3, 0, 0], [0, 1, 2]], [[70, 1, 8], [0, 79, 0], [8, 6, 65], [26, 27, 26]]],
)
def test_metadata_may_change_between_graph_replays(heads, batches):
    capture = {"state_update_capacity": 4}
    for first in [
        varlen_case(F16, batches[0], heads.channels, **capture),
        qwen_case(F16, batches[0], heads, **capture),
        mixer_case(F16, batches[0], heads, slots=[0, 1, 2], pool_rows=4, **capture),
        mixer_case(F16, (3, sum(batches[0])), heads).with_inputs(lengths=ints(batches[0])),
        commit_case(F16, [1, 1, 1], heads, slots=[0, 1, 2], pool_rows=4),
    ]:
        execution = capturing(first)
        first.assert_matches(execution.run())
        for i, lengths in enumerate(batches):
            metadata = {
                "cumulative_sequence_length": offsets(lengths),
                "cu_seqlens": offsets(lengths),
                "lengths": ints(lengths),
                "state_slots": np.roll(ints([3, -1, 0]), i),
                "capture_count": np.roll(ints([4, 0, 2]), i),
                "accepted": np.roll(ints([4, 0, 2]), i),
            }
            changed = {name: metadata[name] for name in metadata.keys() & first.inputs.keys()}
            for name, values in changed.items():
                execution.inputs[name].write(values)
            first.with_inputs(**changed).assert_matches(execution.run())


def between_matmuls(case):
    """The mixer's model with slow identity MatMuls before its projection and after its output."""
    model = case.model()
    (mixer,) = model.graph.node
    mixer.input[0], mixer.output[0] = "projected", "mixed"
    before = helper.make_node("MatMul", ["projection", "wide"], ["widened"])
    narrow = helper.make_node("MatMul", ["widened", "narrow"], ["projected"])
    after = helper.make_node("MatMul", ["mixed", "same"], ["output"])
    width = case.inputs["projection"].shape[-1]
    identities = {
        "wide": np.eye(width, 4096, dtype=F16),
        "narrow": np.eye(4096, width, dtype=F16),
        "same": np.eye(case.expected["output"].shape[-1], dtype=F16),
    }
    graph = helper.make_graph(
        [before, narrow, mixer, after],
        "between_matmuls",
        model.graph.input,
        model.graph.output,
        [numpy_helper.from_array(x, name) for name, x in identities.items()],
        value_info=[helper.make_tensor_value_info("mixed", TensorProto.FLOAT16, None)],
    )
    model.graph.CopyFrom(graph)
    return model.SerializeToString()


@pytest.mark.gpu
@pytest.mark.parametrize("steps", [1, 200])
def test_kernels_keep_their_place_on_a_user_stream(steps):
    """Inputs alternate, so a kernel that ran early would read the other run's projection."""
    torch = pytest.importorskip("torch")
    cases = [mixer_case(F16, (2, steps), TUNED, seed=seed) for seed in range(2)]
    expected = [CUDA.check(case) for case in cases]
    model = between_matmuls(cases[0])

    def repeat(stream):
        runner = Runner("cuda", cuda_options=(("user_compute_stream", str(stream.cuda_stream)),))
        session = runner.new_session(model)
        for i in range(200):
            (output,) = session.run(["output"], cases[i % 2].inputs)
            np.testing.assert_array_equal(output, expected[i % 2]["output"])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(repeat, [torch.cuda.Stream(), torch.cuda.Stream()]))
