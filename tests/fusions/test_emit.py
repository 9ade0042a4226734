"""Both forms of an emitted layer match the reference, on stock kernels and on the library's."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ortgdn.fusions.layer import OUTPUTS, Formula, Geometry, Layer
from ortgdn.fusions.layer.emit import emit_layer
from ortgdn.reference import gated_delta_mixer
from support.fusing import assert_close, fused, outputs, statuses
from support.op_runner import needs_stock_ops

GEOMETRY = Geometry(2, 6, 16, 24)
BATCH, LENGTH = 3, 5
VARIANTS = {
    "plain": {},
    "stock norm": {"qk_epsilon": 1e-12},
    "clamped norm": {"qk_epsilon": 0.0, "qk_min_norm": 2.0, "scale": 0.5, "norm_epsilon": 1e-2},
    "foreign states": {"state_layout": "kv", "conv_state_length": 4},
    "no states": {"states": False, "norm_activation": "sigmoid"},
    "separate inputs": {"separate": True},
    "padded": {"lengths": [5, 0, 2], "conv_state_length": 4},
    "padded without states": {"lengths": [1, 5, 0], "states": False, "qk_epsilon": 0.0},
    "capture": {"state_update_capacity": 3},
    "capture beyond the length": {"state_update_capacity": 8, "capture_count": [8, 0, 2]},
    "padded capture": {"state_update_capacity": 4, "lengths": [5, 0, 2]},
    "ragged": {"cu_seqlens": [0, 9, 9, 15], "conv_state_length": 4},
    "ragged capture": {"cu_seqlens": [0, 2, 9, 15], "state_update_capacity": 3},
    "pool": {"state_slots": [3, -1, 0]},
    "ragged pool": {"state_slots": [7, 2, 1], "cu_seqlens": [0, 4, 4, 15]},
}


def add_layer(model, prefix, dtype, ops, device, *, states=True, separate=False, **settings):
    """Returns the feed, and the reference's outputs by name."""
    random, g = np.random.default_rng(0), GEOMETRY

    def normal(*shape, dtype=dtype):
        return random.standard_normal(shape).astype(dtype)

    counts = [name for name, value in settings.items() if isinstance(value, list)]
    fed = {name: np.array(settings.pop(name), np.int32) for name in counts}
    formula = Formula(geometry=g, **settings)
    tokens = (BATCH * LENGTH,) if "cu_seqlens" in fed else (BATCH, LENGTH)
    if separate:
        fed |= {"z": normal(*tokens, g.value_channels), "gates": normal(*tokens, 12)}
    fed["projection"] = normal(
        *tokens, g.conv_channels + (0 if separate else g.value_channels + 16)
    )
    if states:
        rows = 4 if "state_slots" in fed else BATCH
        state_type = dtype if formula.state_layout == "kv" else np.float32
        fed["past_conv"] = normal(rows, g.conv_channels, formula.history)
        fed["past_recurrent"] = normal(rows, *g.state_shape(formula.state_layout), dtype=state_type)
    weights = {
        "conv_weight": normal(g.conv_channels, 1, 4),
        "conv_bias": normal(g.conv_channels),
        "a_log": normal(6, dtype=np.float32),
        "dt_bias": normal(6, dtype=np.float32),
        "norm_weight": normal(g.value_size),
    }
    values = {}
    for name, array in (fed | weights).items():
        values[name] = value = ir.val(prefix + name, ir.tensor(array).dtype, list(array.shape))
        if name in fed:
            model.graph.inputs.append(value)
        else:
            value.const_value = ir.tensor(array)
            model.graph.register_initializer(value)
    results = emit_layer(Layer(**vars(formula), **values), model, ops=ops, device=device).present()
    for value, name in zip(results, OUTPUTS, strict=False):
        value.name = prefix + name
    model.graph.outputs.extend(results)
    expected = gated_delta_mixer(**fed, **weights, **formula.attributes())
    return (
        {prefix + name: array for name, array in fed.items()},
        {value.name: array for value, array in zip(results, expected, strict=False)},
    )


def layers(variants, ops, device="cpu", dtype=np.float32):
    graph = ir.Graph([], [], nodes=[], opset_imports={"": 17}, name="layers")
    model, feed, expected = ir.Model(graph, ir_version=8), {}, {}
    for name in variants:
        inputs, results = add_layer(model, f"{name}/", dtype, ops, device, **VARIANTS[name])
        feed |= inputs
        expected |= results
    return ir.to_proto(model), feed, expected


def check(proto, feed, expected, tolerance, **session):
    actual = outputs(proto, feed, **session)
    for name, array in expected.items():
        if name.endswith("_update"):  # entries past the count are unspecified
            actual[name] = np.where(array == 0, 0, actual[name])
    assert_close(actual, expected, tolerance)


@pytest.mark.parametrize("library", [pytest.param(False, marks=needs_stock_ops), True])
@pytest.mark.parametrize("ops", ["mixer", "contrib"])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-5), (np.float16, 5e-3)])
def test_unlike_layers_in_one_model(device, ops, library, dtype, tolerance):
    proto, feed, expected = layers(VARIANTS, ops, device, dtype)
    onnx.checker.check_model(proto)
    check(proto, feed, expected, tolerance, device=device, library=library)


@pytest.mark.parametrize("ops", ["mixer", "contrib"])
def test_extended_conv_attributes_and_bfloat16(ops):
    proto, feed, expected = layers(VARIANTS, ops, "cuda", ir.DataType.BFLOAT16.numpy())
    check(proto, feed, expected, 3e-2, library=True)


def test_like_layers_share_a_function():
    model = ir.from_proto(layers(["plain"], "mixer")[0])
    add_layer(model, "twin/", np.float32, "mixer", "cpu")
    assert len(model.functions) == 1
    add_layer(model, "other/", np.float32, "mixer", "cpu", state_layout="kv")
    assert len(model.functions) == 2


@needs_stock_ops
@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("name", [name for name in VARIANTS if "pool" not in name])
def test_fuser_reads_back_the_contrib_form(name, target):
    proto, feed, expected = layers([name], "contrib", target)
    assert statuses(fused(proto, ops="contrib", device=target)[1]) == ["already fused"]
    result, report = fused(proto)
    assert statuses(report) == ["fused"]
    assert [node.op_type for node in result.graph.node] == ["GatedDeltaMixer"]
    check(result, feed, expected, 1e-5, library=True)
