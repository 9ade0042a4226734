"""Passing arrays to a session and back. Unlike ONNX Runtime's own ways, these take bfloat16."""

import ctypes

import numpy as np
import onnx_ir as ir
import onnxruntime as ort

from ortgdn.arrays import Array

Feed = dict[str, Array]


def to_value(array: Array) -> ort.OrtValue:
    element = int(ir.DataType.from_numpy(array.dtype))
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element)


def to_array(value: ort.OrtValue) -> Array:
    """A copy of a value that is on the CPU."""
    assert value.device_name() == "cpu"
    array = np.empty(value.shape(), ir.DataType(value.element_type()).numpy())
    if array.size:
        ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array
