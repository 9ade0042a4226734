"""One speculative step by hand: verify a draft, then commit only the tokens that were right.

ortgdn export CHECKPOINT MODEL_FOLDER --device cpu --draft-tokens 7
python examples/verify_and_commit.py MODEL_FOLDER
"""

import argparse
import re

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper

import ortgdn

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", help="a CPU export with --draft-tokens 3 or more")
args = parser.parse_args()

Tensors = dict[str, np.ndarray]
options = ortgdn.register(ort.SessionOptions(), device="cpu")
model = ort.InferenceSession(f"{args.folder}/model.onnx", options, ["CPUExecutionProvider"])
if "verify_logits" not in {output.name for output in model.get_outputs()}:
    parser.error(f"{args.folder} cannot verify drafts: export it with --draft-tokens 7")
empty = {
    value.name: np.zeros([1, *(d if isinstance(d, int) else 0 for d in value.shape[1:])], "f")
    for value in model.get_inputs()
    if value.name.startswith("past")
}


def step(tokens: list[int], past: Tensors, past_length: int) -> tuple[Tensors, Tensors]:
    """All outputs by name, and the states under their input names."""
    mask = np.ones((1, past_length + len(tokens)), np.int64)
    values = model.run(None, {"input_ids": np.array([tokens]), "attention_mask": mask, **past})
    outputs = {output.name: v for output, v in zip(model.get_outputs(), values, strict=True)}
    return outputs, {name: outputs[re.sub(r"^past\w*", "present", name)] for name in past}


def commit(before: Tensors, verified: Tensors, count: int) -> Tensors:
    """Every layer's conv and recurrent state after the first `count` verified tokens."""
    layers, states = {}, []
    for layer in [name.split(".")[1] for name in before if name.endswith(".conv")]:
        states += [f"past.{layer}.conv", f"past.{layer}.recurrent"]
        layers |= {name: before[name] for name in states[-2:]}
        for update in ("conv_value", "recurrent_capsule"):
            layers[f"{layer}.{update}"] = verified[f"state_update.{layer}.{update}"]
    results = [f"next.{name}" for name in states]
    graph = helper.make_graph(
        [helper.make_node("StateCommit", ["accepted", "", *layers], results, domain="ai.ortgdn")],
        "commit",
        [helper.make_tensor_value_info("accepted", TensorProto.INT32, None)]
        + [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in layers],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.ortgdn", 1)]
    proto = helper.make_model(graph, ir_version=10, opset_imports=opsets)
    session = ort.InferenceSession(proto.SerializeToString(), options, ["CPUExecutionProvider"])
    values = session.run(None, {"accepted": np.array([count], np.int32), **layers})
    return dict(zip(states, values, strict=True))


# Plain decoding gives the right tokens. The draft has two of them and then a wrong one.
prompt = [10, 20, 30, 40]
right = []
for _ in range(4):
    right.append(int(step(prompt + right, empty, 0)[0]["logits"].argmax()))
last, draft = right[0], [right[1], right[2], right[3] ^ 1]

_, before = step(prompt, empty, 0)
verified, _ = step([last, *draft], before, len(prompt))
choices = verified["verify_logits"][0].argmax(axis=1)
accepted = int(np.cumprod(choices[:-1] == draft).sum())
print(f"Accepted {accepted} of {len(draft)} draft tokens; the next token is {choices[accepted]}.")

# The KV cache needs no op: cut it, or let the next step's shorter mask do so.
committed = commit(before, verified, 1 + accepted)
_, expected = step([*prompt, last, *draft[:accepted]], empty, 0)
for name, state in committed.items():
    np.testing.assert_allclose(state, expected[name], atol=1e-4)
print("The committed states equal those of running only the accepted tokens.")
