"""Calling the CUDA runtime, whose errors become ours."""

import ctypes
import functools
from typing import Any

import onnxruntime as ort

from ortgdn.errors import OrtgdnError


@functools.cache
def library() -> Any:
    """The CUDA runtime that ONNX Runtime uses."""
    try:
        runtime = ctypes.CDLL(f"libcudart.so.{ort.cuda_version.split('.')[0]}")
    except OSError as error:
        raise OrtgdnError(
            f"cannot use CUDA: {error}; install NVIDIA's libraries with `pip install '.[cuda]'`"
        ) from error
    runtime.cudaGetErrorString.restype = ctypes.c_char_p
    return runtime


def call(name: str, *arguments: object) -> None:
    if status := getattr(library(), name)(*arguments):
        check(name, status)


def check(name: str, status: int) -> None:
    if status:
        library().cudaGetLastError()
        raise OrtgdnError(f"{name} failed: {library().cudaGetErrorString(status).decode()}")
