"""The flags that change a model's meaning or interface, and chains that have no projections."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortgdn
from ortgdn import OrtgdnError, reference
from ortgdn.fusions.layer import Geometry
from ortgdn.graph.builder import Builder, typed
from ortgdn.schemas import CONTRIB_DOMAIN
from support.fusing import assert_close, census, fused, outputs, statuses
from support.source_graphs import Source

BF16, FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT
STARTS = {
    "source": lambda proto: proto,
    "mixer": lambda proto: fused(proto)[0],
    "contrib": lambda proto: fused(proto, ops="contrib")[0],
}


def fuse_twice(proto, **options):
    result, report = fused(proto, **options)
    assert statuses(report) == ["fused"], report
    assert fused(result, **options)[0] == result
    onnx.checker.check_model(result)
    return result


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
@pytest.mark.parametrize("start", STARTS)
def test_native_state(start, ops):
    source = Source(dtype=ir.DataType.FLOAT16)
    result = fuse_twice(STARTS[start](source.proto()), ops=ops, native_state=True)
    feed = source.feed()
    expected = outputs(source.proto(), feed)
    feed["past.0.recurrent"] = feed["past.0.recurrent"].swapaxes(2, 3).astype(np.float32, "C")
    expected["present.0.recurrent"] = expected["present.0.recurrent"].swapaxes(2, 3)
    actual = outputs(result, feed, library=True)
    assert actual["present.0.recurrent"].dtype == np.float32
    assert_close(actual, expected, 5e-3)


def test_native_state_is_refused_where_other_nodes_read_the_state():
    _, report = fused(Source("loop", in_branch=True).proto(), native_state=True)
    assert "other nodes rely on the layout" in report.layers[0].reason


@pytest.mark.parametrize("start", STARTS)
def test_folded_qk_norm_changes_only_small_heads(start):
    source = Source()
    result = fuse_twice(STARTS[start](source.proto()), ops="contrib", fold_qk_norm=True)
    assert not census(result).keys() & {"Mul", "Sqrt"}
    assert_close(outputs(result, source.feed()), outputs(source.proto(), source.feed()))
    tiny = source.feed(scale=1e-4)
    with pytest.raises(AssertionError):
        assert_close(outputs(result, tiny), outputs(source.proto(), tiny), 1e-2)


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
@pytest.mark.parametrize("start", STARTS)
def test_captured_updates_replay_a_prefix(start, ops):
    source = Source()
    result = fuse_twice(STARTS[start](source.proto()), ops=ops, capture=4)
    feed = source.feed()
    actual = outputs(result, feed, library=True)
    prefix = outputs(source.proto(), feed | {"inputs_embeds": feed["inputs_embeds"][:, :3].copy()})
    conv, recurrent = reference.state_commit(
        np.array([3, 3]),
        None,
        feed["past.0.conv"],
        feed["past.0.recurrent"],
        actual["state_update.0.conv_value"],
        actual["state_update.0.recurrent_capsule"],
        state_layout="kv",
    )
    del prefix["hidden"]
    assert_close({"present.0.conv": conv, "present.0.recurrent": recurrent}, prefix)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ops": "fast"}, "mixer or contrib"),
        ({"device": "tpu"}, "cpu or cuda"),
        ({"capture": 9}, "0 to 8"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(OrtgdnError, match=message):
        ortgdn.fuse(Source().proto(), **options)


def test_old_runtime(monkeypatch):
    monkeypatch.setattr("onnxruntime.__version__", "1.24.2")
    with pytest.raises(OrtgdnError, match=r"install 1\.32 or newer"):
        fused(Source().proto())


def test_old_opset():
    proto = Source().proto()
    proto.opset_import[0].version = 11
    with pytest.raises(OrtgdnError, match="opset 11"):
        ortgdn.fuse(proto)


def bare_chain(batch, length, capacity, layers=2):
    """Conv, GatedDeltaNet and GatedRMSNorm in bfloat16, fed directly by graph inputs."""
    g, build, random = Geometry(2, 6, 16, 16), Builder("chain"), np.random.default_rng(0)
    inputs, results, feed = [], [], {}

    def given(dtype, *shape):
        inputs.append(ir.val(f"input{len(inputs)}", dtype, list(shape)))
        feed[inputs[-1].name] = np.abs(random.normal(0.5, 1, shape)).astype(dtype.numpy())
        return inputs[-1]

    def weight(dtype, *shape):
        return build.weight(ir.tensor(random.standard_normal(shape).astype(dtype.numpy())))

    for _ in range(layers):
        x, conv = build.node(
            "CausalConvWithState",
            given(BF16, batch, length, g.conv_channels),
            weight(BF16, g.conv_channels, 1, 4),
            None,
            given(BF16, batch, g.conv_channels, 4),
            outputs=2,
            domain=CONTRIB_DOMAIN,
            activation="silu",
            channels_last=1,
            input_channels=g.conv_channels,
            state_length=4,
            state_channels_last=0,
        ).outputs
        o, state, *capsule = build.node(
            "GatedDeltaNet",
            *(x, None, None, None, given(BF16, batch, length, 6), given(BF16, batch, length, 6)),
            *(given(FLOAT, batch, 6, 16, 16), weight(FLOAT, 6), weight(FLOAT, 6)),
            given(ir.DataType.INT32, batch) if capacity else None,
            outputs=3 if capacity else 2,
            domain=CONTRIB_DOMAIN,
            gate_activation="softplus",
            beta_activation="sigmoid",
            qk_l2_norm=1,
            state_update_capacity=capacity,
        ).outputs
        if capacity:
            feed[inputs[-1].name][:] = capacity
        y = build.op(
            "GatedRMSNorm",
            build.reshape(o, [0, 0, -1]),
            weight(BF16, 16),
            given(BF16, batch, length, g.value_channels),
            domain=CONTRIB_DOMAIN,
            epsilon=1e-6,
        )
        results += [typed(y, BF16, [batch, length, g.value_channels])]
        results += [typed(conv, BF16, [batch, g.conv_channels, 4])]
        results += [typed(state, FLOAT, [batch, 6, 16, 16])]
        results += [typed(value, FLOAT, [batch, g.capsule_size(capacity)]) for value in capsule]
    opsets = {"": 21, CONTRIB_DOMAIN: 1}
    graph = ir.Graph(
        inputs, results, nodes=build.nodes, initializers=build.weights, opset_imports=opsets
    )
    return ir.to_proto(ir.Model(graph, ir_version=10)), feed


@pytest.mark.parametrize("sizes", [(1, 1, 0), (8, 8, 7), (1, 160, 0)])
def test_bare_chain_becomes_mixers(device, sizes):
    proto, feed = bare_chain(*sizes)
    result = ortgdn.fuse(proto)
    assert census(result) == {"GatedDeltaMixer": 2, "Concat": 2}
    expected = outputs(proto, feed, device, library=True)
    assert_close(outputs(result, feed, device, library=True), expected, 3e-2)
