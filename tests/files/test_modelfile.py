"""Bad and hostile files are refused, and no failure while saving loses anything."""

import errno
import os
import signal
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from ortgdn import OrtgdnError, modelfile
from ortgdn.atomic import staging_for
from ortgdn.graph import limits
from ortgdn.modelfile.reading import locate
from support.folders import contents, into_hub_cache
from support.source_graphs import Source
from support.systems import HAS_LINKS, WINDOWS, needs_links

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def write_external(folder, name="model.onnx", data="model.onnx.data", **form):
    folder.mkdir(parents=True, exist_ok=True)
    ir.save(Source(**form).model(), folder / name, external_data=data)
    return folder / name


def weights(model):
    return {name: value.const_value.tobytes() for name, value in model.graph.initializers.items()}


def set_entry(path, key, value):
    proto = onnx.load(path, load_external_data=False)
    for tensor in proto.graph.initializer:
        for entry in tensor.external_data:
            if entry.key == key:
                entry.value = value
    path.write_bytes(proto.SerializeToString())


@pytest.mark.parametrize(
    ("file", "damage", "message"),
    [
        ("model.onnx", None, "holds no .onnx file"),
        ("model.onnx", lambda data: b"", "is empty"),
        ("model.onnx", lambda data: data[: len(data) // 2], "truncated"),
        ("model.onnx", lambda data: b"<html>Not Found</html>", "not an ONNX model"),
        ("model.onnx", lambda data: LFS_POINTER, "git lfs pull"),
        ("model.onnx.data", None, "needs its data file"),
        ("model.onnx.data", lambda data: data[:-1], "ends before tensor"),
        ("model.onnx.data", lambda data: LFS_POINTER, "git lfs pull"),
    ],
)
def test_damaged_files(tmp_path, file, damage, message):
    write_external(tmp_path)
    if damage is None:
        (tmp_path / file).unlink()
    else:
        (tmp_path / file).write_bytes(damage((tmp_path / file).read_bytes()))
    with pytest.raises(OrtgdnError, match=message):
        modelfile.load(tmp_path)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("location", "../secret", "outside its folder"),
        ("location", "{tmp}/secret", "outside its folder"),
        pytest.param("location", "link", "outside its folder", marks=needs_links),
        pytest.param("location", "up/secret", "outside its folder", marks=needs_links),
        ("location", "/secret", "outside its folder"),
        ("location", "a\0b", "outside its folder"),
        ("location", "", "needs its data file"),
        ("length", "4", "does not fit"),
        ("offset", "-8", "export"),
        ("offset", "soon", "not a valid ONNX model"),
    ],
)
def test_hostile_external_data(tmp_path, key, value, message):
    path = write_external(tmp_path / "model")
    (tmp_path / "secret").write_bytes(bytes(10**6))
    if HAS_LINKS:
        (tmp_path / "model/link").symlink_to(tmp_path / "secret")
        (tmp_path / "model/up").symlink_to(tmp_path)
    set_entry(path, key, value.format(tmp=tmp_path))
    with pytest.raises(OrtgdnError, match=message):
        modelfile.load(path)


@needs_links
@pytest.mark.parametrize("shared", [False, True])
def test_hugging_face_cache_and_hard_links(tmp_path, shared):
    write_external(tmp_path / "download/onnx")
    os.link(tmp_path / "download/onnx/model.onnx.data", tmp_path / "elsewhere")
    folder = into_hub_cache(tmp_path / "download", tmp_path / "cache", shared=shared) / "onnx"
    blobs = {file.resolve(): file.read_bytes() for file in folder.iterdir()}
    modelfile.save(modelfile.load(folder), folder)
    assert weights(modelfile.load(folder)) == weights(Source().model())
    assert {blob: blob.read_bytes() for blob in blobs} == blobs


@needs_links
def test_link_in_the_cache_may_lead_only_to_its_blobs(tmp_path):
    write_external(tmp_path / "download")
    folder = into_hub_cache(tmp_path / "download", tmp_path / "cache", shared=False)
    blob = (folder / "model.onnx.data").resolve()
    blob.symlink_to(blob.rename(tmp_path / "cache/secret"))
    with pytest.raises(OrtgdnError, match="outside its folder"):
        modelfile.load(folder)


def test_folder_stands_for_its_model(tmp_path):
    folder = tmp_path / "mödel 模型"
    only = write_external(folder, "decoder.onnx")
    assert locate(folder) == only
    write_external(folder, "encoder.onnx")
    with pytest.raises(OrtgdnError, match=r"decoder\.onnx, encoder\.onnx: name the model"):
        modelfile.load(folder)
    assert write_external(folder) == locate(folder)
    assert weights(modelfile.load(folder)) == weights(Source().model())


def calls(depth, fan_out, recursive=False):
    def body(name):
        return [onnx.helper.make_node(name, ["x"], [f"y{i}"], domain="d") for i in range(fan_out)]

    model = Source().proto()
    model.graph.node.extend(body("f0"))
    for level in range(depth):
        nodes = body("f0" if recursive else f"f{level + 1}")
        model.functions.append(
            onnx.helper.make_function("d", f"f{level}", ["x"], ["y0"], nodes, [])
        )
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [(calls(17, 1), "over 16 deep"), (calls(1, 1, True), "over 16 deep"), (calls(12, 9), "nodes")],
    ids=["deep", "recursive", "exponential"],
)
def test_limits(tmp_path, model, message):
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(OrtgdnError, match=message):
        modelfile.load(tmp_path)


def test_nesting_up_to_the_limit():
    limits.check_limits(calls(limits.MAX_NESTING, 1))
    with pytest.raises(OrtgdnError):
        limits.check_limits(calls(limits.MAX_NESTING + 1, 1))


def test_saving_again_and_in_place_does_not_grow_the_data(tmp_path):
    source, target = write_external(tmp_path / "in"), tmp_path / "out.onnx"
    modelfile.save(modelfile.load(source), target)
    first = contents(tmp_path)
    modelfile.save(modelfile.load(source), target)
    modelfile.save(modelfile.load(target), target)
    assert contents(tmp_path) == first


def test_model_in_memory_stays_valid_after_saving_in_place(tmp_path):
    model = modelfile.load(write_external(tmp_path))
    modelfile.save(model, tmp_path)
    assert weights(model) == weights(modelfile.load(tmp_path)) == weights(Source().model())


def test_data_of_the_input_is_not_overwritten_by_a_namesake(tmp_path):
    source = write_external(tmp_path, data="decode.onnx.data")
    before = contents(tmp_path)
    modelfile.save(modelfile.load(source), tmp_path / "decode.onnx")
    assert before.items() <= contents(tmp_path).items()
    assert weights(modelfile.load(tmp_path / "decode.onnx")) == weights(Source().model())


def test_no_part_of_the_input_is_overwritten(tmp_path):
    source = write_external(tmp_path, "a.onnx.data", data="a.onnx.1.data")
    before = contents(tmp_path)
    with pytest.raises(OrtgdnError, match="part of the model that was read"):
        modelfile.save(modelfile.load(source), tmp_path / "a.onnx.1.data")
    modelfile.save(modelfile.load(source), tmp_path / "a.onnx")
    assert before.items() <= contents(tmp_path).items()
    assert weights(modelfile.load(tmp_path / "a.onnx")) == weights(Source().model())


def test_tensor_without_a_type(tmp_path):
    proto = Source().proto()
    proto.graph.initializer[0].ClearField("data_type")
    onnx.save(proto, tmp_path / "model.onnx")
    with pytest.raises(OrtgdnError, match="no type"):
        modelfile.load(tmp_path)


def test_sparse_weights_are_not_dropped(tmp_path):
    proto = Source().proto()
    proto.graph.sparse_initializer.add().values.name = "sparse"
    onnx.save(proto, tmp_path / "model.onnx")
    with pytest.raises(OrtgdnError, match="dense weights"):
        modelfile.load(tmp_path)


def test_lazy_weights_are_made_one_at_a_time(tmp_path):
    model, alive, written = Source().model(), [], []

    def make(array):
        assert not any(reference() is not None for reference in alive)
        alive.append(weakref.ref(copy := array.copy()))
        return ir.Tensor(copy)

    for value in model.graph.initializers.values():
        array = value.const_value.numpy()
        value.const_value = ir.LazyTensor(lambda a=array: make(a), value.dtype, value.shape)
    modelfile.save(model, tmp_path, progress=written.append)
    expected = weights(Source().model())
    assert weights(modelfile.load(tmp_path)) == expected
    assert written == [len(data) for data in expected.values() if len(data) >= 1024]


def test_external_constant_nodes_move_with_the_model(tmp_path):
    proto = Source("chunk").proto()
    (tmp_path / "in").mkdir()
    onnx.save(proto, tmp_path / "in/model.onnx", save_as_external_data=True, convert_attribute=True)
    modelfile.save(modelfile.load(tmp_path / "in"), tmp_path)

    def constants(model):
        nodes = [node for node in model.graph.node if node.op_type == "Constant"]
        return [onnx.numpy_helper.to_array(node.attribute[0].t) for node in nodes]

    np.testing.assert_equal(
        constants(onnx.load(tmp_path / "model.onnx")), constants(Source("chunk").proto())
    )


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("moment", ["write", 0, 1, 2, 3])
def test_failure_leaves_the_earlier_output_intact(tmp_path, monkeypatch, error, moment):
    model = modelfile.load(write_external(tmp_path / "in", layers=2))
    target = write_external(tmp_path / "out")
    before, moves, replace = contents(tmp_path), iter(range(99)), Path.replace

    def fail_at(now):
        if now == moment:
            raise error

    def move(source, destination):
        fail_at(next(moves))
        return replace(source, destination)

    monkeypatch.setattr(Path, "replace", move)
    with pytest.raises((KeyboardInterrupt, OrtgdnError)):
        modelfile.save(model, target, progress=lambda _: fail_at("write"))
    assert contents(tmp_path) == before


def test_staging_of_a_killed_run_goes_with_the_next(tmp_path):
    script = (
        "import os, pathlib, sys; from ortgdn.atomic import staging_for\n"
        "with staging_for(pathlib.Path(sys.argv[1])): os.kill(os.getpid(), 9)"
    )
    with staging_for(tmp_path) as living:
        done = subprocess.run([sys.executable, "-c", script, tmp_path], check=False)
        assert done.returncode == (9 if WINDOWS else -signal.SIGKILL)
        assert len(list(tmp_path.iterdir())) == 2
        modelfile.save(Source().model(), tmp_path / "model.onnx")
        assert living.is_dir()
    assert list(tmp_path.iterdir()) == [tmp_path / "model.onnx"]
