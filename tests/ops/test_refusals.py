"""Wrong shapes, types, attributes and metadata: an error that names the culprit, never a crash."""

import pytest

from support.op_case import F16, F32
from support.op_inputs import (
    SMALL,
    TUNED,
    commit_case,
    conv_case,
    delta_case,
    ints,
    mixer_case,
    norm_case,
    qwen_case,
    varlen_case,
)
from support.op_runner import CPU, CUDA, PORTABLE_CUDA, REFUSAL

CONV = conv_case(F32, (2, 5), channels_last=1)
VARLEN = varlen_case(F32, [3, 2], state_update_capacity=2)
NORM = norm_case(F32, (2, 48), 24)
DELTA = qwen_case(F32, (2, 5), packed=False, state_update_capacity=2)
PACKED = qwen_case(F32, [3, 2])
MIXER = mixer_case(F32, (2, 5), separate=("z", "gates"), state_update_capacity=2).with_inputs(
    lengths=ints([5, 1]), capture_count=ints([1, 1]), state_slots=ints([1, 0])
)
RAGGED_MIXER = mixer_case(F32, [3, 2])
COMMIT = commit_case(F32, [1, 2], slots=[1, 0])


def each(case, *names):
    return [pytest.param(case, name, id=f"{case.op}-{name}") for name in names or case.inputs]


def port(name):
    """How messages spell an input."""
    variadic = COMMIT.input_names[2:]
    return rf"layers\[{variadic.index(name)}\]" if name in variadic else name


@pytest.mark.parametrize(
    ("case", "name"),
    [
        *each(CONV, "weight", "bias", "past_state"),
        *each(VARLEN),
        *each(NORM, "gate"),
        *each(DELTA),
        *each(PACKED, "cu_seqlens"),
        *each(MIXER),
        *each(COMMIT),
    ],
)
def test_wrong_rank(runner, case, name):
    with pytest.raises(REFUSAL, match=rf"{case.op}: {port(name)} must be .*, not \["):
        runner.launch_unbound(case.with_inputs(**{name: case.inputs[name][None, None]}))


@pytest.mark.parametrize(
    ("case", "name"),
    [
        *each(CONV, "bias", "past_state"),
        *each(VARLEN, "bias", "initial_state", "capture_count"),
        *each(NORM, "X", "gate"),
        *each(DELTA, "key", "decay", "beta", "initial_state", "a_log", "dt_bias", "capture_count"),
        *each(PACKED, "query"),
        *each(MIXER, *(name for name in MIXER.inputs if name != "conv_weight")),
        *each(COMMIT, "state_slots", "rows0", "conv1", "recurrent1", "rows1", "capsule1"),
    ],
)
def test_last_axis_one_short(runner, case, name):
    with pytest.raises(REFUSAL, match=rf"{case.op}: {port(name)} must be .*, not \["):
        runner.launch_unbound(case.with_inputs(**{name: case.inputs[name][..., :-1]}))


@pytest.mark.parametrize(
    ("case", "name"),
    [
        *each(VARLEN, "cumulative_sequence_length"),
        *each(DELTA, "initial_state", "a_log", "capture_count"),
        *each(MIXER, "dt_bias", "lengths"),
        *each(COMMIT, "accepted", "capsule0", "conv1", "recurrent1", "rows0"),
    ],
)
def test_wrong_type(runner, case, name):
    with pytest.raises(REFUSAL, match=rf"{case.op}.*\b{port(name)}|\b{name}\b.*{case.op}"):
        runner.launch_unbound(case.with_inputs(**{name: case.inputs[name].astype(F16)}))


@pytest.mark.parametrize(
    ("case", "name"),
    [*each(CONV, "weight"), *each(NORM, "gate"), *each(DELTA, "value", "beta"), *each(MIXER, "z")],
)
def test_float_types_that_disagree(runner, case, name):
    """ONNX Runtime refuses these itself, before the library sees the node."""
    with pytest.raises(REFUSAL, match=case.op):
        runner.launch_unbound(case.with_inputs(**{name: case.inputs[name].astype(F16)}))


@pytest.mark.parametrize(
    ("case", "name"),
    [
        *each(VARLEN, "capture_count"),
        *each(DELTA, "value", "decay", "beta", "a_log", "dt_bias", "capture_count"),
        *each(PACKED, "initial_state"),
        *each(MIXER, "past_conv", "past_recurrent"),
        *each(RAGGED_MIXER, "cu_seqlens"),
    ],
)
def test_missing_input(runner, case, name):
    with pytest.raises(REFUSAL, match=rf"{case.op}: .*{name}"):
        runner.launch_unbound(case.without_inputs(name))


@pytest.mark.parametrize(
    ("case", "name", "value"),
    [
        (CONV, "activation", "relu"),
        (CONV, "activation", 1),
        (CONV, "ndim", 2),
        (CONV, "dilation", 0),
        (CONV, "dilation", 2**40),
        (CONV, "dilation", 1.5),
        (CONV, "channels_last", 2),
        (CONV, "state_window", 9),
        (CONV, "state_length", 2),
        (CONV, "input_channels", 41),
        (CONV, "input_channel_offset", 1),
        (CONV, "input_channel_offset", -1),
        (CONV, "state_update_capacity", 9),
        (CONV.with_attributes(channels_last=0), "state_length", 4),
        (CONV.with_attributes(state_window=2), "state_update_capacity", 1),
        (VARLEN, "state_update_capacity", 0),
        (NORM, "activation", "none"),
        (NORM, "epsilon", float("nan")),
        (DELTA, "update_rule", "linear"),
        (DELTA, "update_rule", "hebbian"),
        (DELTA, "gate_activation", "none"),
        (DELTA, "beta_activation", "tanh"),
        (DELTA.with_attributes(gate_activation="kda"), "gate_lower_bound", 1.0),
        (MIXER, "num_key_heads", None),
        (MIXER, "key_head_size", 0),
        (MIXER, "qk_epsilon", -1.0),
        (MIXER, "conv_state_length", 2),
        (MIXER, "state_layout", "vv"),
        (MIXER, "state_update_capacity", 0),
        (COMMIT, "state_layout", "vv"),
    ],
    ids=lambda x: getattr(x, "op", None),
)
def test_wrong_attribute(runner, case, name, value):
    with pytest.raises(REFUSAL, match=rf"{case.op}: .*{name}"):
        runner.launch_unbound(case.with_attributes(**{name: value}))


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (
            delta_case(F32, (1, 2), SMALL._replace(key_heads=4)),
            "6 value heads .* multiple of the 4",
        ),
        (PACKED.without_inputs("cu_seqlens"), "5 tokens of query must divide evenly"),
        (DELTA.with_inputs(cu_seqlens=ints([0, 5, 10])), "cu_seqlens needs .* one token axis"),
        (RAGGED_MIXER.with_inputs(lengths=ints([1, 1])), "lengths must not be given with cu_seq"),
        (MIXER.with_attributes(key_head_size=2**30), "must be at most"),
        (NORM.with_inputs(scale=NORM.inputs["scale"][:0]), "scale must be .* with C positive"),
        (COMMIT.without_inputs("capsule1"), "four tensors a layer"),
    ],
    ids=lambda x: getattr(x, "op", None),
)
def test_inputs_that_disagree(runner, case, message):
    with pytest.raises(REFUSAL, match=message):
        runner.launch_unbound(case)


@pytest.mark.parametrize("case", [CONV, VARLEN, DELTA, MIXER, COMMIT], ids=lambda case: case.op)
@pytest.mark.parametrize("shift", [-16, 16])
def test_partial_overlap_of_states(runner, case, shift):
    for name in case.past_of:
        execution = runner.bind(case, in_place=True)
        execution.outputs[name].bind(execution.binding.bind_output, name, shift)
        with pytest.raises(REFUSAL, match="partly overlap"):
            execution.launch()


def malformed_metadata():
    """A valid case, one of its inputs, and wrong contents for that."""
    for heads in (SMALL, TUNED):
        for n in (2, 40):
            for offsets in [
                [1, n, 2 * n],
                [0, n, 2 * n - 1],
                [0, n, 2 * n + 500],
                [0, 3 * n, 2 * n],
                [0, -5, 2 * n],
                [2 * n, n, 0],
                [-(2**31), 2**31 - 1, -1],
            ]:
                yield (
                    varlen_case(F16, [n, n], heads.channels),
                    "cumulative_sequence_length",
                    offsets,
                )
                yield qwen_case(F16, [n, n], heads, state_update_capacity=2), "cu_seqlens", offsets
                yield mixer_case(F16, [n, n], heads, state_update_capacity=2), "cu_seqlens", offsets
            for lengths in [[n + 1, 1], [1, -1], [2**31 - 1, -(2**31)]]:
                yield mixer_case(F16, (2, n), heads), "lengths", lengths
            yield mixer_case(F16, (2, n), heads), "state_slots", [1, 1]
        yield commit_case(F16, [1, 2], heads), "state_slots", [0, 0]
        for accepted in [[-1, 2], [2, 5], [2**31 - 1, -(2**31)]]:
            yield commit_case(F16, [1, 2], heads), "accepted", accepted


def test_malformed_metadata_is_an_error_on_the_cpu():
    for case, name, values in malformed_metadata():
        with pytest.raises(REFUSAL, match=rf"{case.op}: {name} must"):
            CPU.launch_unbound(case.with_inputs(**{name: ints(values)}))


@pytest.mark.gpu
@pytest.mark.parametrize("runner", [CUDA, PORTABLE_CUDA], ids=["cuda", "cuda_sm80"])
def test_malformed_metadata_is_memory_safe_on_cuda(runner):
    """Reading the outputs checks their guard bands, and a valid run then checks the context."""
    for case, name, values in malformed_metadata():
        runner.run(case.with_inputs(**{name: ints(values)}), shapes=case.shapes)
    runner.check(MIXER)


@pytest.mark.gpu
@pytest.mark.parametrize("in_place", [False, True])
def test_a_bad_accepted_count_keeps_the_states_on_cuda(in_place):
    valid = commit_case(F16, [0, 3, 0], TUNED)
    bad = valid.with_inputs(accepted=ints([-1, 3, 5]))
    valid.assert_matches(CUDA.run(bad, shapes=valid.shapes, in_place=in_place))
