"""The library calls the cuBLASLt that ONNX Runtime uses, shown on stand-ins for both."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++"
)
KERNELS = Path(__file__).parents[2] / "kernels"
PROVIDER = "libonnxruntime_providers_cuda.so"
PROGRAM = """
#include "cuda/common/loaded.h"
int main(int count, char** files) {
  for (int i = 1; i < count; ++i) if (!dlopen(files[i], RTLD_NOW)) return 1;
  void* library = ortgdn::cuda::LoadedCublasLt();
  return library ? reinterpret_cast<int (*)()>(dlsym(library, "cublasLtCreate"))() : 0;
}
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")

    def build(name, source, *flags):
        command = ["g++", "-std=c++17", "-o", name, "-x", "c++", "-", "-x", "none", *flags]
        subprocess.run(command, input=source, text=True, cwd=folder, check=True)

    for version in (12, 13):
        name = f"libcublasLt.so.{version}"
        source = f'extern "C" int cublasLtCreate() {{ return {version}; }}'
        build(name, source, "-shared", f"-Wl,-soname,{name}")
    found_here = f"-Wl,-rpath,{folder}"
    build(PROVIDER, "", "-shared", "-Wl,--no-as-needed", "libcublasLt.so.12", found_here)
    build("choose", PROGRAM, f"-I{KERNELS}", "-ldl", found_here)
    return folder


@pytest.mark.parametrize(
    ("loaded", "version"),
    [
        ([PROVIDER], 12),
        (["libcublasLt.so.13", PROVIDER], 12),  # as after importing another framework
        (["libcublasLt.so.12"], 12),
        ([], 0),
    ],
    ids=str,
)
def test_no_other_version_is_taken(folder, loaded, version):
    assert subprocess.call([folder / "choose", *(folder / name for name in loaded)]) == version
