"""Finding, describing and registering the custom-op library."""

import ctypes
import functools
import importlib.metadata
import os
import sys
import weakref
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import onnxruntime as ort

from ortgdn.errors import OrtgdnError

OLDEST_RUNTIME = (1, 22)
CPU_EXPORTS_RUNTIME = (1, 24)
"""The first with the stock ops that a CPU export holds beside the library's."""
STOCK_OPS_RUNTIME = (1, 32)
"""The first with the `com.microsoft` ops as the library has them."""
CPU_ONLY = "ortgdn.cpu_only"
"""The session option that promises the library a CPU session."""
FILE_NAME = "libortgdn" + {"win32": ".dll", "darwin": ".dylib"}.get(sys.platform, ".so")
_registered: "weakref.WeakSet[ort.SessionOptions]" = weakref.WeakSet()


@dataclass(frozen=True)
class BuildInfo:
    cpu_path: str
    """The instruction set that the CPU kernels use on this machine."""
    cuda_architectures: tuple[str, ...]
    """Empty in a build without CUDA."""
    cuda_problem: str | None
    """Why the CUDA kernels cannot run here, or None when they can."""


def library_path() -> str:
    """The custom-op library's file: `ORTGDN_LIBRARY` if that is set, else the installed one."""
    if override := os.environ.get("ORTGDN_LIBRARY"):
        if not Path(override).is_file():
            raise OrtgdnError(f"ORTGDN_LIBRARY names {override}, which is not a file")
        return str(Path(override).absolute())  # a bare name would be sought on the library path
    # Not beside __file__: in a checkout, the source tree shadows the installed package.
    for distribution in importlib.metadata.distributions(name="ortgdn"):
        path = Path(str(distribution.locate_file(f"ortgdn/{FILE_NAME}")))
        if path.is_file():
            return str(path)
    raise OrtgdnError("the ortgdn library is not built: run `pip install .` in the checkout")


@functools.cache
def build_info() -> BuildInfo:
    """What the library was built with, and what of that can run on this machine."""
    library = ctypes.CDLL(library_path())

    def text(name: str) -> str:
        function = library[name]
        function.restype = ctypes.c_char_p
        return str(function().decode())

    return BuildInfo(
        cpu_path=text("OrtgdnCpuPath"),
        cuda_architectures=tuple(text("OrtgdnCudaArchitectures").split()),
        cuda_problem=text("OrtgdnCudaProblem") or None,
    )


def is_replayable(host_function: int) -> bool:
    """Whether a CUDA graph's host node calls the library, and so may run any number of times."""
    ask = ctypes.CDLL(library_path()).OrtgdnIsReplayable
    ask.restype = ctypes.c_bool
    return bool(ask(ctypes.c_void_p(host_function)))


def runtime_version() -> tuple[int, ...]:
    return tuple(map(int, ort.__version__.split(".")[:2]))


def require_runtime(oldest: tuple[int, int], purpose: str) -> None:
    if runtime_version() < oldest:
        raise OrtgdnError(
            f"ONNX Runtime {ort.__version__} is too old for {purpose}: "
            f"install {oldest[0]}.{oldest[1]} or newer"
        )


def require_runtime_for_model(device: str | None, ops: str | None) -> None:
    """`device` and `ops` are an export's, or None for another builder's model."""
    if (device, ops) == ("cpu", "mixer"):
        require_runtime(CPU_EXPORTS_RUNTIME, "CPU exports")
    else:
        require_runtime(STOCK_OPS_RUNTIME, "any model but a CPU export with the library's ops")


def register(
    options: ort.SessionOptions, device: Literal["cpu", "cuda"] | None = None
) -> ort.SessionOptions:
    """Make sessions created with `options` run on the library's kernels. Returns `options`.

    Where the runtime could use an accelerator that this build cannot, such as a plugin provider
    that is already registered, the library registers nothing, so that no node is pulled off that
    accelerator. `device` promises a session on that device and lifts the caution.

    Use `options` only for models that import the `com.microsoft` opset, as all do that hold one of
    the library's ops. In any other, the runtime would not find the ops that its optimiser makes.
    """
    require_runtime(OLDEST_RUNTIME, "the library")
    if device == "cuda" and (problem := build_info().cuda_problem):
        raise OrtgdnError(f"cannot use CUDA: {problem}")
    if options not in _registered:
        if device:
            options.add_session_config_entry(f"ortgdn.{device}_only", "1")
        options.register_custom_ops_library(library_path())
        _registered.add(options)
    return options
