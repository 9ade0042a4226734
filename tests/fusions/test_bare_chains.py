"""Chains of contrib ops that have no projections."""

import numpy as np
import onnx_ir as ir
import pytest

import ortgdn
from ortgdn.fusions.layer import Geometry
from ortgdn.graph.builder import Builder, typed
from ortgdn.schemas import CONTRIB_DOMAIN
from support.fusing import assert_close, census, outputs

BF16, FLOAT = ir.DataType.BFLOAT16, ir.DataType.FLOAT


def bare_chain(batch, length, capacity):
    """Two layers of Conv, GatedDeltaNet and GatedRMSNorm in bfloat16, fed by graph inputs."""
    g, build, random = Geometry(2, 6, 16, 16), Builder("chain"), np.random.default_rng(0)
    inputs, results, feed = [], [], {}

    def given(dtype, *shape):
        inputs.append(ir.val(f"input{len(inputs)}", dtype, list(shape)))
        feed[inputs[-1].name] = np.abs(random.normal(0.5, 1, shape)).astype(dtype.numpy())
        return inputs[-1]

    def weight(dtype, *shape):
        return build.weight(ir.tensor(random.standard_normal(shape).astype(dtype.numpy())))

    for _ in range(2):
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
