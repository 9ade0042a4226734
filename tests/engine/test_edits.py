"""An edited decoder is refused, or gives in the engine what it gives in a bare session."""

import collections
import json
import re
import shutil

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest

import ortgdn
from ortgdn import modelfile, passes
from support.checkpoints import copy_of, random_checkpoint
from support.edits import edit
from support.engines import finish, log_softmax

PROMPT, NEW = np.random.default_rng(1).integers(250, size=12).tolist(), 14


def bare_logits(file):
    """For the prompt's last token and then each greedy one."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = ort.InferenceSession(file, ortgdn.register(options, "cpu"), ["CPUExecutionProvider"])
    inputs = {value.name: value.shape for value in session.get_inputs()}
    states = {
        name: np.zeros(
            [1, *(d if isinstance(d, int) else (i != 1) * 64 for i, d in enumerate(shape[1:]))], "f"
        )
        for name, shape in inputs.items()
        if name.startswith("past")
    }
    tokens, start, rows = list(PROMPT), 0, []
    while len(rows) < NEW:
        end = len(tokens)
        feeds = {
            "input_ids": np.array([tokens[start:]]),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.tile(np.arange(start, end), (3, 1, 1)),
        }
        results = session.run(None, states | {k: v for k, v in feeds.items() if k in inputs})
        outputs = {value.name: x for value, x in zip(session.get_outputs(), results, strict=True)}
        states = {name: outputs[re.sub("^past(_key_values)?", "present", name)] for name in states}
        rows.append(outputs["logits"][0, -1])
        tokens.append(int(rows[-1].argmax()))
        start = end
    return np.array(rows)


def verdict(folder):
    try:
        logits = bare_logits(folder / "model.onnx")
    except Exception:  # ONNX Runtime's have no common base
        return "does not run"
    if not np.isfinite(logits).all():
        return "does not run"
    try:
        engine = ortgdn.Engine(folder, threads=1, prefill_chunk=8, kv_tokens=256, state_slots=3)
    except ortgdn.OrtgdnError:
        return "refused"
    engine.add([5] * 9, max_new_tokens=NEW, stop_tokens=())  # a neighbour in every step
    request = engine.add(PROMPT, max_new_tokens=NEW, stop_tokens=(), logprobs=0)
    finish(engine)
    for step, (row, chosen) in enumerate(zip(logits, request.logprobs, strict=True)):
        best, second = np.sort(row)[:-3:-1]
        if best - second < 1e-3:  # a tie may fall either way
            break
        assert chosen.token == row.argmax(), f"token {step}"
        assert chosen.logprob == pytest.approx(log_softmax(row).max(), abs=1e-2)
    return "agrees"


@pytest.fixture(scope="module")
def decoder(request, tmp_path_factory):
    """A folder. Most have their delta layers fused, which is the slow part of loading."""
    root, (name, fused) = tmp_path_factory.mktemp("edits"), request.param
    layers = ["linear_attention", "full_attention"] * 2
    source = random_checkpoint(root / "checkpoint", layer_types=layers)
    if name.startswith("genai"):
        folder = copy_of(request.getfixturevalue("test_data") / "exports" / name, root / "model")
        shutil.copyfile(source / "tokenizer.json", folder / "tokenizer.json")
    else:
        choices = json.loads(name)
        folder = ortgdn.export(source, root / "model", device="cpu", check=False, **choices).folder
    if fused:
        model = modelfile.load(folder)
        passes.GatedDeltaMixerPass(device="cpu")(model)
        modelfile.save(model, folder)
    return folder


@pytest.mark.parametrize(
    ("decoder", "count"),
    [
        (("genai018_cpu_fp32", True), 90),
        (("genai0132_cpu_fp32", True), 70),
        (("genai018_cpu_fp32", False), 20),
        (('{"draft_tokens": 3}', False), 60),
        (('{"ops": "contrib", "logits": "all"}', True), 60),
    ],
    indirect=["decoder"],
    ids=str,
)
def test_seeded_edits(decoder, count):
    file, verdicts, seed = decoder / "model.onnx", collections.Counter(), 0
    original = file.read_bytes()
    while verdicts["agrees"] + verdicts["refused"] < count:
        file.write_bytes(original)
        model, seed = ir.load(file), seed + 1
        description = edit(model.graph, np.random.default_rng([count, seed]))
        ir.save(model, file)
        try:
            verdicts[verdict(decoder)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}: {description}")
            raise
    assert min(verdicts["agrees"], verdicts["refused"]) >= count // 10, verdicts
