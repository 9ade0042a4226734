"""The recurrence's error against float64, beside stock ONNX Runtime's and the peers'."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import helper

from ortgdn import reference
from ortgdn.arrays import Array
from ortgdn.bench import peers
from ortgdn.bench.ops import OURS
from ortgdn.bench.workloads import FLOAT, HEAD_SIZE, KEY_HEADS, Size
from ortgdn.reference.elementwise import l2_normalize, sigmoid, softplus
from ortgdn.runtime import Device, create_session
from ortgdn.schemas import CONTRIB_DOMAIN

_INPUTS = ("q", "k", "v", "decay", "beta", "state")
_OUTPUTS = ("output", "final_state")


@dataclass(frozen=True)
class Error:
    """The norms of the differences, over those of the float64 results."""

    inputs: str
    contender: str
    output: float
    final_state: float


def _cases(size: Size) -> dict[str, list[Array]]:
    """All get the same rounded unit keys and finished gates, as floats."""
    random = np.random.default_rng(0)
    q, k = random.normal(size=(2, *size.rows(KEY_HEADS, HEAD_SIZE)))
    v = random.normal(size=size.rows(size.value_heads, HEAD_SIZE))
    a, b = random.normal(size=(2, *size.rows(size.value_heads)))
    decay = -np.exp(random.normal(-2, size=size.value_heads)) * softplus(a - 2)
    state = random.normal(0, 0.1, size.state_shape)

    def case(keys: Array, *gates: Array) -> list[Array]:
        rounded = [x.astype(size.dtype.numpy()) for x in (*map(_unit, (q, keys)), v)]
        return [x.astype(np.float32) for x in (*rounded, *gates, state)]

    no_decay, strong_beta = np.zeros_like(decay), random.uniform(0.9, 1, b.shape)
    return {
        "random": case(k, decay, sigmoid(b)),
        "similar keys": case(k[:, :1] + k / 3, no_decay, strong_beta),  # a cosine of 0.9
        "one key": case(k[:, :1] + 0 * k, no_decay, strong_beta),
    }


def _unit(x: Array) -> Array:
    return l2_normalize(x, 0)


def _model(size: Size) -> bytes:
    narrow = [f"narrow_{name}" for name in "qkv"]
    nodes = [
        *(helper.make_node("Cast", [x], [f"narrow_{x}"], to=size.dtype) for x in "qkv"),
        helper.make_node(
            "GatedDeltaNet",
            [*narrow, "", "decay", "beta", "state"],
            ["narrow_output", "final_state"],
            domain=CONTRIB_DOMAIN,
        ),
        helper.make_node("Cast", ["narrow_output"], ["output"], to=FLOAT),
    ]
    inputs, outputs = (
        [helper.make_tensor_value_info(name, FLOAT, None) for name in names]
        for names in (_INPUTS, _OUTPUTS)
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(CONTRIB_DOMAIN, 1)]
    graph = helper.make_graph(nodes, "accuracy", inputs, outputs)
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def measure_errors(size: Size, device: Device) -> Iterator[Error]:
    """For ordinary inputs, and for keys whose updates nearly cancel."""
    sessions = {
        name: create_session(_model(size), device, library=name == OURS) for name in ("stock", OURS)
    }
    for inputs, arrays in _cases(size).items():
        q, k, v, *rest = arrays
        expected = reference.gated_delta_net(q, k, v, None, *rest)
        feeds = dict(zip(_INPUTS, arrays, strict=True))
        results: dict[str, Sequence[Array]] = {
            name: session.run(None, feeds) for name, session in sessions.items()
        }
        if device == "cuda":
            results |= peers.recurrence_results(size, arrays)
        for name, actual in results.items():
            errors = (
                float(np.linalg.norm(x.reshape(y.shape) - y) / np.linalg.norm(y))
                for x, y in zip(actual, expected[:2], strict=True)
            )
            yield Error(inputs, name, *errors)
