"""All that the op benchmark times side by side compute the same thing."""

import ctypes
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

from ortgdn import reference
from ortgdn.bench import ops, peers
from ortgdn.bench.sessions import Memory, layered_model
from ortgdn.bench.workloads import CONV_WIDTH, HEAD_SIZE, KEY_HEADS, Size, Tensor
from ortgdn.reference.elementwise import l2_normalize, sigmoid, softplus
from ortgdn.runtime import create_session
from ortgdn.verify.outputs import relative_error
from support.decoders import run

SHAPES = [(2, 1, 0), (2, 8, 7), (2, 200, 0)]


def size_on(device, shape):
    return Size(*shape) if device == "cuda" else Size(*shape, 32, ir.DataType.FLOAT)


def layer_tensors(size):
    """One layer's inputs and weights, and what its recurrence gets from them without the conv."""
    random, geometry, heads = np.random.default_rng(0), size.geometry, size.value_heads
    shapes = {
        "qkv": size.rows(geometry.conv_channels),
        "z": size.rows(geometry.value_channels),
        "a": size.rows(heads),
        "b": size.rows(heads),
        "filter": (geometry.conv_channels, 1, CONV_WIDTH),
        "gain": (HEAD_SIZE,),
        "history": (size.batch, geometry.conv_channels, CONV_WIDTH - 1),
        "state": size.state_shape,
    }
    t = {n: random.normal(size=s).astype(size.dtype.numpy()).astype("f") for n, s in shapes.items()}
    t["a_log"], t["dt_bias"] = random.normal(-2, size=(2, heads)).astype("f")
    keys = geometry.key_channels
    q, k, t["v"] = (
        x.reshape(size.rows(-1, HEAD_SIZE)) for x in np.split(t["qkv"], [keys, 2 * keys], -1)
    )
    t["q"], t["k"], t["rate"] = l2_normalize(q, 0), l2_normalize(k, 0), -np.exp(t["a_log"])
    t["decay"], t["beta"] = t["rate"] * softplus(t["a"] + t["dt_bias"]), sigmoid(t["b"])
    t["projection"] = np.concatenate([t[name] for name in ("qkv", "z", "b", "a")], -1)
    return t


def expected(work, size, t):
    """The output, and the recurrent state if there is one."""
    if work == "conv":
        x = t["qkv"].swapaxes(1, 2)
        y = reference.causal_conv_with_state(x, t["filter"], None, t["history"], activation="silu")
        return y[0].swapaxes(1, 2), None
    if work == "norm":
        values = t["v"].reshape(t["z"].shape)
        return reference.gated_rms_norm(values, t["gain"], t["z"], epsilon=1e-6), None
    if work == "recurrence":
        return reference.gated_delta_net(
            t["q"], t["k"], t["v"], None, t["decay"], t["beta"], t["state"]
        )[:2]
    y, _, state, *_ = reference.gated_delta_mixer(
        t["projection"],
        t["filter"],
        None,
        *(t[name] for name in ("a_log", "dt_bias", "gain", "history", "state")),
        num_key_heads=KEY_HEADS,
        num_value_heads=size.value_heads,
        key_head_size=HEAD_SIZE,
        value_head_size=HEAD_SIZE,
    )
    return y, state


def computed(workload, t, device):
    """As `expected`, by a workload, which takes the tensors in layouts of its own."""
    ports = workload.inputs | workload.weights
    turned = any(node.op_type == "LinearAttention" for node in workload.nodes)
    history = t["history"]
    forms = {
        "x": [t["qkv"], t["qkv"].swapaxes(1, 2), t["projection"], t["v"].reshape(t["z"].shape)],
        "history": [history, history.swapaxes(1, 2), np.pad(history, [(0, 0), (0, 0), (1, 0)])],
        "state": [t["state"].swapaxes(2, 3) if turned else t["state"]],
    }
    feed = {}
    for name, port in ports.items():
        if name in forms:
            array = next(form for form in forms[name] if form.shape == port.shape)
        else:
            array = t[name].reshape(port.shape) if port.spread else np.full(port.shape, port.mean)
        feed[f"{name}.0"] = np.ascontiguousarray(array, port.dtype.numpy())
    model = layered_model(replace(workload, inputs=ports, weights={}), 1)
    outputs = run(create_session(model, device, library=workload.library), feed)
    y, state = outputs["y.0"], outputs.get("new_state.0")
    return (
        y if y.shape[1] == t["z"].shape[1] else y.swapaxes(1, 2),
        state.swapaxes(2, 3) if turned else state,
    )


def assert_same(name, actual, wanted, device):
    for ours, exact in zip(actual, wanted, strict=True):
        if exact is not None:
            error = relative_error(ours.reshape(exact.shape), exact)
            assert error < (2e-2 if device == "cuda" else 1e-4), name


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("work", ["conv", "recurrence", "norm", "layer"])
def test_graphs(work, shape, device):
    size = size_on(device, shape if device == "cuda" else (2, min(shape[1], 20), shape[2]))
    tensors = layer_tensors(size)
    wanted, graphs = expected(work, size, tensors), ops.contenders(work, size, device)
    assert {workload.library for workload in graphs.values()} == {False, True}
    for name, workload in graphs.items():
        assert workload.library == name.startswith("ortgdn")
        assert_same(name, computed(workload, tensors, device), wanted, device)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("peer", ["FLA", "FlashInfer"])
def test_peers(peer, shape):
    pytest.importorskip(peer.lower())
    size = size_on("cuda", shape)
    tensors = layer_tensors(size)
    arrays = [tensors[name].astype("f") for name in ("q", "k", "v", "decay", "beta", "state")]
    results = peers.recurrence_results(size, [*map(np.ascontiguousarray, arrays)])
    assert peer in results
    for name in results:
        if name.startswith(peer):
            assert_same(name, results[name], expected("recurrence", size, tensors), "cuda")


def test_a_large_tensor_is_noise_to_its_end():
    bound, tensor = [], Tensor((5_000_001,), ir.DataType.FLOAT, mean=3, spread=2)
    (memory := Memory("cpu")).bind(lambda *place: bound.append(place[-1]), "x", "x", tensor)
    values = np.frombuffer(ctypes.string_at(bound[0], tensor.bytes), "f")
    assert values.all()
    assert (values.mean(), values.std()) == pytest.approx((3, 2), abs=0.02)
    del memory
