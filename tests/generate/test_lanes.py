"""Any interleaving of prefill, decode, verify and commit equals running the kept tokens alone."""

import numpy as np
import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

import ortgdn
from ortgdn.folder import ModelFolder
from ortgdn.generate.decoder import Decoder
from ortgdn.generate.device import Execution
from ortgdn.generate.lanes import Lanes
from support.checkpoints import random_checkpoint, random_ids
from support.decoders import BareDecoder

LANES, STEPS = 3, 12
# On CUDA, softmax attention is in half precision.
TOLERANCE = {"cpu": 1e-5, "cuda": 3e-3}


def tokens(most):
    return st.lists(st.integers(0, 255), min_size=1, max_size=most)


steps = st.dictionaries(st.integers(0, LANES - 1), tokens(8), min_size=1)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    sizes = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    return random_checkpoint(tmp_path_factory.mktemp("checkpoint"), **sizes)


@pytest.mark.parametrize(
    ("device", "fixed_shapes"),
    [("cpu", False), ("cpu", True), pytest.param("cuda", True, marks=pytest.mark.gpu)],
)
def test_any_interleaving(source, device, fixed_shapes, tmp_path):
    ortgdn.export(source, tmp_path / "lanes", device=device, dtype="fp32", draft_tokens=7)
    ortgdn.export(source, tmp_path / "alone", device="cpu", logits="all")
    decoder = Decoder(ModelFolder.open(tmp_path / "lanes"), device, Execution())
    decoder.session.replays = fixed_shapes  # on the CPU, pads each step as CUDA graphs need
    lanes = Lanes(decoder, LANES, 20 + 16 * STEPS)
    alone = BareDecoder(tmp_path / "alone")

    class Machine(RuleBasedStateMachine):
        def check(self, logits, new):
            values, best = logits.values(), logits.best()
            for lane, fed in new.items():
                expected = alone.in_pieces([self.kept[lane] + fed], [])[0, -len(values[lane]) :]
                np.testing.assert_allclose(values[lane], expected, rtol=0, atol=TOLERANCE[device])
                assert best[lane].tolist() == values[lane].argmax(axis=1).tolist()

        @initialize(prompts=st.lists(tokens(20), min_size=LANES, max_size=LANES))
        def start(self, prompts):
            self.kept = {}
            for lane, prompt in enumerate(prompts):
                self.prefill(lane, prompt, 20)

        @rule(lane=st.integers(0, LANES - 1), prompt=tokens(20), chunk=st.integers(3, 20))
        def prefill(self, lane, prompt, chunk):
            self.kept[lane] = list(prompt)
            self.check(lanes.prefill(lane, prompt, chunk), {lane: []})

        @rule(new=steps)
        def advance(self, new):
            self.check(lanes.advance(new), new)
            for lane, fed in new.items():
                self.kept[lane] += fed

        @rule(new=steps, data=st.data())
        def verify(self, new, data):
            self.check(lanes.peek(new), new)
            accepted = {lane: data.draw(st.integers(0, len(fed))) for lane, fed in new.items()}
            lanes.commit(accepted)
            for lane, count in accepted.items():
                self.kept[lane] += new[lane][:count]

        @rule(new=steps, then=steps)
        def guess_and_drop(self, new, then):
            lanes.peek(new)
            self.check(lanes.peek(new), {lane: fed * 2 for lane, fed in new.items()})
            self.advance(then)

    run_state_machine_as_test(
        Machine,
        settings=settings(
            max_examples=15 if device == "cpu" else 5,
            stateful_step_count=STEPS,
            deadline=None,
            derandomize=True,
            suppress_health_check=list(HealthCheck),
        ),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("choices", [{"dtype": "bf16"}, {"dtype": "fp16", "quantize": "int4"}])
def test_recording_a_graph_does_not_advance_the_state(source, tmp_path, choices):
    ortgdn.export(source, tmp_path, device="cuda", draft_tokens=7, **choices)
    ids = random_ids(2, 24).tolist()

    def run(cuda_graphs):
        decoder = Decoder(ModelFolder.open(tmp_path), "cuda", Execution(cuda_graphs=cuda_graphs))
        assert decoder.session.replays == cuda_graphs
        lanes, logits = Lanes(decoder, 2, 64), []
        lanes.prefill(0, ids[0][:9])
        lanes.prefill(1, ids[1][:4])
        for column in range(10, 14):
            logits += lanes.advance({0: [ids[0][column]], 1: [ids[1][column]]}).values().values()
            logits += lanes.peek({0: ids[0][-8:], 1: ids[1][-3:]}).values().values()
            lanes.commit({0: 5, 1: 0})
        return np.concatenate(logits)

    replayed, plain = run(True), run(False)
    assert (np.linalg.norm(replayed - plain, axis=1) < 0.03 * np.linalg.norm(plain, axis=1)).all()
