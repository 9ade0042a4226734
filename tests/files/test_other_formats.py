"""A file of another format is refused by name, wherever a model is asked for."""

import shutil

import pytest

import ortgdn


@pytest.mark.parametrize("given", ["model.gguf", "sha256-0a", "."])
@pytest.mark.parametrize(
    "use", [ortgdn.Engine, ortgdn.fuse, lambda path: ortgdn.export(path, path.parent / "out")]
)
def test_gguf(use, given, tmp_path):
    for name in ("model.gguf", "sha256-0a"):
        (tmp_path / name).write_bytes(b"GGUF\3\0\0\0")
    with pytest.raises(ortgdn.OrtgdnError, match="is a GGUF file"):
        use(tmp_path / given)


@pytest.mark.parametrize("name", ["tuned.gguf", "tuned.safetensors", "pytorch_model.bin"])
def test_other_weights_do_not_stand_for_the_checkpoint_beside_them(
    name, checkpoint, export, tmp_path
):
    file = shutil.copy(checkpoint / "model.safetensors", checkpoint / name)
    with pytest.raises(ortgdn.OrtgdnError, match=f"{name} is (a GGUF|not among)"):
        export(tmp_path / "out", file)
    assert export(tmp_path / "out", checkpoint / "model.safetensors").nodes
