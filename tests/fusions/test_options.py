"""The flags that change a model's meaning or interface."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import ortgdn
from ortgdn import OrtgdnError, reference
from support.fusing import assert_close, census, fused, outputs, statuses
from support.source_graphs import Source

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
