"""Random shapes, attributes and omissions end in the right result or in an error."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ortgdn import schemas
from support.op_case import DTYPES, F32
from support.op_inputs import (
    Heads,
    commit_case,
    conv_case,
    delta_case,
    ints,
    mixer_case,
    norm_case,
    varlen_case,
)
from support.op_runner import CPU, REFUSAL

seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)
one_of = st.sampled_from

dtypes = one_of(DTYPES)
capacities = st.integers(0, 8)
ragged = st.lists(one_of([0, 1, 2, 5, 8, 13, 40, 66]), min_size=1, max_size=4)
uniform = st.tuples(st.integers(1, 3), st.integers(0, 70))


@st.composite
def heads(draw):
    key_heads, sizes = draw(st.integers(1, 3)), st.integers(6, 70)
    size_pair = draw(st.just((128, 128)) | st.tuples(sizes, sizes))
    return Heads(key_heads, key_heads * draw(st.integers(1, 4)), *size_pair)


def some(*names):
    return st.sets(one_of(names)).map(sorted)


@st.composite
def convs(draw):
    channels, width = draw(st.integers(1, 90)), draw(st.integers(1, 6))
    dilation = draw(st.integers(1, 3))
    form = {"dilation": dilation, "activation": draw(one_of(["none", "silu"]))}
    if draw(st.booleans()):
        form |= {"channels_last": draw(st.integers(0, 1)), "state_window": draw(capacities)}
    else:
        offset = draw(st.integers(0, 9))
        form |= {
            "channels_last": 1,
            "input_channels": channels,
            "input_channel_offset": offset,
            "input_width": offset + channels + draw(st.integers(0, 9)),
            "state_length": (width - 1) * dilation + draw(st.integers(0, 3)),
            "state_channels_last": draw(st.integers(-1, 1)),
            "state_update_capacity": draw(capacities),
        }
    case = conv_case(draw(dtypes), draw(uniform), channels, width, **form)
    return case.without_inputs(*draw(some("bias", "past_state")))


varlens = st.builds(
    varlen_case,
    dtypes,
    ragged,
    st.integers(1, 90),
    st.integers(1, 6),
    dilation=st.integers(1, 3),
    state_update_capacity=capacities,
)
norms = st.builds(
    lambda dtype, rows, count, size: norm_case(dtype, (*rows, count * size), size),
    dtypes,
    uniform,
    st.integers(1, 4),
    st.integers(1, 300),
)


@st.composite
def deltas(draw):
    dtype, rule = draw(dtypes), draw(one_of(["linear", "gated", "delta", "gated_delta"]))
    case = delta_case(
        dtype,
        draw(uniform | ragged),
        draw(heads()),
        packed=draw(st.booleans()),
        per_key=draw(st.booleans()),
        gate_dtype=draw(one_of([F32, dtype])),
        update_rule=rule,
        gate_activation=draw(one_of(["none", "qwen", "kda"])) if "gated" in rule else "none",
        beta_activation=draw(one_of(["none", "sigmoid"])),
        qk_l2_norm=draw(st.integers(0, 1)),
        state_update_capacity=draw(capacities),
    )
    return case.without_outputs(*draw(some("final_state", "state_update")))


@st.composite
def mixers(draw):
    rows, width = draw(uniform | ragged), draw(st.just(4) | st.integers(1, 6))
    batch = len(rows) if isinstance(rows, list) else rows[0]
    slots = draw(st.none() | st.permutations(range(-1, 6)).map(lambda order: order[:batch]))
    case = mixer_case(
        draw(dtypes),
        rows,
        draw(heads()),
        width,
        state_dtype=draw(dtypes),
        separate=draw(some("z", "gates")),
        padding=draw(st.none() | st.integers(0, 9)),
        slots=slots,
        pool_rows=5 if slots else None,
        state_layout=draw(one_of(["vk", "kv"])),
        conv_state_length=draw(one_of([0, width])),
        state_update_capacity=draw(capacities),
    )
    if isinstance(rows, tuple) and draw(st.booleans()):
        case = case.with_inputs(lengths=ints([draw(st.integers(0, rows[1])) for _ in range(batch)]))
    optional = ["conv_bias"] if slots else ["conv_bias", "past_conv", "past_recurrent"]
    return case.without_inputs(*draw(some(*optional)))


commits = st.builds(
    commit_case,
    dtypes,
    st.lists(st.integers(0, 4), min_size=1, max_size=3),
    heads(),
    layers=st.integers(1, 3),
    capacity=st.integers(4, 8),
    conv_length=st.integers(0, 5),
    state_dtype=dtypes,
    state_layout=one_of(["vk", "kv"]),
)

CASES = {
    "conv": convs(),
    "varlen": varlens,
    "norm": norms,
    "delta": deltas(),
    "mixer": mixers(),
    "commit": commits,
}


@st.composite
def damaged(draw, cases):
    """A case with one input reshaped or omitted, or one integer attribute changed."""
    case = draw(cases)
    name = draw(one_of(sorted(case.inputs)))
    x, integers = (
        case.inputs[name],
        [a for a in schemas.ops()[case.op].attributes if a.type == "int"],
    )
    kind = draw(one_of(["resize", "reshape", "omit"] + ["attribute"] * bool(integers)))
    if kind == "attribute":
        value = draw(one_of([-1, 0, 1, 2, 3, 9, 2**31 - 1, 2**31, 2**62]))
        return case.with_attributes(**{draw(one_of(integers)).name: value})
    if kind == "omit":
        return case.without_inputs(name)
    shape = list(x.shape)
    if kind == "resize":
        shape[draw(st.integers(0, x.ndim - 1))] = draw(st.integers(0, 9))
    else:
        shape = draw(st.lists(st.integers(0, 4), max_size=5))
    return case.with_inputs(**{name: np.resize(x, shape)})


@pytest.mark.parametrize("op", CASES)
@seeded
@given(data=st.data(), in_place=st.booleans())
def test_valid_cases_match_the_reference(runner, op, data, in_place):
    runner.check(data.draw(CASES[op]), in_place=in_place)


@pytest.mark.parametrize("op", CASES)
@seeded
@given(data=st.data())
def test_damaged_cases_are_refused_or_right(op, data):
    """Both providers share the validation, so the CPU stands for both."""
    case = data.draw(damaged(CASES[op]))
    try:
        CPU.launch_unbound(case)
    except REFUSAL:
        return
    CPU.check(case)
