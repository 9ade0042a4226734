"""A calibration's float arithmetic. Its large products run on the GPU if there is one."""

import contextlib
import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import threadpoolctl

from ortgdn.arrays import Array
from ortgdn.errors import OrtgdnError
from ortgdn.graph.builder import Builder, typed
from ortgdn.machine import processors
from ortgdn.runtime import Device, create_session, failing_as

Multiply = Callable[[Array, Array], Array]
"""From `[M, K]` and `[N, K]` to `[M, N]`."""
_ROWS_A_TILE, _ROWS_A_RUN = 1024, 4096


def blas_threads(count: int) -> contextlib.AbstractContextManager[object]:
    """BLAS's threads wait for each other by spinning, which on a busy machine takes ten times as
    long as their work. So a calibration gives it one, and shares out tiles and rows itself.
    """
    limit: contextlib.AbstractContextManager[object] = _pools().limit(limits=count, user_api="blas")
    return limit


def on_the_host(left: Array, right: Array) -> Array:
    """Where both are one array, half of the tiles mirror the others."""
    product, mirrors = np.empty((len(left), len(right)), np.float32), left is right

    def fill(tile: tuple[slice, slice]) -> None:
        with np.errstate(all="ignore"):
            np.matmul(left[tile[0]], right[tile[1]].T, out=product[tile])
        if mirrors and tile[0] != tile[1]:
            product[tile[::-1]] = product[tile].T

    tiles = [
        (rows, columns)
        for rows in _runs(left, _ROWS_A_TILE)
        for columns in _runs(right, _ROWS_A_TILE)
        if not mirrors or rows.start <= columns.start
    ]
    with ThreadPoolExecutor(processors()) as pool:
        list((pool.map if len(tiles) > 1 else map)(fill, tiles))
    return product


def gram_of(x: Array, multiply: Multiply) -> Array:
    """From `[T, K]` to `[K, K]`."""
    columns = x.T
    return multiply(columns, columns)


def softmax(logits: Array) -> Array:
    """Of each row, in place."""
    logits -= logits.max(1, keepdims=True)
    np.exp(logits, out=logits)
    logits /= logits.sum(1, keepdims=True)
    return logits


def in_a_session(device: Device) -> Multiply:
    """It passes a few rows at a time, which any GPU has room for."""
    build, names = Builder("product"), ("left", "right")
    inputs = [typed(ir.Value(name=name), ir.DataType.FLOAT, [None, None]) for name in names]
    output = build.op("Gemm", *inputs, transB=1)
    graph = ir.Graph(inputs, [output], nodes=build.nodes, name="product", opset_imports={"": 21})
    model = ir.serde.serialize_model(ir.Model(graph, ir_version=10)).SerializeToString()
    with failing_as(f"cannot multiply on {device}"):
        session = create_session(model, device, library=False)

    def multiply(left: Array, right: Array) -> Array:
        left, right = np.ascontiguousarray(left), np.ascontiguousarray(right)
        product = np.empty((len(left), len(right)), np.float32)
        with failing_as(f"cannot multiply on {device}"):
            for rows in _runs(left, _ROWS_A_RUN):
                for columns in _runs(right, _ROWS_A_RUN):
                    feed = {"left": left[rows], "right": right[columns]}
                    [product[rows, columns]] = session.run(None, feed)
        return product

    return multiply


def multiplier(device: Device) -> Multiply:
    """An export for CUDA may be made on a machine without it."""
    if device == "cuda":
        with contextlib.suppress(OrtgdnError):
            return in_a_session(device)
    return on_the_host


def _runs(array: Array, most: int) -> list[slice]:
    size = math.ceil(len(array) / math.ceil(len(array) / most))
    return [slice(start, start + size) for start in range(0, len(array), size)]


@functools.cache
def _pools() -> threadpoolctl.ThreadpoolController:
    return threadpoolctl.ThreadpoolController()
