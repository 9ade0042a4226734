"""StateCommit against its reference, and against running just the accepted tokens."""

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from support.op_case import BF16, DTYPES, F16, F32, TOLERANCE, Case, assert_close
from support.op_inputs import ODD, SMALL, TUNED, Heads, commit_case, ints, mixer_case


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("state_dtype", DTYPES)
@pytest.mark.parametrize("layout", ["vk", "kv"])
def test_types_and_layouts(runner, dtype, state_dtype, layout):
    cases = [
        commit_case(dtype, [0, 2, 4, 1], heads, state_dtype=state_dtype, state_layout=layout)
        for heads in (SMALL, ODD, TUNED, Heads(1, 2, 256, 72))
    ]
    runner.check_all(cases)
    runner.check_all(cases, in_place=True)


@pytest.mark.parametrize("heads", [ODD, TUNED])
def test_every_count_capacity_and_conv_length(runner, heads):
    cases = (
        commit_case(
            F16, range(capacity + 1), heads, layers=1, capacity=capacity, conv_length=length
        )
        for capacity in (1, 3, 8)
        for length in (0, 1, 3, 4, 11)
    )
    runner.check_all(cases, in_place=True)


@pytest.mark.parametrize("layers", [48, 130])
def test_many_layers(runner, layers):
    runner.check(commit_case(BF16, [3, 1], layers=layers), in_place=True)


def test_empty_batch(runner):
    runner.check_all([commit_case(F32, []), commit_case(F32, [], slots=[], pool_rows=2)])


@pytest.mark.parametrize("heads", [SMALL, TUNED])
@pytest.mark.parametrize("slots", [[4, 0, 2], [-1, 3, 5], [2**31 - 1, -(2**31), 0]])
@pytest.mark.parametrize("in_place", [False, True])
def test_slots_index_a_pool(runner, heads, slots, in_place):
    runner.check(commit_case(BF16, [1, 4, 2], heads, slots=slots, pool_rows=5), in_place=in_place)


@pytest.mark.parametrize("state_dtype", DTYPES)
@pytest.mark.parametrize("in_place", [False, True])
def test_accepting_nothing_keeps_every_bit(runner, state_dtype, in_place):
    case = commit_case(F16, [0, 2, 4], TUNED, layers=1, state_dtype=state_dtype)
    case.inputs["recurrent0"][0, 0, 0, :3] = -0.0, 1e-40, np.inf
    case.inputs["capsule0"][0] = np.nan
    outputs = runner.run(case, in_place=in_place)
    for new, past in case.past_of.items():
        assert outputs[new][0].tobytes() == case.inputs[past][0].tobytes(), new


class Speculation(RuleBasedStateMachine):
    """Lanes that verify, decode and prefill in any order, beside the reference run on just the
    tokens that each lane kept."""

    LANES, CAPACITY = 3, 8
    seeds = st.integers(0, 2**16)
    fractions = st.tuples(*[st.floats(0, 1)] * LANES)

    def __init__(self, runner, heads, layout):
        super().__init__()
        self.runner, self.layout = runner, layout
        self.layer = mixer_case(
            F32, (self.LANES, 0), heads, state_layout=layout, state_update_capacity=self.CAPACITY
        )
        self.actual = self.expected = {
            name: self.layer.inputs[name] for name in ("past_conv", "past_recurrent")
        }

    def _step(self, steps, seed, kept):
        """Advances the reference by the kept tokens; returns the step from the actual states."""
        shape = (self.LANES, steps, self.layer.inputs["projection"].shape[-1])
        step = self.layer.with_inputs(
            projection=np.random.default_rng(seed).random(shape, F32) - 0.5
        )
        exact = step.with_inputs(lengths=kept, **self.expected).expected
        self.expected = {past: exact[new] for new, past in step.past_of.items()}
        return step.with_inputs(**self.actual)

    @rule(steps=st.sampled_from([1, 1, 9, 30]), seed=seeds, fractions=fractions)
    def decode_or_prefill(self, steps, seed, fractions):
        lengths = ints(np.round(np.multiply(fractions, steps)))
        step = self._step(steps, seed, lengths).with_inputs(lengths=lengths)
        outputs = self.runner.run(step, in_place=True)
        self.actual = {past: outputs[new] for new, past in step.past_of.items()}

    @rule(steps=st.integers(1, CAPACITY), seed=seeds, fractions=fractions)
    def verify_and_commit(self, steps, seed, fractions):
        accepted = ints(np.round(np.multiply(fractions, steps)))
        step = self._step(steps, seed, accepted)
        outputs = self.runner.run(step.without_outputs("present_conv", "present_recurrent"))
        updates = {name: outputs[name] for name in ("conv_update", "recurrent_update")}
        inputs = {"accepted": accepted, **self.actual, **updates}
        commit = Case("StateCommit", inputs, {"state_layout": self.layout})
        outputs = self.runner.run(commit, in_place=True)
        self.actual = {past: outputs[new] for new, past in commit.past_of.items()}

    @rule(order=st.lists(st.integers(0, LANES - 1), min_size=LANES, max_size=LANES))
    def reorder_lanes(self, order):
        self.actual = {name: state[order] for name, state in self.actual.items()}
        self.expected = {name: state[order] for name, state in self.expected.items()}

    @invariant()
    def states_agree(self):
        for name, tolerance in [("past_conv", 0), ("past_recurrent", TOLERANCE[F32])]:
            assert_close(self.actual[name], self.expected[name], tolerance, name)


@pytest.mark.parametrize("heads", [ODD, Heads(1, 3, 128, 128)])
@pytest.mark.parametrize("layout", ["vk", "kv"])
def test_commit_equals_running_the_accepted_prefix(runner, heads, layout):
    run_state_machine_as_test(
        lambda: Speculation(runner, heads, layout),
        settings=settings(
            max_examples=12, stateful_step_count=10, deadline=None, derandomize=True, database=None
        ),
    )
