"""Creating ONNX Runtime sessions on a chosen device, never silently on another."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Literal

import onnxruntime as ort

from ortgdn import machine
from ortgdn.errors import OrtgdnError
from ortgdn.library import build_info, register

Device = Literal["cpu", "cuda"]
CUDA_PROVIDER = "CUDAExecutionProvider"


class RuntimeFailure(OrtgdnError):
    """ONNX Runtime could not load or run a model."""


@contextlib.contextmanager
def failing_as(problem: str) -> Iterator[None]:
    """Turn ONNX Runtime's exceptions, which have no common base, into a `RuntimeFailure`."""
    try:
        yield
    except OrtgdnError:
        raise
    except Exception as error:
        raise RuntimeFailure(f"{problem}: {' '.join(str(error).split())}") from error


def cuda_problem() -> str | None:
    """Why CUDA sessions cannot run here, or None when they can."""
    if sys.platform == "linux" and CUDA_PROVIDER not in ort.get_available_providers():
        return "this ONNX Runtime has no CUDA provider; install onnxruntime-gpu in its place"
    return build_info().cuda_problem


def default_device() -> Device:
    return "cpu" if cuda_problem() else "cuda"


@functools.cache
def require_cuda() -> None:
    """Refuse if CUDA cannot run; else load NVIDIA's libraries."""
    if problem := cuda_problem():
        raise OrtgdnError(f"cannot use CUDA: {problem}")
    ort.preload_dlls()


def require_utf8(path: str | os.PathLike[str]) -> None:
    if re.search("[\udc80-\udcff]", os.fspath(path)):
        raise OrtgdnError(f"the path {path} is not UTF-8, which ONNX Runtime needs: rename it")


def quiet_options(threads: int | None = None) -> ort.SessionOptions:
    """Its session logs nothing, since errors reach the caller as exceptions."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, threads or 0
    return options


def options_for_turns(threads: int | None) -> ort.SessionOptions:
    """For sessions that take turns: one's idle threads must not spin on the next one's cores."""
    options = quiet_options(threads)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def spare_memory(options: ort.SessionOptions, device: Device) -> None:
    """For a session that lives long beside others, and sees many shapes."""
    options.enable_mem_pattern = False  # it would keep a plan for each
    if device == "cuda":  # the arena grows by doubling, and could take all that the weights leave
        options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")


def create_session(
    model: str | os.PathLike[str] | bytes,
    device: Device = "cpu",
    *,
    library: bool = True,
    options: ort.SessionOptions | None = None,
    cuda_options: Mapping[str, str] | None = None,
) -> ort.InferenceSession:
    """Load a model on `device`, with the library's kernels or, if not `library`, the stock ones."""
    if not isinstance(model, bytes):
        require_utf8(model)
    options = options or quiet_options()
    # Left to choose, the runtime pins a thread to each of the machine's cores, allowed or not.
    options.intra_op_num_threads = options.intra_op_num_threads or machine.cores()
    provider: str | tuple[str, dict[str, str]] = "CPUExecutionProvider"
    if device == "cuda":
        require_cuda()
        # TF32, the provider's default, would cost float models three decimal digits.
        provider = (CUDA_PROVIDER, {"use_tf32": "0", **(cuda_options or {})})
    if library:
        register(options, device)
    session = ort.InferenceSession(model, options, providers=[provider], enable_fallback=0)
    if device == "cuda" and CUDA_PROVIDER not in session.get_providers():
        raise OrtgdnError(
            "cannot use CUDA: the provider did not start; install NVIDIA's libraries with "
            "`pip install '.[cuda]'`"
        )
    return session
